"""Losses. Those on features compare cosines, as retrieval does.

`rivals` is [images, classes]: the classes that count for each image, its own among them. By default all do.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MARGIN = 0.3
_SHARPNESS = 10.0
_EXCLUDED = -1e4  # finite, so that a row with nothing left gives no NaN


def _cosines(features: Tensor) -> Tensor:
    unit = F.normalize(features.float(), dim=1)
    return unit @ unit.T


def _diagonal(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=torch.bool, device=like.device)


def _strangers(pids: Tensor, rivals: Tensor | None) -> Tensor:
    others = pids[:, None] != pids
    return others if rivals is None else others & rivals[:, pids]


def cross_entropy(logits: Tensor, pids: Tensor, smoothing: float, rivals: Tensor | None = None) -> Tensor:
    if rivals is None:
        return F.cross_entropy(logits.float(), pids, label_smoothing=smoothing)
    even = rivals / rivals.sum(1, keepdim=True)
    target = smoothing * even + (1 - smoothing) * F.one_hot(pids, logits.shape[1])
    return F.cross_entropy(logits.float().masked_fill(~rivals, _EXCLUDED), target)


def triplet_loss(features: Tensor, pids: Tensor, rivals: Tensor | None = None) -> Tensor:
    """Each image against its farthest match and nearest stranger (Hermans et al., 2017)."""
    cosines, same = _cosines(features), pids[:, None] == pids
    farthest_match = cosines.masked_fill(~same, 1).amin(1)
    nearest_stranger = cosines.masked_fill(~_strangers(pids, rivals), -1).amax(1)
    return (nearest_stranger - farthest_match + _MARGIN).relu().mean()


def euclidean_triplet_loss(features: Tensor, pids: Tensor, rivals: Tensor | None = None) -> Tensor:
    """The same with distances between features of any length, as in Luo et al. (2019)."""
    points = features.float()
    squares = points.square().sum(1)
    distances = (squares[:, None] + squares - 2 * points @ points.T).clamp_min(1e-12).sqrt()
    farthest_match = distances.masked_fill(pids[:, None] != pids, 0).amax(1)
    nearest_stranger = distances.masked_fill(~_strangers(pids, rivals), -_EXCLUDED).amin(1)
    return (farthest_match - nearest_stranger + _MARGIN).relu().mean()


def retrieval_loss(features: Tensor, pids: Tensor, camids: Tensor, rivals: Tensor | None = None) -> Tensor:
    """How badly each match stands out from the strangers. It needs no classifier, so it suits unseen people.

    As in scoring, only matches from other cameras count, for an image that has any in the batch.
    """
    logits, same = _SHARPNESS * _cosines(features), pids[:, None] == pids
    across = same & (camids[:, None] != camids)
    matches = torch.where(across.any(1, keepdim=True), across, same & ~_diagonal(same))
    strangers = logits.masked_fill(~_strangers(pids, rivals), _EXCLUDED).logsumexp(1, keepdim=True)
    return (F.softplus(strangers - logits) * matches).sum() / matches.sum().clamp_min(1)


def distillation_loss(features: Tensor, teachers: Tensor) -> Tensor:
    """The student ranks the batch as the teacher does, whatever the two's dimensions and identities."""
    student, teacher = (
        (_SHARPNESS * _cosines(of)).masked_fill(_diagonal(of), _EXCLUDED).log_softmax(1)
        for of in (features, teachers)
    )
    return F.kl_div(student, teacher, log_target=True, reduction="batchmean")
