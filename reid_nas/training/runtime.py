from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.spec.plan import Recipe
from reid_nas.system.distributed import SINGLE_PROCESS, DistEnv
from reid_nas.system.hardware import DTYPES


@dataclass(frozen=True)
class Runtime:
    """Where training runs: on which device, and beside which other processes."""

    device: torch.device
    dist_env: DistEnv = SINGLE_PROCESS

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        reduced = precision != "fp32"
        return torch.autocast(self.device.type, DTYPES[precision] if reduced else None, enabled=reduced)

    def batches(self, data: TrainingSet, recipe: Recipe, seed: tuple[int, ...]) -> Batches:
        return Batches(
            data,
            recipe.augment,
            batch_size=recipe.batch_size,
            instances=recipe.instances,
            seed=seed,
            device=self.device,
            rank=self.dist_env.rank,
            ranks=self.dist_env.size,
        )
