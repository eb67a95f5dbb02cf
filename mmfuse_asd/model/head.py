"""The prediction head."""

import torch
from torch import Tensor, nn

from mmfuse_asd.model.config import ModelConfig
from mmfuse_asd.model.layers import conv_over_time, sinusoids


class Head(nn.Module):
    """Maps ``[B, T, width]`` to two logits per frame: convolution, Transformer layer, convolution, linear layer."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        dim, kernel = config.head_dim, config.head_kernel
        self.positions = config.head_positions
        self.reduce = nn.Conv1d(width, dim, kernel, padding=kernel // 2)
        self.layer = nn.TransformerEncoderLayer(
            dim, config.head_heads, config.head_ffn_dim, config.dropout, batch_first=True
        )
        self.layer.self_attn.dropout = 0.0  # As in the fusion, dropout leaves the attention weights alone.
        self.smooth = nn.Conv1d(dim, dim, 3, padding=1)
        self.logits = nn.Linear(dim, 2)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = conv_over_time(self.reduce, x, mask)
        if self.positions:
            x = x + sinusoids(torch.arange(x.shape[1], device=x.device), x.shape[2]).to(x.dtype)
        # A clip with no frame at all attends to its padding, since a softmax over nothing is NaN.
        x = self.layer(x, src_key_padding_mask=~mask & mask.any(1, keepdim=True))
        return self.logits(conv_over_time(self.smooth, x, mask))
