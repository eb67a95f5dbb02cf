"""The parts that :class:`mmfuse.JointFusion` is made of."""

import torch
from einops import rearrange
from torch import Tensor, nn

from mmfuse.backends import Attend
from mmfuse.timeline import take


class StreamInput(nn.Module):
    """Bring a stream's features to the common width, and mark them with its type."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.project = nn.Identity() if width == dim else nn.Linear(width, dim)
        self.embedding = nn.Parameter(torch.randn(dim) * 0.02)

    def forward(self, features: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            features = features.where(mask[..., None], 0)
        return self.project(features) + self.embedding


class FusionLayer(nn.Module):
    """A pre-norm Transformer layer."""

    def __init__(self, dim: int, heads: int, ffn_dim: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.to_q = nn.Linear(dim, dim)
        self.to_kv = nn.Linear(dim, 2 * dim)
        self.to_out = nn.Linear(dim, dim)
        self.ffn_norm = nn.LayerNorm(dim)
        self.ffn = nn.Sequential(nn.Linear(dim, ffn_dim), nn.GELU(), nn.Linear(ffn_dim, dim))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """Update ``tokens``, ``[B, N, C]``, or compute only those at ``rows``, ``[B or 1, Q]``."""
        tokens = take(tokens, rows) + self.dropout(self._attention(tokens, attend, rows))
        return tokens + self.dropout(self.ffn(self.ffn_norm(tokens)))

    def _attention(self, tokens: Tensor, attend: Attend, rows: Tensor | None) -> Tensor:
        normed = self.attention_norm(tokens)
        q = self.to_q(take(normed, rows)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k, v = (x.transpose(1, 2) for x in self.to_kv(normed).unflatten(-1, (2, self.heads, -1)).unbind(2))
        out: Tensor = self.to_out(rearrange(attend(q, k, v), "b h n d -> b n (h d)"))
        return out
