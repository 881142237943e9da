"""Batch and instance normalisation, and a weighted mix of them at the price of one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-5
Affine = tuple[Tensor, Tensor]
"""A scale and a shift for each image and channel, [N, C] or [C]."""


class InstanceNorm(nn.Module):
    """`nn.InstanceNorm2d(affine=True)`, which would copy its input out of channels-last."""

    def __init__(self, channels: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # the operator that every ONNX runtime knows
            return F.instance_norm(x, weight=self.weight, bias=self.bias, eps=EPS)
        if self.training and x.device.type == "cpu" and not torch.compiler.is_compiling():
            # Twice as fast as group_norm's backward pass there.
            return by_moments(
                x, lambda mean, variance: affine_of(self, mean, variance, x.shape[2] * x.shape[3])
            )
        return torch.group_norm(x, len(self.weight), self.weight, self.bias, EPS)


def affine_of(norm: nn.Module, mean: Tensor, variance: Tensor, positions: int) -> Affine:
    """What `norm` would do to a tensor whose images have these [N, C] moments."""
    if isinstance(norm, nn.BatchNorm2d):
        mean, variance = _batch_moments(norm, mean, variance, positions)
    elif not isinstance(norm, InstanceNorm):
        return torch.ones_like(mean), torch.zeros_like(mean)
    scale = norm.weight * (variance + EPS).rsqrt()
    return scale, norm.bias - mean * scale


def _batch_moments(norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, positions: int) -> Affine:
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None
    if not norm.training:
        return norm.running_mean, norm.running_var
    count = len(mean) * positions
    batch_mean = mean.mean(0)
    batch_variance = (variance + (mean - batch_mean).square()).mean(0)
    with torch.no_grad():
        norm.num_batches_tracked += 1
        momentum = norm.momentum if norm.momentum is not None else 1 / int(norm.num_batches_tracked)
        norm.running_mean.lerp_(batch_mean, momentum)
        norm.running_var.lerp_(batch_variance * count / max(count - 1, 1), momentum)
    return batch_mean, batch_variance


def by_moments(x: Tensor, rule: Callable[[Tensor, Tensor], Affine]) -> Tensor:
    """`x * scale + shift`, where `rule` makes the two from each image's per-channel mean and variance.

    Any mix of norms has this form, so it costs two passes over `x` however many norms it holds.
    """
    pending: list[Tensor] = []
    scale, shift = rule(*_Moments.apply(x, pending))
    return _ScaleAndShift.apply(x, scale.expand(x.shape[:2]), shift.expand(x.shape[:2]), pending)


def _sum_over_positions(x: Tensor) -> Tensor:
    return x.sum((2, 3), dtype=torch.promote_types(x.dtype, torch.float32))


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.to(like.dtype)[:, :, None, None]


class _Moments(torch.autograd.Function):
    """Its backward finishes the gradient that `_ScaleAndShift` began, which saves a tensor and a sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pending: list[Tensor]) -> Affine:
        positions = x.shape[2] * x.shape[3]
        mean = _sum_over_positions(x) / positions
        centred = (x.float() if x.dtype == torch.float16 else x) - _spread(mean, x)  # fp16 squares overflow
        variance = _sum_over_positions(centred.square_()) / positions
        ctx.save_for_backward(x, mean)
        ctx.pending = pending
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        positions = x.shape[2] * x.shape[3]
        slope = 2 * of_variance / positions
        gradient = ctx.pending.pop().addcmul_(x, _spread(slope, x))
        return gradient.add_(_spread(of_mean / positions - slope * mean, x)), None


class _ScaleAndShift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, pending: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.pending = pending
        return (x * _spread(scale, x)).add_(_spread(shift, x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:
        x, scale = ctx.saved_tensors
        scratch = x * gradient
        of_scale = _sum_over_positions(scratch)
        if ctx.needs_input_grad[0]:
            ctx.pending.append(torch.mul(gradient, _spread(scale, x), out=scratch))
        return None, of_scale, _sum_over_positions(gradient), None
