"""Allocate what the kernels need and start them. Nothing here waits for the GPU."""

import math
from typing import Any

import torch
from torch import Tensor

from mmfuse.backends.triton.backward import key_gradients, query_gradients
from mmfuse.backends.triton.buffers import PAD, Loop, Side, forward_buffers, timeline_buffers, token_major
from mmfuse.backends.triton.forward import attend
from mmfuse.backends.triton.layout import PLANES
from mmfuse.backends.triton.pack import pack_keys, pack_queries
from mmfuse.backends.triton.tiles import Tiles, Tiling, choose_tiling, make_room, padded_dim
from mmfuse.backends.triton.times import align_times, tabulate_rope
from mmfuse.clock import RESOLUTION
from mmfuse.timeline import skip_margin


def timeline(times: Tensor, mask: Tensor | None, slopes: Tensor, frequencies: Tensor | None) -> tuple[Any, ...]:
    """Return the sorted times, their order, the lengths, the cosines and the sines, and whether the clock is valid."""
    aligned, lengths, cos, sin, valid = timeline_buffers(times, mask, frequencies)
    limit = 1 / (RESOLUTION * torch.finfo(times.dtype).eps) if times.is_floating_point() else 0.0
    frequencies, pairs = (None, 0) if frequencies is None else (frequencies.contiguous(), frequencies.shape[0])
    with torch.cuda.device_of(times):
        align_times[(aligned.shape[0],)](
            *(times, mask, slopes.contiguous(), frequencies, aligned, lengths, valid, limit),
            *(aligned.shape[1], slopes.shape[0], pairs, *_row_strides(times), *_row_strides(mask)),
            BLOCK=2048,
            num_warps=8,
            enable_fp_fusion=True,
        )
        aligned, order = aligned.sort(stable=True)
        if cos is not None:
            tabulate_rope[(math.ceil(cos.numel() / 1024),)](
                aligned, frequencies, cos, sin, aligned.numel(), PAIRS=pairs, BLOCK=1024, enable_fp_fusion=True
            )
    return aligned, order, lengths, cos, sin, valid


def forward(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, lse = forward_buffers(q)
    if q.numel() == 0 or k.numel() == 0:
        return out.zero_(), lse.fill_(-math.inf)
    call, q = _Call(q, k, slopes, *rest), _aligned(q)
    tiles = call.tiling(q).forward
    with torch.cuda.device_of(q):
        tensors = (q, call.queries, call.keys, call.spans, call.pack_keys(k, v, tiles.columns), call.slopes, out, lse)
        call.start(attend, tiles, call.heads, call.queries, call.keys, tensors, **_strides(q))
    return out, lse


def backward(
    learn_slopes: bool,
    grad: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv = token_major(q), token_major(k), token_major(v)
    if q.numel() == 0 or k.numel() == 0:
        return dq.zero_(), dk.zero_(), dv.zero_(), slopes.new_zeros(slopes.shape)
    call = _Call(q, k, slopes, *rest)
    tiling = call.tiling(q, learn_slopes)
    queries, keys, dlse = call.queries, call.keys, None if dlse is None else dlse.contiguous()
    with torch.cuda.device_of(q):
        # Packing k and v again costs one pass over memory, and spares keeping two more tensors for each layer.
        key_scratch = call.pack_keys(k, v, tiling.queries.columns, distances=learn_slopes)
        query_scratch = call.pack(pack_queries, q, grad, queries, tiling.keys.columns, out, lse, dlse)

        shares = lse.new_empty(call.heads, call.slots(queries) // tiling.queries.rows) if learn_slopes else None
        tensors = (queries, keys, call.spans, query_scratch, key_scratch, call.slopes, dlse, dq, shares)
        call.start(query_gradients, tiling.queries, call.heads, queries, keys, tensors, TOKENS=tiling.keys.columns)

        spans = None if call.spans is None else _transposed(call.spans, k.shape[2])
        mirrored = (keys, queries, spans, key_scratch, query_scratch, call.slopes, dk, dv)
        call.start(key_gradients, tiling.keys, k.shape[1], keys, queries, mirrored, TOKENS=tiling.queries.columns)
    return dq, dk, dv, slopes.new_zeros(slopes.shape) if shares is None else shares.sum(1)


class _Call:
    """What all launches of one pass share."""

    def __init__(self, q: Tensor, k: Tensor, slopes: Tensor, *rest: Any) -> None:
        *given, self.cross, self.scale = rest
        clocks: list[Any] = [None if tensor is None else tensor.contiguous() for tensor in given]
        self.spans = clocks.pop()
        self.queries, self.keys = Side(*clocks[: len(Side._fields)]), Side(*clocks[len(Side._fields) :])
        self.slopes, self.dtype = slopes.contiguous(), q.dtype
        batch, self.heads, _, self.dim = q.shape
        self.group, self.width = self.heads // k.shape[1], padded_dim(self.dim)
        self.samples = batch if self.keys.offsets is None else self.keys.offsets.shape[0] - 1

    def tiling(self, q: Tensor, learn_slopes: bool = False) -> Tiling:
        features = {"window": self.spans is not None, "cross": self.cross, "shared_heads": self.group > 1}
        return make_room(choose_tiling(q), **features, learn_slopes=learn_slopes)

    def slots(self, side: Side) -> int:
        """How many tokens of a head the scratch memory has room for; see :func:`layout.first_slot`."""
        count = side.times.shape[1]
        tiles = self.samples * math.ceil(count / PAD) if side.offsets is None else count // PAD + self.samples + 1
        return tiles * PAD

    def pack_keys(self, k: Tensor, v: Tensor, tokens: int, distances: bool = False) -> Tensor:
        flags = {"GROUP": self.group, "WINDOW": self.spans is not None, "DISTANCES": distances}
        return self.pack(pack_keys, k, v, self.keys, tokens, self.scale, **flags)

    def pack(self, kernel: Any, x: Tensor, y: Tensor, side: Side, tokens: int, *more: Any, **flags: Any) -> Tensor:
        """Return scratch memory that holds x and y, in tiles of ``tokens``."""
        x, y, slots = _aligned(x), _aligned(y), self.slots(side)
        floats = self.heads * PLANES.value + x.shape[1] * 2 * self.width * x.element_size() // 4
        scratch = x.new_empty(slots * floats, dtype=torch.float32)
        kernel[(x.shape[1] * slots // tokens,)](
            *(x, y, side, scratch, self.slopes, *more),
            **self._sizes(side),
            **_strides(x, y),
            TOKENS=tokens,
            num_warps=8 if self.width > 64 else 4,
            maxnreg=None if self.spans is None else 128,  # there the assembler would aim lower, and spill
            enable_fp_fusion=True,
            **flags,
        )
        return scratch

    def start(
        self, kernel: Any, tiles: Tiles, heads: int, rows: Side, columns: Side, tensors: tuple, **more: int
    ) -> None:
        """Run one program for each tile of rows in each of ``heads``."""
        # Plain TF32 keeps 10 bits, so it is used only where the user has allowed it for matrix products.
        exact = self.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
        careful_columns = tiles.columns if self.spans is None else min(tiles.columns, 32)  # a window takes registers
        kernel[(heads * self.slots(rows) // tiles.rows,)](
            *tensors,
            scale=self.scale,
            margin=skip_margin(self.dtype, 1, 1) / math.log(2),
            **self._sizes(rows),
            other_count=columns.times.shape[1],
            other_slots=self.slots(columns),
            GROUP=self.group,
            CROSS=self.cross,
            ROWS=tiles.rows,
            LOOP=Loop(tiles.columns, careful_columns, tiles.stages, "tf32x3" if exact else "tf32"),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=tiles.registers,
            enable_fp_fusion=True,
            **more,
        )

    def _sizes(self, side: Side) -> dict[str, int]:
        clocks, count = side.times.shape
        sizes = {"samples": self.samples, "heads": self.heads, "clocks": clocks, "count": count}
        return sizes | {"slots": self.slots(side), "DIM": self.dim, "WIDTH": self.width}


def _transposed(spans: Tensor, keys: int) -> Tensor:
    """Turn each query's range of keys into each key's range of queries."""
    index = torch.arange(keys, device=spans.device).repeat(len(spans), 2, 1)
    return torch.searchsorted(spans.flip(1), index, right=True)


def _row_strides(x: Tensor | None) -> list[int]:
    """The strides of x as ``[B, N]``, with zero for an axis that is broadcast."""
    strides = [] if x is None else [stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    return [0, 0, *strides][-2:]


def _alignment(x: Tensor) -> int:
    """Strides are passed in this unit, which tells the compiler that rows allow wide loads."""
    return math.gcd(x.shape[3], 8)


def _aligned(x: Tensor) -> Tensor:
    unit = _alignment(x)
    fits = x.stride(3) == 1 and x.data_ptr() % 16 == 0 and not any(stride % unit for stride in x.stride()[:3])
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _strides(*tensors: Tensor) -> dict[str, int]:
    """The strides of one or two tensors, which the kernels call x and y."""
    unit = _alignment(tensors[0])
    strides = {"ALIGN": unit}
    for name, x in zip("xy", tensors, strict=False):
        strides |= {f"{name}_{axis}": stride // unit for axis, stride in zip("bhn", x.stride(), strict=False)}
    return strides
