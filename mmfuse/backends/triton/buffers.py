"""The shapes of what the kernels write, for real launches and for tracing alike."""

import torch
from torch import Tensor

from mmfuse.backends.triton.tiles import choose_tiling

# Scratch buffers are padded to a multiple of the largest tile, so that loops read them without masks.
PAD = 128


def padded(length: int) -> int:
    return (length + PAD - 1) // PAD * PAD


def token_major(like: Tensor) -> Tensor:
    """Return an empty ``[B, H, N, D]`` laid out as ``[B, N, H, D]``, so that merging heads is free."""
    batch, heads, length, dim = like.shape
    return like.new_empty(batch, length, heads, dim).transpose(1, 2)


def forward_buffers(q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, each row's log-sum-exp, and the range of keys that each tile of rows has read."""
    batch, heads, length, _ = q.shape
    tiles = padded(length) // choose_tiling(q).forward.rows
    lse = q.new_empty(batch, heads, length, dtype=torch.float32)
    # Flat, since an axis that may be of size 1 would make `torch.compile` trace again when it is not.
    return token_major(q), lse, q.new_empty(batch * heads * tiles * 2, dtype=torch.int32)
