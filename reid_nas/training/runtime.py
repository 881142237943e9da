from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.spec.budget import augmentation_for
from reid_nas.spec.config import AugmentConfig, StageConfig
from reid_nas.system.distributed import SINGLE_PROCESS, DistEnv
from reid_nas.system.hardware import DTYPES


@dataclass(frozen=True)
class Runtime:
    """Where a stage runs: on which device, in which number format, and beside which other processes."""

    device: torch.device
    precision: str = "fp32"
    dist_env: DistEnv = SINGLE_PROCESS

    def autocast(self) -> AbstractContextManager[Any]:
        reduced = self.precision != "fp32"
        return torch.autocast(self.device.type, DTYPES[self.precision] if reduced else None, enabled=reduced)

    def batches(
        self, data: TrainingSet, augment: AugmentConfig, stage: StageConfig, seed: tuple[int, ...]
    ) -> Batches:
        return Batches(
            data,
            augmentation_for(augment, stage),
            batch_size=stage.batch_size,
            instances=stage.instances,
            seed=seed,
            device=self.device,
            rank=self.dist_env.rank,
            ranks=self.dist_env.size,
        )
