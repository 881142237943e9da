"""A batch in pieces, for gradient accumulation and for several ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reid_nas.system.distributed import DistEnv
from reid_nas.training.objectives import Batch


class Pieces:
    """A loss on features needs many people, and a piece may hold one. So it is taken on the whole batch.

    The other pieces' features are constants in it, and the pieces' gradients then add up to the whole
    batch's (Gao et al., 2021).
    """

    def __init__(self, batch: Batch, count: int, dist_env: DistEnv):
        self._batch, self._dist_env = batch, dist_env
        count = max(1, min(count, len(batch["pid"]) // 2))  # BatchNorm needs two images
        split = {key: tensor.tensor_split(count) for key, tensor in batch.items()}
        self.each = [{key: parts[number] for key, parts in split.items()} for number in range(count)]
        self.rehearsed: Sequence[Tensor] = ()
        """Each piece's features from a pass without gradients, where there are several."""

    def share(self, number: int) -> float:
        return len(self.each[number]["pid"]) / len(self._batch["pid"])

    def whole(self, number: int, features: Tensor) -> tuple[Tensor, Batch]:
        if len(self.each) == self._dist_env.size == 1:
            return features, self._batch
        # The pieces' gradients are averaged, and for this loss they must add.
        gain = self._dist_env.size / self.share(number)
        features = features.detach() + gain * (features - features.detach())
        own = torch.cat([*self.rehearsed[:number], features, *self.rehearsed[number + 1 :]])
        labels = {key: self._dist_env.concatenated(of) for key, of in self._batch.items() if key != "img"}
        return self._dist_env.concatenated(own), labels
