"""Kernel code that moves tokens: between the caller's order and time order, with RoPE on the way.

In every kernel a program owns a tile of *rows*, read straight from the caller's tensors, and loops over tiles of
*columns*, which :func:`pack` has sorted, rotated and padded beforehand. A rotated tile pads each half of the
head dim on its own, so that undoing the rotation is a split in the middle.
"""

import triton
import triton.language as tl

from mmfuse.backends.triton import buffers

PAD = tl.constexpr(buffers.PAD)
# Lengths and strides never specialise a kernel, so no new shape compiles anything.
SIZES = ["batches", "heads", "clocks", "row_count", "column_count", "x_b", "x_h", "x_n", "y_b", "y_h", "y_n"]


@triton.jit
def padded(count: tl.tensor) -> tl.tensor:
    return tl.cdiv(count, PAD) * PAD


@triton.jit
def locate(batches: tl.tensor, heads: tl.tensor, clocks: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's sample, head, clock and first row. All but the last are int64, as offsets need."""
    # One grid axis, as the others end at 65,535. The last heads are the flattest and slowest, so they start first.
    program, tiles = tl.program_id(0), padded(count) // ROWS
    sample, head = program // tiles % batches, heads - 1 - program // tiles // batches
    return sample.to(tl.int64), head.to(tl.int64), (sample % clocks).to(tl.int64), program % tiles * ROWS


@triton.jit
def present_count(lengths: tl.tensor, clock: tl.tensor, count: tl.tensor) -> tl.tensor:
    if lengths is not None:
        count = tl.load(lengths + clock).to(tl.int32)
    return count


@triton.jit
def places_of(order: tl.tensor, clock: tl.tensor, rows: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Where rows in time order lie in the caller's tensors."""
    places = rows.to(tl.int64)
    if order is not None:
        places = tl.load(order + clock * count + rows, mask=rows < count, other=0)
    return places


@triton.jit
def rows_again(start: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The rows from ``start`` on, in a form that the compiler cannot tell from any other.

    It would otherwise hold the masks, addresses and RoPE table of a kernel's start in registers until its end.
    """
    return start + tl.minimum(count, 0) * ROWS + tl.arange(0, ROWS)


@triton.jit
def token_major(
    sample: tl.tensor, head: tl.tensor, places: tl.tensor, count: tl.tensor, heads: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return ((sample * count + places) * heads + head) * DIM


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
def load_rotated(
    starts: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    entries: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if cos is None:
        tile = load_rows(starts, live, DIM, WIDTH)
    else:
        # Each feature is read again beside its partner: joining two halves would slow every later dot on Ampere.
        dims = tl.arange(0, WIDTH)[None, :]
        pairs, second = dims % (WIDTH // 2), dims // (WIDTH // 2)
        mask, table = live[:, None] & (pairs < DIM // 2), entries[:, None] * (DIM // 2) + pairs
        own = tl.load(starts[:, None] + second * (DIM // 2) + pairs, mask=mask, other=0.0).to(tl.float32)
        partner = tl.load(starts[:, None] + (1 - second) * (DIM // 2) + pairs, mask=mask, other=0.0).to(tl.float32)
        c, s = tl.load(cos + table, mask=mask, other=0.0), tl.load(sin + table, mask=mask, other=0.0)
        # Spelled out, so that every kernel rounds alike and the backward pass meets the scores of the forward pass.
        tile = tl.fma(own, c, partner * tl.where(second == 1, s, -s)).to(starts.dtype.element_ty)
    return tile


@triton.jit
def store_unrotated(
    starts: tl.tensor,
    tile: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    entries: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    if cos is None:
        store_rows(starts, tile, inside, DIM)
    else:
        a, b = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        c = load_rows(cos + entries * (DIM // 2), inside, DIM // 2, a.shape[1])
        s = load_rows(sin + entries * (DIM // 2), inside, DIM // 2, a.shape[1])
        store_rows(starts, a * c + b * s, inside, DIM // 2)
        store_rows(starts + DIM // 2, b * c - a * s, inside, DIM // 2)


@triton.jit
def largest_norm(tile: tl.tensor) -> tl.tensor:
    tile = tile.to(tl.float32)
    squares = tl.sum(tile * tile, 1)
    # A maximum passes over NaN, which must rather widen the band until it reaches the output.
    return tl.sqrt(tl.max(tl.where(squares == squares, squares, float("inf")), 0))


@triton.jit
def packed_tile(buffer: tl.tensor, token: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to a tile of a packed buffer, from its ``token``-th token on."""
    within = tl.arange(0, COLUMNS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    # Without the hints, some versions of Triton read a loop's tiles one element at a time.
    return tl.max_contiguous(tl.multiple_of(buffer + token * WIDTH + within, (2, 16)), (1, WIDTH))


@triton.jit(do_not_specialize=SIZES)
def pack(
    x: tl.tensor,
    y: tl.tensor,
    times: tl.tensor,
    lengths: tl.tensor,
    order: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    packed_x: tl.tensor,
    packed_y: tl.tensor,
    marks: tl.tensor,
    norms: tl.tensor,
    batches: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    column_count: tl.int32,
    x_b: tl.int64,
    x_h: tl.int64,
    x_n: tl.int64,
    y_b: tl.int64,
    y_h: tl.int64,
    y_n: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
    CONTAIN: tl.constexpr,
) -> None:
    """Lay out x (rotated) and y as columns: k and v, or q and the output's gradient.

    ``marks``, ``[clocks, 4, padded]``, holds each column's time in float32 without loss: its distances to the last
    and to the first time of its tile, and a high and a low part. ``norms`` holds each tile's largest norm of x.
    """
    sample, head, clock, start = locate(batches, heads, clocks, column_count, COLUMNS)
    length = present_count(lengths, clock, column_count)
    if start < length:
        index = start + tl.arange(0, COLUMNS)
        live, size = index < length, padded(column_count)
        places = places_of(order, clock, index, column_count)
        x_tile = load_rotated(
            x + (sample * x_b + head * x_h + places * x_n) * ALIGN,
            cos,
            sin,
            clock * column_count + index,
            live,
            DIM,
            WIDTH,
        )
        y_tile = load_rows(y + (sample * y_b + head * y_h + places * y_n) * ALIGN, live, DIM, WIDTH)
        if CONTAIN:  # a window masks scores, but a weight of zero times NaN in v is NaN: move the fault into k
            faulty = (tl.sum(x_tile.to(tl.float32) * 0 + y_tile.to(tl.float32) * 0, 1) != 0)[:, None]
            x_tile = tl.where(faulty, float("nan"), x_tile).to(x_tile.dtype)
            y_tile = tl.where(faulty, 0.0, y_tile).to(y_tile.dtype)
        stream = (sample * heads + head) * size
        tl.store(packed_tile(packed_x, stream + start, COLUMNS, WIDTH), x_tile)
        tl.store(packed_tile(packed_y, stream + start, COLUMNS, WIDTH), y_tile)
        if norms is not None:
            tl.store(norms + (stream + start) // COLUMNS, largest_norm(x_tile))

        if (head == 0) & (sample == clock):
            times += clock * column_count
            time = tl.load(times + tl.minimum(index, length - 1))
            last, high = tl.load(times + tl.minimum(start + COLUMNS, length) - 1), time.to(tl.float32)
            marked = marks + clock * 4 * size + index
            tl.store(marked, (last - time).to(tl.float32))
            tl.store(marked + size, (time - tl.load(times + start)).to(tl.float32))
            tl.store(marked + 2 * size, high)
            tl.store(marked + 3 * size, (time - high.to(tl.float64)).to(tl.float32))
