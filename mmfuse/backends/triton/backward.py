"""The backward kernel. It runs twice: with queries as rows for dq, then with keys as rows for dk and dv.

Each gradient is summed by one program in a fixed order, with no atomics, so it repeats bit for bit.
"""

import triton
import triton.language as tl

from mmfuse.backends.triton.forward import SCAN
from mmfuse.backends.triton.scores import CAREFUL_COLUMNS, LOG2_E, columns_of, narrow, survey, tile_scores
from mmfuse.backends.triton.tokens import (
    SIZES,
    load_rotated,
    load_rows,
    locate,
    packed_tile,
    padded,
    places_of,
    present_count,
    rows_again,
    store_rows,
    store_unrotated,
    token_major,
)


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
    KEYS: tl.constexpr,
    SLOPES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Add the tiles from ``begin`` to ``pause``, and from ``resume`` to ``end``."""
    dx, dy, moment, residue, mean_distance = state
    x, y, lse, delta, rows, columns, packed_x, packed_y, stream, slope, scale = context
    STEP: tl.constexpr = CAREFUL_COLUMNS if CAREFUL and CAREFUL_COLUMNS < COLUMNS else COLUMNS
    PARTS: tl.constexpr = COLUMNS // STEP
    for step in range(begin * PARTS, (pause + end - resume) * PARTS):
        after = step >= pause * PARTS
        start = (step + tl.where(after, (resume - pause) * PARTS, 0)) * STEP
        other_x = tl.load(packed_tile(packed_x, stream + start, STEP, x.shape[1]))
        other_y = tl.load(packed_tile(packed_y, stream + start, STEP, x.shape[1]))
        products = tl.dot(x, tl.trans(other_x), input_precision=PRECISION)  # [ROWS, COLUMNS]
        logits, shift, row_part, rest = tile_scores(products, rows, columns, start, after, slope, scale, CAREFUL)
        if KEYS:  # the queries are the columns, and their sums are still in memory
            index = start + tl.arange(0, STEP)
            p = tl.exp2(logits * (scale * LOG2_E) - shift[:, None] - tl.load(lse + index)[None, :])
            dy = tl.dot(p.to(x.dtype), other_y, dy, input_precision=PRECISION)
            mean = tl.load(delta + index)[None, :]
        else:
            p = tl.exp2(logits * (scale * LOG2_E) - (shift + lse)[:, None])
            mean = delta[:, None]
        ds = p * (tl.dot(y, tl.trans(other_y), input_precision=PRECISION) - mean)
        dx = tl.dot(ds.to(x.dtype), other_x, dx, input_precision=PRECISION)
        if SLOPES:
            distance = row_part[:, None] + rest
            moment += tl.sum(ds * distance, 1)
            residue += tl.sum(ds, 1)
            mean_distance += tl.sum(p * distance, 1)
    return dx, dy, moment, residue, mean_distance


@triton.jit
def queries_reaching(
    bands: tl.tensor, tiles: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, BAND_ROWS: tl.constexpr
) -> tl.tuple:
    """Return the range of queries whose bands take in any of these keys. Bands are not symmetric."""
    lowest, highest = tl.zeros([SCAN], tl.int32) + tiles, tl.zeros([SCAN], tl.int32)
    for base in range(0, tiles, SCAN):
        tile = base + tl.arange(0, SCAN)
        low = tl.load(bands + 2 * tile, mask=tile < tiles, other=0)
        high = tl.load(bands + 2 * tile + 1, mask=tile < tiles, other=0)
        reaches = (low < start + ROWS) & (high > start)
        lowest = tl.where(reaches, tl.minimum(lowest, tile), lowest)
        highest = tl.where(reaches, tl.maximum(highest, tile + 1), highest)
    return tl.min(lowest, 0) * BAND_ROWS, tl.max(highest, 0) * BAND_ROWS


@triton.jit(do_not_specialize=SIZES)
def differentiate(
    x: tl.tensor,
    y: tl.tensor,
    row_times: tl.tensor,
    row_lengths: tl.tensor,
    order: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    column_times: tl.tensor,
    column_lengths: tl.tensor,
    packed_x: tl.tensor,
    packed_y: tl.tensor,
    marks: tl.tensor,
    near: tl.tensor,
    spans: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    bands: tl.tensor,
    sorted_lse: tl.tensor,
    delta: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    dslopes: tl.tensor,
    scale: tl.float32,
    batches: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    row_count: tl.int32,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    BAND_ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SLOPES: tl.constexpr,
) -> None:
    """Rows ``(x, y)`` are q and the output's gradient, or with ``KEYS`` k and v; the columns are the other pair."""
    sample, head, clock, start = locate(batches, heads, clocks, row_count, ROWS)
    row_length = present_count(row_lengths, clock, row_count)
    column_length = present_count(column_lengths, clock, column_count)
    index = start + tl.arange(0, ROWS)
    live = index < row_length
    places = places_of(order, clock, index, row_count)
    x_tile = load_rotated(
        x + (sample * x_b + head * x_h + places * x_n) * ALIGN, cos, sin, clock * row_count + index, live, DIM, WIDTH
    )
    y_tile = load_rows(y + (sample * y_b + head * y_h + places * y_n) * ALIGN, live, DIM, WIDTH)
    stream = (sample * heads + head) * padded(column_count)
    if KEYS:
        sums, means = sorted_lse + stream, delta + stream
        low, high = queries_reaching(
            bands + stream // BAND_ROWS * 2, tl.cdiv(column_length, BAND_ROWS), start, ROWS, BAND_ROWS
        )
    else:
        row_stream = (sample * heads + head) * padded(row_count)
        result = load_rows(out + token_major(sample, head, places, row_count, heads, DIM), live, DIM, WIDTH)
        entries = (sample * heads + head) * row_count + places
        sums = tl.load(lse + entries, mask=live, other=-float("inf"))
        alive = sums != -float("inf")
        sums = tl.where(alive, sums * LOG2_E, float("inf"))  # infinity makes every weight of a row zero
        lse_grad = 0.0 if dlse is None else tl.load(dlse + entries, mask=alive, other=0.0)
        means = tl.sum(result.to(tl.float32) * y_tile.to(tl.float32), 1) - lse_grad
        tl.store(sorted_lse + row_stream + index, sums)
        tl.store(delta + row_stream + index, means)
        band = bands + (row_stream + start) // BAND_ROWS * 2
        low, high = tl.load(band), tl.load(band + 1)

    rows, runs = survey(row_times, near, spans, clock, start, row_count, row_length, column_length, ROWS, COLUMNS)
    begin, whole_begin, near_begin, near_end, whole_end, end = narrow(runs, low // COLUMNS, tl.cdiv(high, COLUMNS))
    columns = columns_of(column_times, marks, clock, column_count)
    context = (x_tile, y_tile, sums, means, rows, columns, packed_x, packed_y, stream, tl.load(slopes + head), scale)
    tile, row = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32)
    state = (tile, tile, row, row, row)
    state = sweep(state, context, near_begin, near_end, 0, 0, COLUMNS, PRECISION, KEYS, SLOPES, True)
    state = sweep(state, context, begin, whole_begin, whole_end, end, COLUMNS, PRECISION, KEYS, SLOPES, True)
    state = sweep(state, context, whole_begin, near_begin, near_end, whole_end, COLUMNS, PRECISION, KEYS, SLOPES, False)

    index = rows_again(start, row_count, ROWS)
    live, inside = index < row_length, index < row_count
    offsets = token_major(sample, head, places_of(order, clock, index, row_count), row_count, heads, DIM)
    gradient = tl.where(live[:, None], state[0] * scale, 0.0)
    store_unrotated(dx + offsets, gradient, cos, sin, clock * row_count + index, inside, DIM)
    if KEYS:
        store_rows(dy + offsets, tl.where(live[:, None], state[1], 0.0), inside, DIM)
    if SLOPES:
        # A row's score gradients sum to that of its lse but for rounding, which the distances would magnify.
        dslope = tl.sum((state[3] - lse_grad) * state[4] - state[2], 0)
        tl.store(dslopes + ((sample * heads + head) * padded(row_count) + start) // ROWS, dslope)
