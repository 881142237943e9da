"""Depthwise convolutions wider than three columns, with a quicker gradient on the CPU.

oneDNN has a vectorised weight gradient only for kernels of up to three columns, and is four times as slow
for wider ones. The gradient of each three columns is that of a narrow kernel on a shifted input.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_COLUMNS = 3


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, None, stride, weight.shape[2] // 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, weight = ctx.saved_tensors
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


class WideDepthwise(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        learns = self.training and self.weight.requires_grad and input.shape[3] > _COLUMNS
        plain = torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
        if learns and input.is_cpu and not plain:
            return _Depthwise.apply(input, self.weight, self.stride)
        return super().forward(input)
