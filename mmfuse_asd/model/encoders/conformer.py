"""The Conformer of Auto-AVSR (Ma et al., 2023). Attribute names, "cov" included, are those of its checkpoints."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from mmfuse_asd.model.layers import conv_over_time, norm_present, sinusoids


def _layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


class Conformer(nn.Module):
    """Maps ``[B, T, width]`` to the same shape. Every clip needs a present frame."""

    def __init__(self, width: int, depth: int, heads: int, ffn_dim: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(_Layer(width, heads, ffn_dim, kernel, dropout) for _ in range(depth))
        self.after_norm = _layer_norm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        _, length, width = x.shape
        x = self.dropout(x * math.sqrt(width))
        distances = torch.arange(length - 1, -length - 1, -1, device=x.device)
        positions = self.dropout(sinusoids(distances, width).to(x.dtype))
        for layer in self.encoders:
            x = layer(x, positions, mask)
        return self.after_norm(x)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, ffn_dim: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.norm_ff_macaron, self.feed_forward_macaron = _layer_norm(width), _FeedForward(width, ffn_dim, dropout)
        self.norm_mha, self.self_attn = _layer_norm(width), _RelativeAttention(width, heads)
        self.norm_conv, self.conv_module = _layer_norm(width), _Convolution(width, kernel)
        self.norm_ff, self.feed_forward = _layer_norm(width), _FeedForward(width, ffn_dim, dropout)
        self.norm_final = _layer_norm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        x = x.add(self.dropout(self.feed_forward_macaron(self.norm_ff_macaron(x))), alpha=0.5)
        x = x + self.dropout(self.self_attn(self.norm_mha(x), positions, mask))
        x = x + self.dropout(self.conv_module(self.norm_conv(x), mask))
        x = x.add(self.dropout(self.feed_forward(self.norm_ff(x))), alpha=0.5)
        return self.norm_final(x)


class _FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.dropout(self.w_1(x).relu_()))


class _RelativeAttention(nn.Module):
    """Transformer-XL attention: ``score(i, j) = ((q_i + u) . k_j + (q_i + v) . p(i - j)) / sqrt(D)``."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (nn.Linear(width, width) for _ in range(4))
        self.linear_pos = nn.Linear(width, width, bias=False)
        self.pos_bias_u = nn.Parameter(torch.zeros(heads, width // heads))
        self.pos_bias_v = nn.Parameter(torch.zeros(heads, width // heads))

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        length, (heads, size) = x.shape[1], self.pos_bias_u.shape
        q, k, v, p = (
            rearrange(projected, "... t (h d) -> ... h t d", h=heads)
            for projected in (self.linear_q(x), self.linear_k(x), self.linear_v(x), self.linear_pos(positions))
        )
        by_distance = ((q + self.pos_bias_v[:, None]) * size**-0.5) @ p.mT  # [B, H, T, 2T]; column c is T - 1 - c
        # Row i needs the T columns from T - 1 - i on: rows that are one shorter each start one column earlier.
        bias = by_distance.flatten(2)[..., length - 1 : -1].unflatten(2, (length, -1))[..., :length]
        bias = bias.masked_fill(~mask[:, None, None], -math.inf)
        mixed = F.scaled_dot_product_attention(q + self.pos_bias_u[:, None], k, v, bias)
        return self.linear_out(rearrange(mixed, "b h t d -> b t (h d)"))


class _Convolution(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        # Checkpoints store the pointwise layers as convolutions of kernel 1.
        self.pointwise_cov1, self.pointwise_cov2 = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = conv_over_time(self.depthwise_conv, F.glu(self.pointwise_cov1(x)), mask)
        return self.pointwise_cov2(F.silu(norm_present(self.norm, x, mask)))
