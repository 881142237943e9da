"""Gradient accumulation that keeps the losses on features exact."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reid_nas.system.distributed import DistEnv
from reid_nas.training.losses import Batch


class MicroBatches:
    """A batch, split into micro-batches that pass through the network one at a time.

    A loss on features needs many people, so it is still taken on the whole batch. The features of the other
    micro-batches are constants in it, and the gradients then add up to the whole batch's (Gao et al., 2021).
    """

    def __init__(self, batch: Batch, count: int, dist_env: DistEnv):
        self._batch, self._dist_env = batch, dist_env
        count = max(1, min(count, len(batch["pid"]) // 2))  # BatchNorm needs two images
        split = {key: tensor.tensor_split(count) for key, tensor in batch.items()}
        self.pieces = [{key: parts[number] for key, parts in split.items()} for number in range(count)]
        self.cached: Sequence[Tensor] = ()

    def share(self, number: int) -> float:
        return len(self.pieces[number]["pid"]) / len(self._batch["pid"])

    def gather_features(self, number: int, features: Tensor) -> tuple[Tensor, Batch]:
        """Return the features and labels of the whole batch on all ranks, given one micro-batch's."""
        if len(self.pieces) == self._dist_env.size == 1:
            return features, self._batch
        # The micro-batches' gradients are averaged, and for this loss they must add.
        gain = self._dist_env.size / self.share(number)
        features = features.detach() + gain * (features - features.detach())
        own = torch.cat([*self.cached[:number], features, *self.cached[number + 1 :]])
        labels = {key: self._dist_env.concatenated(of) for key, of in self._batch.items() if key != "img"}
        return self._dist_env.concatenated(own), labels
