"""What the weights learn from: a model's output and the labels, to a loss and an accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from reid_nas.config import LossConfig
from reid_nas.models.network import Output
from reid_nas.system.errors import InputError
from reid_nas.training.losses import (
    cross_entropy,
    distillation_loss,
    euclidean_triplet_loss,
    retrieval_loss,
    triplet_loss,
)
from reid_nas.training.routes import RouteCounts

Batch = dict[str, Tensor]
"""`img` and `pid`, and where a run makes it, `camid`, a `teacher`'s features and the `rivals` of tracks."""
WholeBatch = Callable[[Tensor], tuple[Tensor, Batch]]
"""From the features of one piece of a batch, to the features and labels of all pieces on all ranks."""


class Objective(Protocol):
    @property
    def compares_images(self) -> bool:
        """Whether it has a loss on features, which needs the whole batch."""

    def compared(self, output: Any) -> Tensor:
        """What that loss reads of an output: a row for each image."""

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

    def compared(self, output: Any) -> Tensor:
        return cast(Tensor, output[1])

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
    """For our networks. Each branch has its own losses: branches that learnt together would err alike."""

    weights: LossConfig
    routes: RouteCounts

    @property
    def compares_images(self) -> bool:
        return bool(self.weights.triplet or self.weights.retrieval or self.weights.teacher)

    def compared(self, output: Output) -> Tensor:
        reads_raw = self.weights.triplet and self.weights.triplet_metric == "euclidean"
        return torch.cat([output.features, *output.raw], dim=1) if reads_raw else output.features

    def __call__(self, output: Output, piece: Batch, whole: WholeBatch) -> tuple[Tensor, Tensor]:
        weights, widths = self.weights, [raw.shape[1] for raw in output.raw]
        self.routes.add(output.routes, piece["camid"])
        compared, batch = whole(self.compared(output)) if self.compares_images else (output.features, piece)
        features, raw = compared[:, : sum(widths)], compared[:, sum(widths) :]
        pids, rivals = batch["pid"], batch.get("rivals")
        loss, accuracy = _identity_loss(list(output.logits), piece, weights.label_smooth)
        if weights.triplet:
            term, of = (euclidean_triplet_loss, raw) if raw.numel() else (triplet_loss, features)
            loss = (
                loss
                + weights.triplet
                * torch.stack([term(own, pids, rivals) for own in of.split(widths, 1)]).mean()
            )
        summed = weights.balance * sum(routing.balance_loss for routing in output.routes.values())
        if weights.retrieval:
            each = (retrieval_loss(own, pids, batch["camid"], rivals) for own in features.split(widths, 1))
            summed = summed + weights.retrieval * sum(each)
        loss = loss + summed / len(widths)
        if weights.teacher:
            loss = loss + weights.distill * distillation_loss(features, batch["teacher"])
        return loss, accuracy
