"""Provides public building blocks that know nothing about re-identification."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.system.errors import InputError, did_you_mean

__all__ = ["MultiHeadAttention", "SwitchGate", "get_init", "segment_softmax"]

Initialiser = Callable[[Tensor], Tensor]


class MultiHeadAttention(nn.Module):
    """Applies self-attention (Vaswani et al., 2017) from [B, L, in_dim] to [B, L, out_dim]."""

    def __init__(self, in_dim: int, out_dim: int, num_heads: int, head_dim: int, causal: bool = False):
        super().__init__()
        if min(in_dim, out_dim, num_heads, head_dim) < 1:
            raise ValueError("in_dim, out_dim, num_heads and head_dim must all be positive")
        self.num_heads, self.head_dim, self.causal = num_heads, head_dim, causal
        self.qkv = nn.Linear(in_dim, 3 * num_heads * head_dim, bias=False)
        self.out = nn.Linear(num_heads * head_dim, out_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim))
        queries, keys, values = (part.transpose(1, 2) for part in heads.unbind(2))
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def get_init(name: str, *, sigma: float = 0.02, num_layers: int = 1, dim: int | None = None) -> Initialiser:
    """Return a function that fills a weight in place.

    `num_layers` is the depth of one path. `dim` is the width, by default the tensor's fan-in.
    """
    if sigma <= 0 or num_layers < 1 or (dim is not None and dim < 1):
        raise InputError(f"sigma, num_layers and dim must be positive; got {sigma}, {num_layers} and {dim}.")

    def width(tensor: Tensor) -> int:
        return dim or (tensor[0].numel() if tensor.ndim > 1 else tensor.numel())

    fills: dict[str, Initialiser] = {
        "normal": partial(nn.init.normal_, std=sigma),
        "scaled_normal": partial(nn.init.normal_, std=sigma / math.sqrt(2 * num_layers)),
        "single_residual_scaled_normal": partial(nn.init.normal_, std=sigma / math.sqrt(num_layers)),
        "orthogonal": lambda t: nn.init.orthogonal_(t).mul_(math.sqrt(2)),
        "scaled_orthogonal": lambda t: nn.init.orthogonal_(t).mul_(math.sqrt(2 / num_layers)),
        "xavier_uniform": nn.init.xavier_uniform_,
        "xavier_normal": nn.init.xavier_normal_,
        "wang_init": lambda t: t.normal_(std=2 / (num_layers * math.sqrt(width(t)))),
        "small_init": lambda t: t.normal_(std=math.sqrt(2 / (5 * width(t)))),
        "kaiming": nn.init.kaiming_normal_,
        "kaiming_normal": nn.init.kaiming_normal_,
        "kaiming_uniform": nn.init.kaiming_uniform_,
    }
    if name not in fills:
        raise InputError(f"Unknown initialiser '{name}'; {did_you_mean(name, fills)}")

    @torch.no_grad()
    def initialise(tensor: Tensor) -> Tensor:
        # QR needs a contiguous tensor of at least single precision.
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.copy_(fills[name](torch.empty(tensor.shape, dtype=dtype, device=tensor.device)))

    return initialise


def segment_softmax(src: Tensor, index: Tensor, num_segments: int | None = None) -> Tensor:
    """Take the softmax over the rows of `src` ([E] or [E, F]) that share a value of `index` ([E]).

    The indices may come in any order and with any gaps. Half precision is computed in fp32.
    """
    if index.ndim != 1 or src.ndim == 0 or len(index) != len(src) or index.is_floating_point():
        raise ValueError(
            f"index must hold one integer for each row of src; got {index.dtype} of shape "
            f"{tuple(index.shape)} for shape {tuple(src.shape)}"
        )
    if len(src) == 0:
        return src.clone()
    # Checking a GPU tensor's values would stall the device; its kernels assert the bounds instead.
    if index.device.type == "cpu" or num_segments is None:
        low, high = (int(bound) for bound in index.aminmax())
        if low < 0 or (num_segments is not None and high >= num_segments):
            raise ValueError(f"index runs from {low} to {high}, outside [0, {num_segments or 'inf'})")
        num_segments = high + 1
    if num_segments > len(src):  # keeps memory proportional to the rows, however sparse the indices
        used, index = index.unique(return_inverse=True)
        num_segments = len(used)

    values = src.to(torch.promote_types(src.dtype, torch.float32))
    index = index.long()
    per_segment = values.new_zeros(num_segments, *values.shape[1:])
    spread = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    peak = per_segment.scatter_reduce(0, spread, values.detach(), "amax", include_self=False)
    weights = (values - peak.index_select(0, index)).exp()
    result = weights / per_segment.index_add(0, index, weights).index_select(0, index)
    return result.to(src.dtype) if src.is_floating_point() else result


class Routing(NamedTuple):
    index: Tensor  # type: ignore[assignment]
    """[N] each item's expert, or -1 where that expert was full."""
    weight: Tensor
    """[N] the probability of the item's most probable expert."""
    balance_loss: Tensor
    """1 when the load is even, and the number of experts when one takes everything."""


def expert_capacity(factor: float, items: int, experts: int) -> int:
    """Return how many items an expert takes.

    The quotient is rounded first, since in binary 1.1 * 100 / 2 lies just above 55.
    """
    return math.ceil(round(factor * items / experts, 9))


def places_in_queue(index: Tensor, experts: int) -> Tensor:
    """Return, for each of N items, how many earlier items go to the same expert."""
    routed = index[:, None] == torch.arange(experts, device=index.device)
    return (routed.cumsum(0) * routed).sum(1) - 1


class SwitchGate(nn.Module):
    """Routes each item to one of `num_expert * world_size` experts (top-1; Fedus et al., 2021).

    `capacity` is a (training, evaluation) pair of factors. An expert takes its first
    `ceil(factor * N / experts)` items; `None` means no limit.
    """

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int = 1,
        switch_eps: float = 0.1,
        capacity: tuple[float | None, float | None] = (1.2, None),
    ):
        super().__init__()
        if min(d_model, num_expert, world_size) < 1:
            raise ValueError("d_model, num_expert and world_size must all be positive")
        if not 0 <= switch_eps <= 1:
            raise ValueError(f"switch_eps must lie in [0, 1]; got {switch_eps}")
        if len(capacity) != 2 or any(factor is not None and factor <= 0 for factor in capacity):
            raise ValueError(f"capacity must be a pair of positive factors or None; got {capacity}")
        self.experts, self.switch_eps, self.capacity = num_expert * world_size, switch_eps, capacity
        self.router = nn.Linear(d_model, self.experts)

    def forward(self, x: Tensor) -> Routing:
        device = x.device.type
        autocasting = not x.is_meta and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if autocasting else nullcontext():
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            if self.training and self.switch_eps > 0:
                x = x * torch.empty_like(x).uniform_(1 - self.switch_eps, 1 + self.switch_eps)
            logits = F.linear(x, self.router.weight.to(x.dtype), self.router.bias.to(x.dtype))
            probabilities = logits.softmax(dim=1)
        # Without `keepdim`, OpenCV 4 loads the exported ArgMax and returns arbitrary memory from it.
        weight, index = (column.view(-1) for column in probabilities.max(dim=1, keepdim=True))

        routed = index[:, None] == torch.arange(self.experts, device=x.device)
        items = routed.sum().clamp_min(1)
        balance_loss = self.experts * (routed.sum(0) * probabilities.sum(0)).sum() / items / items

        factor = self.capacity[0 if self.training else 1]
        if factor is not None:
            full = places_in_queue(index, self.experts) >= expert_capacity(factor, x.shape[0], self.experts)
            index = index.masked_fill(full, -1)
        return Routing(index, weight, balance_loss)
