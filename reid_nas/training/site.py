from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from reid_nas.config.budget import augmentation_for
from reid_nas.config.schema import AugmentConfig, StageConfig
from reid_nas.data.batches import Batches
from reid_nas.data.store import TrainingSet
from reid_nas.system.hardware import DTYPES
from reid_nas.system.team import ALONE, Team


@dataclass(frozen=True)
class Site:
    """Where a stage runs: on which device, in which number format, and beside which other processes."""

    device: torch.device
    precision: str = "fp32"
    team: Team = ALONE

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
            rank=self.team.rank,
            ranks=self.team.size,
        )
