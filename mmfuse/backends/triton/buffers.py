"""What the host and the kernels agree on: the form of a timeline, and the shapes of what the kernels write."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each sample's room in scratch memory is a multiple of the largest tile, so that tiles are read without masks.
PAD = 128


class Side(NamedTuple):
    """The timeline of the queries or of the keys. In a kernel each tensor is a pointer."""

    times: Tensor
    lengths: Tensor | None  # of each sample, if any token may be absent
    offsets: Tensor | None
    order: Tensor | None
    cos: Tensor | None
    sin: Tensor | None


class Loop(NamedTuple):
    """How a kernel loops over the columns. It is fixed when the kernel is compiled."""

    columns: int  # in a tile
    careful_columns: int  # in one step through careful tiles, which need more registers for each score
    stages: int
    precision: str


def token_major(like: Tensor) -> Tensor:
    """Return an empty ``[B, H, N, D]`` laid out as ``[B, N, H, D]``, so that merging heads is free."""
    _, heads, length, dim = like.shape
    return like.new_empty_strided(like.shape, (length * heads * dim, dim, heads * dim, 1))


def forward_buffers(q: Tensor) -> tuple[Tensor, Tensor]:
    """Return room for the output and for each row's log-sum-exp."""
    return token_major(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def timeline_buffers(times: Tensor, mask: Tensor | None, frequencies: Tensor | None) -> tuple[Any, ...]:
    """Return room for a side's times, lengths, cosines and sines, and a flag that starts out true."""
    count = times.shape[-1]
    clocks = mask.shape[0] if mask is not None else times.shape[0] if times.ndim == 2 else 1
    lengths = cos = sin = None
    if mask is not None:
        lengths = times.new_empty(clocks, dtype=torch.int64)
    if frequencies is not None:
        cos, sin = (times.new_empty(clocks, count, frequencies.shape[0], dtype=torch.float32) for _ in range(2))
    return times.new_empty(clocks, count, dtype=torch.float64), lengths, cos, sin, times.new_ones((), dtype=torch.bool)
