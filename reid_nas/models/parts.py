"""Small pieces that operations, cells and networks share."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from reid_nas.models.winograd import Conv3x3

Layer = TypeVar("Layer", bound=nn.Module)
NormFactory = Callable[[int], nn.Module]


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    if (kernel, stride, groups) == (3, 1, 1):
        return Conv3x3(inputs, outputs)
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def activated(layer: nn.Conv2d, norm: NormFactory = nn.BatchNorm2d) -> nn.Sequential:
    return nn.Sequential(layer, norm(layer.out_channels), nn.ReLU(inplace=True))


def residual_output(layer: Layer) -> Layer:
    """Mark the projection that writes into the residual, which `init.output_method` initialises."""
    layer.writes_residual = True  # type: ignore[assignment]
    return layer


def per_image_norm(channels: int) -> nn.Module:
    """For experts, whose batches are too small for BatchNorm."""
    return nn.GroupNorm(1, channels)


def batch_norms(module: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    return [part for part in module.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)]


@contextmanager
def frozen_statistics(module: nn.Module) -> Iterator[None]:
    """For a repeated pass: BatchNorm uses the batch's statistics, but does not count them again."""
    norms = batch_norms(module)
    before = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, copy.deepcopy(norm.num_batches_tracked)
    try:
        yield
    finally:
        for norm, (momentum, count) in zip(norms, before, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, count


@contextmanager
def statistics_by_group(module: nn.Module, sizes: Sequence[int]) -> Iterator[None]:
    """BatchNorm normalises each run of images alone, as for one camera's (Zhuang et al., 2020)."""

    def grouped(norm: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([type(norm).forward(norm, part) for part in x.split(list(sizes))])

    norms = batch_norms(module)
    for norm in norms:
        vars(norm)["forward"] = partial(grouped, norm)
    try:
        yield
    finally:
        for norm in norms:
            del vars(norm)["forward"]
