"""What the weights learn from: a model's output and the labels, to a loss and an accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from reid_nas.models.network import Output
from reid_nas.spec.config import LossConfig
from reid_nas.system.errors import InputError
from reid_nas.training.losses import cross_entropy, distillation_loss, retrieval_loss, triplet_loss
from reid_nas.training.routes import RouteCounts

Batch = dict[str, Tensor]
"""`img` and `pid`, and where a run makes it, `camid`, a `teacher`'s features and the `rivals` of tracks."""
WholeBatch = Callable[[Tensor], tuple[Tensor, Batch]]
"""From the features of one piece of a batch, to the features and labels of all pieces on all ranks."""


class Objective(Protocol):
    @property
    def compares_images(self) -> bool:
        """Whether it has a loss on features, which needs the whole batch."""

    def __call__(self, output: Any, piece: Batch, whole: WholeBatch) -> tuple[Tensor, Tensor]:
        """The loss, and the accuracy in percent."""


def _identity_loss(heads: Sequence[Tensor], piece: Batch, label_smooth: bool) -> tuple[Tensor, Tensor]:
    pids, rivals = piece["pid"], piece.get("rivals")
    terms = [cross_entropy(logits, pids, 0.1 if label_smooth else 0.0, rivals) for logits in heads]
    first = heads[0] if rivals is None else heads[0].masked_fill(~rivals, -torch.inf)
    return torch.stack(terms).mean(), 100 * (first.argmax(1) == pids).float().mean()


@dataclass(frozen=True)
class SoftmaxObjective:
    """For torchreid's models: logits, several heads' logits, or with `triplet`, logits and features."""

    label_smooth: bool
    triplet: float
    compares_images = False

    def __call__(self, output: Any, piece: Batch, whole: WholeBatch) -> tuple[Tensor, Tensor]:
        parts = list(output) if isinstance(output, tuple | list) else [output]
        if not self.triplet:
            return _identity_loss(parts, piece, self.label_smooth)
        if len(parts) != 2:
            raise InputError("With a triplet weight, the model must return (logits, features) in training.")
        loss, accuracy = _identity_loss(parts[:1], piece, self.label_smooth)
        return loss + self.triplet * triplet_loss(parts[1], piece["pid"]), accuracy


@dataclass(frozen=True)
class ReidObjective:
    """For our networks. Each tower has its own losses: towers that learnt together would err alike."""

    weights: LossConfig
    routes: RouteCounts

    @property
    def compares_images(self) -> bool:
        return bool(self.weights.triplet or self.weights.retrieval or self.weights.teacher)

    def __call__(self, output: Output, piece: Batch, whole: WholeBatch) -> tuple[Tensor, Tensor]:
        weights = self.weights
        self.routes.add(output.routes, piece["camid"])
        features, batch = whole(output.features) if self.compares_images else (output.features, piece)

        def by_tower() -> Sequence[Tensor]:
            return features.chunk(output.towers, dim=1)

        loss, accuracy = _identity_loss(list(output.logits), piece, weights.label_smooth)
        if weights.triplet:
            loss = (
                loss
                + weights.triplet
                * torch.stack(
                    [triplet_loss(own, batch["pid"], batch.get("rivals")) for own in by_tower()]
                ).mean()
            )
        summed = weights.balance * sum(routing.balance_loss for routing in output.routes.values())
        if weights.retrieval:
            each = (
                retrieval_loss(own, batch["pid"], batch["camid"], batch.get("rivals")) for own in by_tower()
            )
            summed = summed + weights.retrieval * sum(each)
        loss = loss + summed / output.towers
        if weights.teacher:
            loss = loss + weights.distill * distillation_loss(features, batch["teacher"])
        return loss, accuracy
