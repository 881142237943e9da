import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Routing(NamedTuple):
    index: Tensor  # type: ignore[assignment]
    """[N] each item's expert, or -1 where that expert was full."""
    weight: Tensor
    """[N] the probability of the item's most probable expert."""
    balance_loss: Tensor
    """1 when the load is even, and the number of experts when one takes everything."""


def expert_capacity(factor: float, items: int, experts: int) -> int:
    """How many items an expert takes. Rounded first: in binary, 1.1 * 100 / 2 lies just above 55."""
    return math.ceil(round(factor * items / experts, 9))


def places_in_queue(index: Tensor, experts: int) -> Tensor:
    """[N] how many earlier items go to the same expert."""
    routed = index[:, None] == torch.arange(experts, device=index.device)
    return (routed.cumsum(0) * routed).sum(1) - 1


class SwitchGate(nn.Module):
    """Top-1 routing among `num_expert * world_size` experts (Fedus et al., 2021).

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
