"""Small pieces that operations, cells and networks share."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from reid_nas.kernels.winograd import Conv3x3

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
