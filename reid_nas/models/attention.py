"""Attention over an image's channels or positions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from reid_nas.layers import MultiHeadAttention
from reid_nas.models.parts import residual_output

MAX_TOKENS = 512
"""Self-attention's cost grows with the square of the positions."""
_HEAD_DIM = 32
_FREQUENCIES = 4


class ChannelGate(nn.Module):
    """Squeeze and excitation (Hu et al., 2018)."""

    def __init__(self, channels: int, hidden: int):
        super().__init__()
        self.excite = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gates(x)

    def gates(self, x: Tensor) -> Tensor:
        # A sum's gradient is a view, where a mean's is a new tensor; but in fp16 a sum could overflow.
        by_sum = self.training and x.dtype != torch.float16
        means = x.sum((2, 3)) / (x.shape[2] * x.shape[3]) if by_sum else x.mean((2, 3))
        return self.excite(means).view(-1, x.shape[1], 1, 1)  # OpenCV 4 cannot unsqueeze two axes


class SelfAttention(nn.Module):
    """Positions are encoded as shares of the image, so the same weights serve every resolution."""

    def __init__(self, channels: int):
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.position = nn.Linear(2 * _FREQUENCIES, channels, bias=False)
        self.attend = MultiHeadAttention(channels, channels, max(1, channels // (2 * _HEAD_DIM)), _HEAD_DIM)
        residual_output(self.attend.out)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        tokens = self.norm(x.flatten(2).transpose(1, 2))
        attended = self.attend(tokens + self.position(self._waves(height, width)))
        return x + attended.unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def _waves(self, height: int, width: int) -> Tensor:
        like = self.position.weight

        def count_to(last: int) -> Tensor:
            # `arange` would write its device into an exported graph.
            return like.new_ones(last, dtype=torch.float32).cumsum(0)

        def along(side: int) -> Tensor:
            centres = (count_to(side) - 0.5) / side
            return torch.cos(math.pi * centres[:, None] * count_to(_FREQUENCIES))

        rows, columns = along(height)[:, None].expand(-1, width, -1), along(width).expand(height, -1, -1)
        return torch.cat([rows, columns], dim=2).flatten(0, 1).to(like.dtype)


ATTENTIONS: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "channel": lambda channels: ChannelGate(channels, max(1, channels // 8)),
    "self_attention": SelfAttention,
}
