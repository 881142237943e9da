"""Turns feature maps into an embedding, and the embedding into scores for the training identities."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.arch import Architecture, HeadSpec
from reid_nas.models.attention import AttentionPool
from reid_nas.models.cell import Gate, run_mixed
from reid_nas.models.operations import activated, conv

_IMPRINTED_SCALE = 12.0


def _pool(maps: Tensor, stripes: int) -> Tensor:
    """Return the means of horizontal stripes.

    A row on a border is shared, so the stripes cover the same parts at any resolution.
    """
    if stripes == 1:
        return maps.mean((2, 3))
    rows = maps.permute(0, 2, 3, 1).mean(2)
    if (copies := stripes // math.gcd(int(rows.shape[1]), stripes)) > 1:
        rows = torch.cat([rows] * copies, dim=2)
    return rows.reshape(maps.shape[0], stripes, -1, maps.shape[1]).mean(2).flatten(1)


class Branch(nn.Module):
    """Applies pooling, a projection and a BNNeck (Luo et al., 2019) to one set of maps.

    `inputs` gives the channels by cut. Each cut has its own first layer, and they share the rest.
    """

    def __init__(self, spec: HeadSpec, inputs: Mapping[int, int]):
        super().__init__()
        self.spec = spec
        mixes = {
            f"cut{cut}": activated(conv(width, spec.channels)) if spec.channels else nn.Identity()
            for cut, width in inputs.items()
        }
        self.mix = nn.ModuleDict(mixes) if len(mixes) > 1 else next(iter(mixes.values()))
        channels = spec.channels or next(iter(inputs.values()))
        self.attention = AttentionPool(channels, spec.stripes) if "attention" in spec.pool else None
        pooled = channels * spec.stripes
        self.dim = spec.features or pooled
        self.project = nn.Linear(pooled, self.dim, bias=False) if spec.features else nn.Identity()
        self.neck = nn.BatchNorm1d(self.dim, affine=spec.relu or spec.scale)
        if spec.scale and not spec.relu:
            self.neck.bias.requires_grad_(False)  # cosines are taken about the origin

    def forward(self, maps: Tensor, cut: int, pool: Gate | None = None) -> tuple[Tensor, Tensor]:
        """Return the features, and what they were before the neck. `pool` is the gate of the pooling."""
        mix = self.mix[f"cut{cut}"] if isinstance(self.mix, nn.ModuleDict) else self.mix
        maps, dtype = mix(maps), self.neck.get_buffer("running_mean").dtype

        def pooled_by(name: str) -> Tensor:
            if name == "attention":
                assert self.attention is not None
                return self.attention(maps).to(dtype)
            rows = F.max_pool2d(maps, (1, maps.shape[3])) if name == "max" else maps
            return _pool(rows.to(dtype), self.spec.stripes)  # onnxscript 0.6 has no mean with a `dtype`

        pooled = run_mixed(pool if pool and len(self.spec.pool) > 1 else self.spec.pool[0], pooled_by)
        raw = self.project(pooled).to(dtype)
        features = self.neck(raw)
        return F.relu(features) if self.spec.relu else features, raw


class Head(nn.Module):
    """Joins the features of one branch for each tower, and then of the extra branches."""

    def __init__(self, arch: Architecture, widths: Mapping[int, tuple[int, int]]):
        super().__init__()
        self._reads = [*range(arch.towers), *(-1 if head.earlier else 0 for head in arch.extra_heads)]
        """For each branch, the index of its input among the trunk's maps. The earlier maps come last."""
        branches = [
            Branch(spec, {cut: earlier if place == -1 else last for cut, (last, earlier) in widths.items()})
            for spec, place in zip(arch.heads, self._reads, strict=True)
        ]
        self.branches = nn.ModuleList(branches)
        self.widths = [branch.dim for branch in branches]
        self.dim = sum(self.widths)
        """The length of the embedding."""

    def forward(
        self, maps: Sequence[Tensor], cut: int, pool: Gate | None = None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the embedding, and each branch's part of it before the neck."""
        outputs = (
            branch(maps[place], cut, pool) for branch, place in zip(self.branches, self._reads, strict=True)
        )
        each, raw = zip(*outputs, strict=True)
        return torch.cat(each, dim=1) if len(each) > 1 else each[0], raw


class Classifier(nn.Linear):
    """Classifies each group of features alone, so that no group can rely on the others."""

    def __init__(self, arch: Architecture, widths: Sequence[int], identities: int):
        super().__init__(sum(widths), identities, bias=False)
        spans = [(sum(widths[: arch.towers]), arch.head.groups * arch.towers)]
        spans += zip(widths[arch.towers :], (head.groups for head in arch.extra_heads), strict=True)
        self._groups = [
            len(part) for width, count in spans for part in np.array_split(range(width), min(count, width))
        ]

    @torch.no_grad()
    def imprint(self, centres: Tensor) -> None:
        """Point the first rows at their classes' mean features (Qi et al., 2018), as if trained."""
        for rows, own in zip(self.weight.split(self._groups, 1), centres.split(self._groups, 1), strict=True):
            # Behind the BNNeck, features are as long as the root of their count.
            length = rows[: len(own)].norm(dim=1).mean().clamp_min(_IMPRINTED_SCALE / own.shape[1] ** 0.5)
            rows[: len(own)] = length * F.normalize(own.to(rows), dim=1)

    def forward(self, input: Tensor) -> Tensor:
        features, weights = (tensor.split(self._groups, dim=1) for tensor in (input, self.weight))
        return torch.stack([F.linear(*pair) for pair in zip(features, weights, strict=True)])
