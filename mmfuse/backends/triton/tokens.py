"""Kernel code that reads and writes tokens in the caller's tensors, with RoPE on the way.

Tiles are ``WIDTH`` wide, the head dim ``DIM`` padded to a power of two. Under RoPE each half is padded on its own, so
that a feature's partner is half a tile away. ``starts`` point to each row's first feature.
"""

import triton
import triton.language as tl

from mmfuse.backends.triton.buffers import Side


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Read ``[ROWS, WIDTH]``, with zeros for padding and for absent tokens, whatever those hold."""
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + dims, mask=live[:, None] & (dims < DIM), other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, tile: tl.tensor, inside: tl.tensor, DIM: tl.constexpr) -> None:
    dims = tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + dims, tile.to(starts.dtype.element_ty), mask=inside[:, None] & (dims < DIM))


@triton.jit
def load_turns(side: Side, entries: tl.tensor, live: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    cos = load_rows(side.cos + entries * (DIM // 2), live, DIM // 2, WIDTH // 2)
    return cos, load_rows(side.sin + entries * (DIM // 2), live, DIM // 2, WIDTH // 2)


@triton.jit
def load_rotated(
    starts: tl.tensor,
    side: Side,
    entries: tl.tensor,
    live: tl.tensor,
    gain: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Return the two halves of a tile. RoPE turns them, and multiplies them by ``gain`` before it rounds."""
    HALF: tl.constexpr = WIDTH // 2 if side.cos is None else DIM // 2
    a, b = load_rows(starts, live, min(HALF, DIM), WIDTH // 2), load_rows(starts + HALF, live, DIM - HALF, WIDTH // 2)
    if side.cos is not None:
        cos, sin = load_turns(side, entries, live, DIM, WIDTH)
        # Spelled out, so that every kernel rounds alike and the backward pass meets the scores of the forward pass.
        turned_a = tl.fma(a.to(tl.float32), cos, b.to(tl.float32) * -sin) * gain
        turned_b = tl.fma(b.to(tl.float32), cos, a.to(tl.float32) * sin) * gain
        a, b = turned_a.to(a.dtype), turned_b.to(b.dtype)
    return a, b


@triton.jit
def load_rotated_tile(
    starts: tl.tensor,
    spare: tl.tensor,
    side: Side,
    entries: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return a whole tile for matrix products. Under RoPE it passes through the ``spare`` rows of memory.

    Only a tile that comes straight from memory stays in shared memory on Hopper, where it takes no registers.
    """
    if side.cos is None:
        tile = load_rows(starts, live, DIM, WIDTH)
    else:
        a, b = load_rotated(starts, side, entries, live, 1.0, DIM, WIDTH)
        store_rows(spare, a, live, DIM // 2)
        store_rows(spare + DIM // 2, b, live, DIM // 2)
        tl.debug_barrier()
        dims = tl.arange(0, WIDTH)[None, :]
        half, pair = dims // (WIDTH // 2), dims % (WIDTH // 2)
        tile = tl.load(spare[:, None] + half * (DIM // 2) + pair, mask=live[:, None] & (pair < DIM // 2), other=0.0)
    return tile


@triton.jit
def store_unrotated(
    starts: tl.tensor, tile: tl.tensor, side: Side, entries: tl.tensor, inside: tl.tensor, DIM: tl.constexpr
) -> None:
    if side.cos is None:
        store_rows(starts, tile, inside, DIM)
    else:
        a, b = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        cos, sin = load_turns(side, entries, inside, DIM, tile.shape[1])
        store_rows(starts, a * cos + b * sin, inside, DIM // 2)
        store_rows(starts + DIM // 2, b * cos - a * sin, inside, DIM // 2)


@triton.jit
def squared_norms(tile: tl.tensor) -> tl.tensor:
    tile = tile.to(tl.float32)
    return tl.sum(tile * tile, 1)


@triton.jit
def largest_norm(squares: tl.tensor) -> tl.tensor:
    # A maximum passes over NaN, which must rather widen the band until it reaches the output.
    return tl.sqrt(tl.max(tl.where(squares == squares, squares, float("inf")), 0))
