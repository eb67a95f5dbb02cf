"""Allocate what the kernels need and start them. Nothing here waits for the GPU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmfuse.backends.triton.backward import differentiate
from mmfuse.backends.triton.buffers import forward_buffers, padded, token_major
from mmfuse.backends.triton.forward import attend
from mmfuse.backends.triton.tiles import Tiles, choose_tiling, padded_dim
from mmfuse.backends.triton.tokens import pack
from mmfuse.timeline import skip_margin

Pair = tuple[Tensor, Tensor]


class Side(NamedTuple):
    """The timeline of the queries or of the keys."""

    times: Tensor
    lengths: Tensor | None
    order: Tensor | None
    cos: Tensor | None
    sin: Tensor | None


def forward(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, near, spans, scale = _unflatten(rest)
    out, lse, bands = forward_buffers(q)
    if q.numel() == 0 or k.numel() == 0:
        return out.zero_(), lse.fill_(-math.inf), bands.zero_()
    q, k, v = _aligned(q), _aligned(k), _aligned(v)
    tiles = choose_tiling(q).forward
    norms = q.new_empty(*k.shape[:2], padded(k.shape[2]) // tiles.columns, dtype=torch.float32)
    with torch.cuda.device_of(q):
        columns = _pack(k, v, keys, tiles, norms, contain=spans is not None)
        _start(
            attend,
            tiles,
            (q,),
            queries,
            keys,
            (*columns, norms, near, spans, slopes.contiguous(), out, lse, bands, scale, skip_margin(q.dtype, 1, 1)),
        )
    return out, lse, bands


def backward(
    learn_slopes: bool,
    grad: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    bands: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    queries, keys, near, spans, scale = _unflatten(rest)
    if q.numel() == 0 or k.numel() == 0:
        return token_major(q).zero_(), token_major(k).zero_(), token_major(v).zero_(), slopes.new_zeros(slopes.shape)
    q, k, v, grad = _aligned(q), _aligned(k), _aligned(v), _aligned(grad)
    tiling, dlse = choose_tiling(q), None if dlse is None else dlse.contiguous()
    sums, delta = lse.new_empty(2, *lse.shape[:2], padded(lse.shape[2]))

    def run(tiles: Tiles, own: Pair, other: Pair, rows: Side, columns: Side, ranges: tuple, results: tuple) -> None:
        # Packing k and v again costs one pass over memory, and spares keeping two more tensors for each layer.
        packed = _pack(*other, columns, tiles)
        arguments = (*packed, *ranges, slopes.contiguous(), out, lse, dlse, bands, sums, delta, *results, scale)
        flags = {"BAND_ROWS": tiling.forward.rows, "KEYS": results[1] is not None, "SLOPES": results[2] is not None}
        _start(differentiate, tiles, own, rows, columns, arguments, **flags)

    with torch.cuda.device_of(q):
        dq = token_major(q)
        parts = lse.new_empty(*lse.shape[:2], sums.shape[2] // tiling.queries.rows) if learn_slopes else None
        # The slope gradient's sums would not fit under a cap on registers.
        tiles = tiling.queries._replace(registers=255) if learn_slopes else tiling.queries
        run(tiles, (q, grad), (k, v), queries, keys, (near, spans), (dq, None, parts))
        near = None if near is None else torch.searchsorted(queries.times, keys.times)
        spans = None if spans is None else _transposed(spans, k.shape[2])
        dk, dv = token_major(k), token_major(v)
        run(tiling.keys, (k, v), (q, grad), keys, queries, (near, spans), (dk, dv, None))
    return dq, dk, dv, slopes.new_zeros(slopes.shape) if parts is None else parts.sum((0, 2))


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Side, Side, Any, Any, float]:
    *tensors, scale = arguments
    tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    return Side(*tensors[:5]), Side(*tensors[5:10]), tensors[10], tensors[11], scale


def _transposed(spans: Tensor, keys: int) -> Tensor:
    """Turn each query's range of keys into each key's range of queries."""
    index = torch.arange(keys, device=spans.device).repeat(len(spans), 2, 1)
    return torch.searchsorted(spans.flip(1), index, right=True)


def _alignment(x: Tensor) -> int:
    """Strides are passed in this unit, which tells the compiler that rows allow wide loads."""
    return math.gcd(x.shape[3], 8)


def _aligned(x: Tensor) -> Tensor:
    unit = _alignment(x)
    fits = x.stride(3) == 1 and x.data_ptr() % 16 == 0 and not any(stride % unit for stride in x.stride()[:3])
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _layout(*tensors: Tensor) -> tuple[int, ...]:
    """Return the strides of the tensors, then DIM, WIDTH and ALIGN."""
    dim, unit = tensors[0].shape[3], _alignment(tensors[0])
    return *(stride // unit for x in tensors for stride in x.stride()[:3]), dim, padded_dim(dim), unit


def _pack(
    x: Tensor, y: Tensor, side: Side, tiles: Tiles, norms: Tensor | None = None, contain: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, count, dim = x.shape
    size, clocks = padded(count), len(side.times)
    shape = (batch, heads, size, padded_dim(dim))
    packed = x.new_empty(shape), x.new_empty(shape), x.new_empty(clocks, 4, size, dtype=torch.float32)
    grid = (batch * heads * size // tiles.columns,)
    options = {"num_warps": 8 if shape[3] > 64 else 4, "enable_fp_fusion": True, "CONTAIN": contain}
    pack[grid](x, y, *side, *packed, norms, batch, heads, clocks, count, *_layout(x, y), tiles.columns, **options)
    return packed


def _start(
    kernel: Any, tiles: Tiles, own: tuple[Tensor, ...], rows: Side, columns: Side, arguments: tuple, **flags: int
) -> None:
    batch, heads, count, _ = own[0].shape
    # Plain TF32 keeps 10 bits, so it is used only where the user has allowed it for matrix products.
    exact = own[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    kernel[(batch * heads * padded(count) // tiles.rows,)](
        *own,
        *rows,
        columns.times,
        columns.lengths,
        *arguments,
        batch,
        heads,
        len(rows.times),
        count,
        columns.times.shape[1],
        *_layout(*own),
        tiles.rows,
        tiles.columns,
        "tf32x3" if exact else "tf32",
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
        enable_fp_fusion=True,
        **flags,
    )
