import torch.nn.functional as F
from torch import Tensor, nn


class MultiHeadAttention(nn.Module):
    """Self-attention (Vaswani et al., 2017) from [B, L, in_dim] to [B, L, out_dim]."""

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
