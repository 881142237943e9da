"""Computes batch and instance normalisation, and a weighted mix of them at the cost of one."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-5
_LARGE_IMAGE = 2**16
Affine = tuple[Tensor, Tensor]
"""A scale and a shift for each image and channel, [N, C] or [C]."""


class InstanceNorm(nn.Module):
    """Computes `nn.InstanceNorm2d(affine=True)`, but without copying its input out of channels-last."""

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
        # CUDA's autocast would convert the maps to fp32 first. The kernel sums in fp32 anyway.
        with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
            weight, bias = (one.to(x.dtype) if x.is_cuda else one for one in (self.weight, self.bias))
            return torch.group_norm(x, len(weight), weight, bias, EPS)


def affine_of(norm: nn.Module, mean: Tensor, variance: Tensor, positions: int) -> Affine:
    """Return the scale and shift that `norm` would apply to images with these [N, C] moments."""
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
    """Return `x * scale + shift`. `rule` makes the two from each image's mean and variance by channel.

    Any mix of norms has this form, so it costs two passes over `x` however many norms it holds.
    """
    pending: list[Tensor] = []
    scale, shift = rule(*_Moments.apply(x, pending))
    return _ScaleAndShift.apply(x, scale.expand(x.shape[:2]), shift.expand(x.shape[:2]), pending)


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.to(like.dtype)[:, :, None, None]


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _image_by_image(x: Tensor) -> bool:
    """Return whether to reduce each image alone with BatchNorm's kernels, which is faster if it is large."""
    return x.device.type == "cpu" and x[0].numel() >= _LARGE_IMAGE


def _moments(x: Tensor) -> Affine:
    if _image_by_image(x):
        each = [torch.batch_norm_update_stats(_precise(image), None, None, 0.0) for image in x.split(1)]
        return torch.stack([mean for mean, _ in each]), torch.stack([variance for _, variance in each])
    x = _precise(x)
    mean = x.mean((2, 3))
    return mean, (x - _spread(mean, x)).square_().mean((2, 3))


def _sums(gradient: Tensor, x: Tensor) -> Affine:
    """Return the sums of `gradient * x` and of `gradient` over the positions."""
    if not _image_by_image(x):
        gradient = _precise(gradient)
        return (gradient * x).sum((2, 3)), gradient.sum((2, 3))
    zeros = _precise(x.new_zeros(x.shape[1]))
    unscaled = (None, None, None, zeros, zeros + 1, True, EPS, [False, True, True])
    each = [
        torch.ops.aten.native_batch_norm_backward(_precise(of), _precise(image), *unscaled)
        for of, image in zip(gradient.split(1), x.split(1), strict=True)
    ]
    return torch.stack([sums[1] for sums in each]), torch.stack([sums[2] for sums in each])


def _scaled_and_shifted(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(_spread(shift, x), x, _spread(scale, x), out=torch.empty_like(x))


class _Moments(torch.autograd.Function):
    """Computes each image's mean and variance by channel.

    Its backward pass adds `_ScaleAndShift`'s part of the gradient too, which saves a tensor and a sum.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, pending: list[Tensor]) -> Affine:
        mean, variance = _moments(x)
        ctx.save_for_backward(x, mean)
        ctx.pending = pending
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        positions = x.shape[2] * x.shape[3]
        slope = 2 * of_variance / positions
        scale, upstream = ctx.pending.pop(), ctx.pending.pop()
        gradient = _scaled_and_shifted(x, slope, of_mean / positions - slope * mean)
        return gradient.addcmul_(upstream, _spread(scale, x)), None


class _ScaleAndShift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, pending: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.pending = pending
        return _scaled_and_shifted(x, scale, shift)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:
        x, scale = ctx.saved_tensors
        if ctx.needs_input_grad[0]:
            ctx.pending += [gradient, scale]
        return None, *_sums(gradient, x), None
