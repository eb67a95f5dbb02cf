"""The forward kernel: online softmax over the tiles of keys that can matter."""

import triton
import triton.language as tl

from mmfuse.backends.triton.scores import CAREFUL_COLUMNS, LOG2_E, columns_of, narrow, survey, tile_scores
from mmfuse.backends.triton.tokens import (
    SIZES,
    largest_norm,
    load_rotated,
    locate,
    packed_tile,
    padded,
    places_of,
    present_count,
    rows_again,
    store_rows,
    token_major,
)

SCAN = tl.constexpr(128)


@triton.jit
def sweep(
    state: tl.tuple,
    context: tl.tuple,
    begin: tl.tensor,
    pause: tl.tensor,
    resume: tl.tensor,
    end: tl.tensor,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Add the tiles from ``begin`` to ``pause``, and from ``resume`` to ``end``."""
    total, weight, peak = state
    q, rows, columns, keys, values, stream, slope, scale = context
    STEP: tl.constexpr = CAREFUL_COLUMNS if CAREFUL and CAREFUL_COLUMNS < COLUMNS else COLUMNS
    PARTS: tl.constexpr = COLUMNS // STEP
    for step in range(begin * PARTS, (pause + end - resume) * PARTS):
        after = step >= pause * PARTS
        start = (step + tl.where(after, (resume - pause) * PARTS, 0)) * STEP
        k = tl.load(packed_tile(keys, stream + start, STEP, q.shape[1]))
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)  # [ROWS, COLUMNS]
        logits, shift, _, _ = tile_scores(products, rows, columns, start, after, slope, scale, CAREFUL)
        new_peak = tl.maximum(peak, tl.max(logits, 1) * (scale * LOG2_E) - shift)
        base = new_peak
        if CAREFUL:  # until a row meets a key its peak is -inf, and subtracting that would give NaN
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        exponent = logits * (scale * LOG2_E) - (base + shift)[:, None]
        if CAREFUL:  # a fused multiply-add keeps the rounding of the peak, which is huge if the first keys are far away
            exponent = tl.where(exponent > 0, 0.0, exponent)
        p = tl.exp2(exponent)
        decay = tl.exp2(peak - base)
        weight = weight * decay + tl.sum(p, 1)
        v = tl.load(packed_tile(values, stream + start, STEP, q.shape[1]))
        total = tl.dot(p.to(q.dtype), v, total * decay[:, None], input_precision=PRECISION)
        peak = new_peak
    return total, weight, peak


@triton.jit
def find_band(
    floor: tl.tensor,
    reach: tl.tensor,
    slope: tl.tensor,
    first_time: tl.tensor,
    last_time: tl.tensor,
    times: tl.tensor,
    norms: tl.tensor,
    runs: tl.tuple,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Return the range of tiles outside which no score can reach ``floor``, as none exceeds ``reach * |k| - bias``."""
    begin, _, near_begin, near_end, _, end = runs
    lowest, highest = tl.zeros([SCAN], tl.int32) + near_begin, tl.zeros([SCAN], tl.int32) + near_end
    for base in range(begin, end, SCAN):
        tile = base + tl.arange(0, SCAN)
        before, inside = tile < near_begin, tile < end
        edge = tl.load(times + tile * COLUMNS + tl.where(before, COLUMNS - 1, 0), mask=inside, other=0.0)
        gap = tl.where(before, first_time - edge, edge - last_time).to(tl.float32)
        bound = reach * tl.load(norms + tile, mask=inside, other=0.0) - slope * gap
        needed = inside & ~(bound < floor)  # written so that NaN skips nothing
        lowest = tl.where(needed, tl.minimum(lowest, tile), lowest)
        highest = tl.where(needed, tl.maximum(highest, tile + 1), highest)
    return tl.min(lowest, 0), tl.max(highest, 0)


@triton.jit(do_not_specialize=SIZES)
def attend(
    q: tl.tensor,
    row_times: tl.tensor,
    row_lengths: tl.tensor,
    order: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    column_times: tl.tensor,
    column_lengths: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    marks: tl.tensor,
    norms: tl.tensor,
    near: tl.tensor,
    spans: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    bands: tl.tensor,
    scale: tl.float32,
    margin: tl.float32,
    batches: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    row_count: tl.int32,
    column_count: tl.int32,
    x_b: tl.int64,
    x_h: tl.int64,
    x_n: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sample, head, clock, start = locate(batches, heads, clocks, row_count, ROWS)
    row_length = present_count(row_lengths, clock, row_count)
    column_length = present_count(column_lengths, clock, column_count)
    index = start + tl.arange(0, ROWS)
    live = index < row_length
    places = places_of(order, clock, index, row_count)
    q_tile = load_rotated(
        q + (sample * x_b + head * x_h + places * x_n) * ALIGN, cos, sin, clock * row_count + index, live, DIM, WIDTH
    )
    reach = scale * largest_norm(q_tile)
    rows, runs = survey(row_times, near, spans, clock, start, row_count, row_length, column_length, ROWS, COLUMNS)
    columns = columns_of(column_times, marks, clock, column_count)
    slope, stream = tl.load(slopes + head), (sample * heads + head) * padded(column_count)
    context = (q_tile, rows, columns, keys, values, stream, slope, scale)

    zeros = tl.zeros([ROWS], tl.float32)
    state = (tl.zeros([ROWS, WIDTH], tl.float32), zeros, zeros - float("inf"))
    state = sweep(state, context, runs[2], runs[3], 0, 0, COLUMNS, PRECISION, True)

    # The nearest keys bound each row's log-sum-exp from below, and so tell which other tiles can matter.
    present = tl.maximum(tl.maximum(row_length, column_length), 1).to(tl.float32)
    lower = tl.min(tl.where(live, state[2] + tl.log2(tl.maximum(state[1], 1.0)), float("inf")), 0) / LOG2_E
    own_times = row_times + clock * row_count
    first_time = tl.load(own_times + start, mask=start < row_length, other=0.0)
    last_time = tl.load(own_times + tl.minimum(start + ROWS, row_length) - 1, mask=start < row_length, other=0.0)
    floor = tl.where(slope > 0, lower - margin - tl.log(present), -float("inf"))
    band = find_band(floor, reach, slope, first_time, last_time, columns[0], norms + stream // COLUMNS, runs, COLUMNS)
    begin, whole_begin, near_begin, near_end, whole_end, end = narrow(runs, band[0], band[1])
    row_stream = (sample * heads + head) * padded(row_count)
    tl.store(bands + (row_stream + start) // ROWS * 2, begin * COLUMNS)
    tl.store(bands + (row_stream + start) // ROWS * 2 + 1, end * COLUMNS)
    # The long loop comes last, when the fewest values are still needed.
    state = sweep(state, context, begin, whole_begin, whole_end, end, COLUMNS, PRECISION, True)
    total, weight, peak = sweep(state, context, whole_begin, near_begin, near_end, whole_end, COLUMNS, PRECISION, False)

    index = rows_again(start, row_count, ROWS)
    alive = (index < row_length) & (weight != 0)
    weight = tl.where(alive, weight, 1.0)
    result = tl.where(alive[:, None], total * (1 / weight)[:, None], 0.0)
    places = places_of(order, clock, index, row_count)
    store_rows(out + token_major(sample, head, places, row_count, heads, DIM), result, index < row_count, DIM)
    sums = tl.where(alive, (peak + tl.log2(weight)) / LOG2_E, -float("inf"))
    tl.store(lse + (sample * heads + head) * row_count + places, sums, mask=index < row_count)
