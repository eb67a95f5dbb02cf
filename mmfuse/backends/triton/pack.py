"""The kernels that copy tokens into scratch memory: sorted, rotated, padded, and with their marks beside them."""

import triton
import triton.language as tl

from mmfuse.backends.triton.buffers import Side
from mmfuse.backends.triton.layout import (
    BIAS,
    DISTANCE,
    HIGH,
    LOW,
    LOWEST,
    MINUS_DELTA,
    NORM,
    SHIFT,
    SIZES,
    Packed,
    Sample,
    Sizes,
    find_packed,
    head_major,
    locate,
    mark,
    padded,
    places_of,
    token_major,
    token_tile,
)
from mmfuse.backends.triton.scores import LOG2_E, split_scale, two_parts
from mmfuse.backends.triton.tokens import largest_norm, load_rotated, load_rows, squared_norms


@triton.jit
def store_tokens(packed: Packed, start: tl.tensor, a: tl.tensor, b: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Write the halves of k or q, with their ``values`` beside them, and return the largest norm."""
    TOKENS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    slots = (start + tl.arange(0, TOKENS)).to(tl.int64)
    first_half = packed.tokens + slots[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH // 2)[None, :]
    tl.store(first_half, a)
    tl.store(first_half + WIDTH // 2, b)
    tl.store(token_tile(packed, start, 1, TOKENS, WIDTH), values)
    return largest_norm(squared_norms(a) + squared_norms(b))


@triton.jit
def store_marks(
    packed: Packed,
    sample: Sample,
    start: tl.tensor,
    slope: tl.tensor,
    norm: tl.tensor,
    shifts: tl.tensor,
    DISTANCES: tl.constexpr,
) -> None:
    """Write a tile's times, its norm, its shifts and its biases."""
    TOKENS: tl.constexpr = shifts.shape[0]
    index, last = start + tl.arange(0, TOKENS), sample.length - 1
    times = tl.load(sample.times + tl.minimum(index, last))
    high, low = two_parts(times)
    tl.store(mark(packed, HIGH, index), high)
    tl.store(mark(packed, LOW, index), low)
    tl.store(mark(packed, SHIFT, index), shifts)
    tl.store(mark(packed, NORM, start // TOKENS), norm)
    for after in tl.static_range(2):
        edge = tl.load(sample.times + tl.minimum(start if after else start + TOKENS - 1, last))
        distances = tl.abs((times - edge).to(tl.float32))
        tl.store(mark(packed, BIAS + after, index), shifts - distances * (slope * LOG2_E))
        if DISTANCES:
            tl.store(mark(packed, DISTANCE + after, index), distances)


@triton.jit(do_not_specialize=SIZES)
def pack_keys(
    k: tl.tensor,
    v: tl.tensor,
    side: Side,
    scratch: tl.tensor,
    slopes: tl.tensor,
    scale: tl.float32,
    samples: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    count: tl.int32,
    slots: tl.int32,
    x_b: tl.int64,
    x_h: tl.int64,
    x_n: tl.int64,
    y_b: tl.int64,
    y_h: tl.int64,
    y_n: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    DISTANCES: tl.constexpr,
) -> None:
    """Pack k and v. Their strides start with ``x`` and ``y``, and count in units of ``ALIGN``."""
    sizes = Sizes(samples, heads, clocks, count, slots)
    sample, key_head, start = locate(side, sizes, TOKENS, GROUP)
    if start < padded(sample.length):
        index = start + tl.arange(0, TOKENS)
        live, places = index < sample.length, places_of(side, sample, index)
        k_starts = k + (sample.batch * x_b + key_head * x_h + places * x_n) * ALIGN
        gain, _ = split_scale(scale, side, k.dtype.element_ty)
        k_a, k_b = load_rotated(k_starts, side, sample.entry + index, live, gain, DIM, WIDTH)
        v_tile = load_rows(v + (sample.batch * y_b + key_head * y_h + places * y_n) * ALIGN, live, DIM, WIDTH)
        if WINDOW:  # it masks scores, but a weight of zero times NaN in v is NaN: move the fault into k
            faulty = (squared_norms(k_a * 0 + k_b * 0) + squared_norms(v_tile * 0) != 0)[:, None]
            k_a = tl.where(faulty, float("nan"), k_a).to(k_a.dtype)
            v_tile = tl.where(faulty, 0.0, v_tile).to(v_tile.dtype)
        packed = find_packed(scratch, sizes, sample, key_head * GROUP, k_a.dtype, WIDTH, GROUP)
        norm = store_tokens(packed, start, k_a, k_b, v_tile)

        padding = tl.where(live, 0.0, -float("inf"))  # an infinite shift needs no mask
        for member in range(GROUP):
            head = key_head * GROUP + member
            marks = find_packed(scratch, sizes, sample, head, k_a.dtype, WIDTH, GROUP)
            store_marks(marks, sample, start, tl.load(slopes + head), norm, padding, DISTANCES)


@triton.jit(do_not_specialize=SIZES)
def pack_queries(
    q: tl.tensor,
    grad: tl.tensor,
    side: Side,
    scratch: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    samples: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    count: tl.int32,
    slots: tl.int32,
    x_b: tl.int64,
    x_h: tl.int64,
    x_n: tl.int64,
    y_b: tl.int64,
    y_h: tl.int64,
    y_n: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Pack q and the output's gradient, for the backward pass."""
    sizes = Sizes(samples, heads, clocks, count, slots)
    sample, head, start = locate(side, sizes, TOKENS, 1)
    if start < padded(sample.length):
        index = start + tl.arange(0, TOKENS)
        live, places = index < sample.length, places_of(side, sample, index)
        q_starts = q + (sample.batch * x_b + head * x_h + places * x_n) * ALIGN
        q_a, q_b = load_rotated(q_starts, side, sample.entry + index, live, 1.0, DIM, WIDTH)
        grad_tile = load_rows(grad + (sample.batch * y_b + head * y_h + places * y_n) * ALIGN, live, DIM, WIDTH)
        packed = find_packed(scratch, sizes, sample, head, q_a.dtype, WIDTH, 1)
        norm = store_tokens(packed, start, q_a, q_b, grad_tile)

        row_places = head_major(sizes, sample, head, places)
        row_lse = tl.load(lse + row_places, mask=live, other=-float("inf"))
        alive = row_lse != -float("inf")
        row_lse = tl.where(alive, row_lse * LOG2_E, float("inf"))  # infinity makes every weight of a row zero
        out_tile = load_rows(out + token_major(sizes, sample, head, places, DIM, 1), live, DIM, WIDTH)
        delta = tl.sum(out_tile.to(tl.float32) * grad_tile.to(tl.float32), 1)
        if dlse is not None:
            delta -= tl.load(dlse + row_places, mask=alive, other=0.0)
        tl.store(mark(packed, MINUS_DELTA, index), -delta)
        tl.store(mark(packed, LOWEST, start // TOKENS), tl.min(row_lse, 0))
        store_marks(packed, sample, start, tl.load(slopes + head), norm, -row_lse, DISTANCES=False)
