"""Provides convolutions that train faster on a CPU than oneDNN's own, with the same results.

Its dense 3x3 already runs near the processor's peak, so only less arithmetic is faster: Winograd's
F(4x4, 3x3) (Lavin and Gray, 2016) has a quarter of the multiplications, all of them in matrix products.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TILE, _SPAN = 4, 6
_INTO, _OUT_OF = 0, 1
_OF_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_OF_KERNEL_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_OF_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_COLUMNS = 3


@lru_cache(maxsize=64)
def _transforms(side: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the transforms into and out of the tiles along one padded side. Both are [tiles, 6, side]."""
    tiles = -(-side // _TILE)
    into, out_of = torch.zeros(2, tiles, _SPAN, _TILE * tiles + 2, dtype=dtype)
    for tile in range(tiles):
        into[tile, :, _TILE * tile :][:, :_SPAN] = torch.tensor(_OF_INPUT)
        out_of[tile, :, _TILE * tile :][:, :_TILE] = torch.tensor(_OF_OUTPUT).T
    return into[:, :, 1 : side + 1].contiguous(), out_of[:, :, :side].contiguous()


@lru_cache(maxsize=4)
def _kernel_transform(dtype: torch.dtype) -> Tensor:
    along_one_side = torch.tensor(_OF_KERNEL_TIMES_24, dtype=dtype) / 24
    return torch.kron(along_one_side, along_one_side)


def _sides(which: int, height: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the transforms along the height and along the width.

    Rows are ordered (tile, point) and columns (point, tile), which puts a tile's 36 points side by side.
    """
    rows = _transforms(height, dtype)[which].flatten(0, 1)
    return rows, _transforms(width, dtype)[which].transpose(0, 1).flatten(0, 1).expand(len(rows), -1, -1)


def _to_tiles(x: Tensor, which: int) -> Tensor:
    """Transform [N, C, H, W] into [rows of tiles, 36, columns of tiles x N, C]."""
    _, channels, height, width = x.shape
    rows, columns = _sides(which, height, width, x.dtype)
    x = rows @ x.permute(2, 3, 0, 1).reshape(height, -1)
    return torch.bmm(columns, x.view(len(rows), width, -1)).view(len(rows) // _SPAN, _SPAN**2, -1, channels)


def _from_tiles(tiles: Tensor, which: int, height: int, width: int) -> Tensor:
    rows, columns = _sides(which, height, width, tiles.dtype)
    x = rows.T @ torch.bmm(columns.mT, tiles.view(*columns.shape[:2], -1)).view(len(rows), -1)
    x = x.view(height, width, -1, tiles.shape[3]).permute(2, 3, 0, 1)
    return x.clone(memory_format=torch.channels_last)


def _mix_channels(tiles: Tensor, kernel: Tensor) -> Tensor:
    mixed = tiles.new_empty(*tiles.shape[:3], kernel.shape[2])
    for row, out in zip(tiles, mixed, strict=True):  # a broadcast product would copy the kernel for each
        torch.bmm(row, kernel, out=out)
    return mixed


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        kernel = _kernel_transform(x.dtype) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
        tiles, kernel = _to_tiles(x, _INTO), kernel.view(-1, *weight.shape[:2])
        ctx.save_for_backward(tiles, kernel)
        return _from_tiles(_mix_channels(tiles, kernel.mT), _OUT_OF, *x.shape[2:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        tiles, kernel = ctx.saved_tensors
        of_mixed, of_x, of_weight = _to_tiles(gradient, _OUT_OF), None, None
        if ctx.needs_input_grad[0]:
            of_x = _from_tiles(_mix_channels(of_mixed, kernel), _INTO, *gradient.shape[2:])
        if ctx.needs_input_grad[1]:
            of_kernel = torch.bmm(of_mixed[0].mT, tiles[0])
            for row in range(1, len(tiles)):
                of_kernel.baddbmm_(of_mixed[row].mT, tiles[row])
            of_weight = _kernel_transform(kernel.dtype).T @ of_kernel.flatten(1)
            of_weight = of_weight.view(3, 3, *kernel.shape[1:]).permute(2, 3, 0, 1)
        return of_x, of_weight


def winograd_conv2d(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `conv2d(x, weight, padding=1)` for a 3x3 kernel on the CPU. The result is channels-last."""
    return _Winograd.apply(x, weight)


def winograd_is_faster(count: int, inputs: int, outputs: int, height: int, width: int) -> bool:
    """Return whether Winograd's method beats oneDNN at these sizes.

    Its transforms cost in proportion to the channels and sides, and the kernel's is paid once for each batch.
    """
    return (
        min(inputs, outputs) >= max(48, height + width)
        and height * width >= 16
        and count * height * width >= 768
    )


class Conv3x3(nn.Conv2d):
    """Computes a padded 3x3 convolution. In fp32 training on a CPU, it uses Winograd's method if faster."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        plain = not self.training or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
        on_cpu_in_fp32 = input.device.type == "cpu" and input.dtype == torch.float32
        sizes = input.shape[0], self.in_channels, self.out_channels, *input.shape[2:]
        if not plain and on_cpu_in_fp32 and self.bias is None and winograd_is_faster(*sizes):
            return winograd_conv2d(input, self.weight)
        return super().forward(input)


class _Depthwise(torch.autograd.Function):
    """Computes a depthwise convolution whose weight gradient is taken three columns at a time.

    oneDNN vectorises that gradient only for up to three columns, and is four times as slow beyond. The
    gradient of three columns is that of a narrow kernel on a shifted input. All are taken in the weight's
    precision, since most of oneDNN's kernels for bf16 are twenty times as slow.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, None, stride, weight.shape[2] // 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, weight = ctx.saved_tensors
        x, gradient = x.to(weight.dtype), gradient.to(weight.dtype)
        side, pad = weight.shape[2], weight.shape[2] // 2

        def gradients(of: Tensor, kernel: Tensor, padding: tuple[int, int], wanted: list[bool]) -> Any:
            options = ctx.stride, padding, (1, 1), False, (0, 0), len(weight)
            return torch.ops.aten.convolution_backward(gradient, of, kernel, None, *options, wanted)

        of_weight, narrow = torch.empty_like(weight), weight[..., :_COLUMNS].contiguous()
        for first in (*range(0, side - _COLUMNS, _COLUMNS), side - _COLUMNS):
            shifted = F.pad(x, (pad - first, first + _COLUMNS - 1 - pad))
            columns = gradients(shifted, narrow, (pad, 0), [False, True, False])[1]
            of_weight[..., first : first + _COLUMNS] = columns
        of_x = gradients(x, weight, (pad, pad), [True, False, False])[0] if ctx.needs_input_grad[0] else None
        return of_x, of_weight, None


class Depthwise(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        learns = self.training and self.weight.requires_grad and not torch.compiler.is_compiling()
        is_slow = self.kernel_size[0] > _COLUMNS or input.dtype == torch.bfloat16
        if learns and is_slow and input.is_cpu and input.shape[3] > _COLUMNS:
            return _Depthwise.apply(input, self.weight, self.stride)
        return super().forward(input)


def with_fast_convolutions(model: nn.Module) -> Any:
    """Change the class of each suitable convolution to `Conv3x3` or `Depthwise`, and return the model."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.bias is None and layer.dilation == (1, 1):
            side = layer.kernel_size[0]
            keeps_size = layer.kernel_size == (side, side) and layer.padding == (side // 2, side // 2)
            if not keeps_size or layer.padding_mode != "zeros":
                continue
            if side > 1 and side % 2 and layer.groups == layer.in_channels == layer.out_channels:
                layer.__class__ = Depthwise
            elif side == 3 and layer.groups == 1 and layer.stride == (1, 1):
                layer.__class__ = Conv3x3
    return model
