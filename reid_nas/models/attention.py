"""Provides attention over a cell's feature maps, and attention pooling for the head."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from reid_nas.layers import MultiHeadAttention
from reid_nas.models.operations import ChannelGate, require_usable, residual_output
from reid_nas.system.registry import Registry

Attention = Callable[[int], nn.Module]
MAX_TOKENS = 512
"""The most positions that self-attention takes, since its cost grows with their square."""
_HEAD_DIM = 32
_FREQUENCIES = 4
_POOLING_HEADS = 4
_LOWEST_PRIOR = -8.0


def _count_to(last: int, like: Tensor) -> Tensor:
    """Return 1, 2, ..., `last`, without `arange`, which would write its device into an exported graph."""
    return like.new_ones(last, dtype=torch.float32).cumsum(0)


def _centres(count: int, like: Tensor) -> Tensor:
    """Return the centres of `count` equal parts of [0, 1]."""
    return (_count_to(count, like) - 0.5) / count


class SelfAttention(nn.Module):
    """Applies multi-head self-attention over the positions of a feature map.

    Positions are given as shares of the image, so the weights suit any resolution.
    """

    def __init__(self, channels: int):
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.position = nn.Linear(2 * _FREQUENCIES, channels, bias=False)
        self.attend = MultiHeadAttention(channels, channels, max(1, channels // (2 * _HEAD_DIM)), _HEAD_DIM)
        residual_output(self.attend.out)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        tokens = self.norm(x.flatten(2).transpose(1, 2))
        attended = self.attend(tokens + self.position(self._position_features(height, width)))
        return x + attended.unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def _position_features(self, height: int, width: int) -> Tensor:
        """Return cosines of each position's row and column: [positions, 2 * frequencies]."""
        like = self.position.weight

        def along(side: int) -> Tensor:
            return torch.cos(math.pi * _centres(side, like)[:, None] * _count_to(_FREQUENCIES, like))

        rows, columns = along(height)[:, None].expand(-1, width, -1), along(width).expand(height, -1, -1)
        return torch.cat([rows, columns], dim=2).flatten(0, 1).to(like.dtype)


class FadeIn(nn.Module):
    """Wraps an attention layer so that it begins as the identity. Each channel learns how much to take."""

    def __init__(self, attention: nn.Module, channels: int):
        super().__init__()
        self.attention, self.share = attention, nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.share.view(1, -1, 1, 1).to(x.dtype) * (self.attention(x) - x)


class AttentionPool(nn.Module):
    """Pools maps into stripes by attention, with several heads that each read a share of the channels.

    Each stripe attends over the whole map. A fixed prior on the rows makes it begin at its own.
    """

    def __init__(self, channels: int, stripes: int):
        super().__init__()
        self.stripes, self.heads = stripes, math.gcd(channels, _POOLING_HEADS)
        self.score = nn.Conv2d(channels, self.heads * stripes, 1, bias=False)

    def weights(self, maps: Tensor) -> Tensor:
        """Return the weights as [images, heads, stripes, positions]. They sum to 1 over the positions."""
        height, width = maps.shape[2:]
        offsets = _centres(height, self.score.weight) - _centres(self.stripes, self.score.weight)[:, None]
        prior = (-2 * (self.stripes * offsets) ** 2).clamp_min(_LOWEST_PRIOR)
        scores = self.score(maps) + prior.repeat(self.heads, 1).view(1, -1, height, 1)
        return scores.reshape(-1, self.heads, self.stripes, height * width).softmax(dim=3)

    def forward(self, maps: Tensor) -> Tensor:
        _, channels, height, width = maps.shape
        values = maps.permute(0, 2, 3, 1).reshape(-1, height * width, self.heads, channels // self.heads)
        pooled = self.weights(maps).to(maps.dtype) @ values.transpose(1, 2)
        return pooled.transpose(1, 2).flatten(1)


ATTENTIONS = Registry[Attention](
    "attention",
    built_in={
        "none": nn.Identity,
        "channel": lambda channels: ChannelGate(channels, max(1, channels // 8)),
        "self_attention": SelfAttention,
    },
)


def register_attention(name: str, attention: Attention) -> None:
    """Make `name` usable as a cell's `attention`. A space that chooses among attentions gains it.

    Args:
        name: Lower-case letters, digits and underscores.
        attention: `attention(channels)` returns a module that keeps the shape [N, channels, H, W].
    """
    ATTENTIONS.register(name, attention)


def build_attention(name: str, channels: int) -> nn.Module:
    """Build a registered attention layer, or one that timm's `create_attn` knows, such as `eca` or `cbam`."""
    from_timm = None if name in ATTENTIONS else timm_attention(name)
    build = partial(from_timm or ATTENTIONS.find(name), channels)
    if name not in ATTENTIONS or name in ATTENTIONS.users_own:
        rule = "attention(channels) must give a module that keeps the shape [N, channels, H, W]"
        require_usable(f"The attention '{name}'", build, channels, channels, rule)
    return build()


def timm_attention(name: str) -> Attention | None:
    """Return timm's attention layer of this name, or None if it has none."""
    from timm.layers import get_attn

    with suppress(AssertionError):  # timm's way to say that it has no such layer
        return get_attn(name)
    return None
