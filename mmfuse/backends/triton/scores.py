"""Kernel code that both passes share: which tiles of columns a tile of rows visits, and their scores.

Along time, a tile of rows meets five runs of tiles::

    edge | before | near | after | edge

``near`` overlaps the rows in time, and an ``edge`` is cut by a window or by the end of the sample: these are *careful*
tiles, with an absolute value and a mask for each score. In ``before`` and ``after`` a distance is a row term plus a
column term, and nothing is masked.
"""

import triton
import triton.language as tl

from mmfuse.backends.triton.tokens import padded

# Careful tiles need more registers for each score, and would otherwise set the count for the whole kernel.
CAREFUL_COLUMNS = tl.constexpr(32)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def survey(
    row_times: tl.tensor,
    near: tl.tensor,
    spans: tl.tensor,
    clock: tl.tensor,
    start: tl.tensor,
    row_count: tl.tensor,
    row_length: tl.tensor,
    column_length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Return the rows' times and visible columns, and the six tile numbers that bound the five runs."""
    last = tl.maximum(tl.minimum(start + ROWS, row_length) - 1, 0)
    first = tl.minimum(start, last)
    # Absent rows pass for the last present one, which keeps their arithmetic finite.
    rows = tl.minimum(start + tl.arange(0, ROWS), last)
    times = tl.load(row_times + clock * row_count + rows, mask=rows < row_length, other=0.0)

    if spans is None:
        lows, highs = 0, column_length
        any_low, all_low, all_high, any_high = 0, 0, column_length, column_length
    else:
        low_at, high_at = spans + clock * 2 * row_count, spans + (clock * 2 + 1) * row_count
        lows = tl.load(low_at + rows).to(tl.int32)[:, None]
        highs = tl.minimum(tl.load(high_at + rows).to(tl.int32), column_length)[:, None]
        any_low, all_low = tl.load(low_at + first).to(tl.int32), tl.load(low_at + last).to(tl.int32)
        all_high = tl.minimum(tl.load(high_at + first).to(tl.int32), column_length)
        any_high = tl.minimum(tl.load(high_at + last).to(tl.int32), column_length)
    end = tl.where(start < row_length, tl.cdiv(any_high, COLUMNS), 0)
    begin = tl.minimum(any_low // COLUMNS, end)
    whole_begin, whole_end = (all_low + COLUMNS - 1) // COLUMNS, all_high // COLUMNS

    if near is None:  # rows and columns are the same tokens
        near_low, near_high = first, last
    else:  # take in the nearest column on either side
        near_low = tl.maximum(tl.load(near + clock * row_count + first).to(tl.int32) - 1, 0)
        near_high = tl.load(near + clock * row_count + last).to(tl.int32)
    near_begin = clamp(tl.minimum(near_low // COLUMNS, whole_end), begin, end)
    near_end = clamp(tl.maximum(near_high // COLUMNS + 1, whole_begin), near_begin, end)
    return (times, lows, highs), (begin, whole_begin, near_begin, near_end, whole_end, end)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def narrow(runs: tl.tuple, band_begin: tl.tensor, band_end: tl.tensor) -> tl.tuple:
    """Cut the runs to a band of tiles; ``near`` always stays."""
    begin, whole_begin, near_begin, near_end, whole_end, end = runs
    begin, end = clamp(band_begin, begin, near_begin), clamp(band_end, near_end, end)
    return begin, clamp(whole_begin, begin, near_begin), near_begin, near_end, clamp(whole_end, near_end, end), end


@triton.jit
def columns_of(times: tl.tensor, marks: tl.tensor, clock: tl.tensor, column_count: tl.tensor) -> tl.tuple:
    size = padded(column_count)
    return times + clock * column_count, marks + clock * 4 * size, size


@triton.jit
def tile_scores(
    products: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    start: tl.tensor,
    after: tl.tensor,
    slope: tl.tensor,
    scale: tl.tensor,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Return ``(logits, shift, row_part, rest)`` for the dot products of a tile.

    A score in base 2 is ``logits * scale * LOG2_E - shift[:, None]``, and its distance ``row_part[:, None] + rest``.
    """
    row_times, lows, highs = rows
    times, marks, size = columns
    index = start + tl.arange(0, products.shape[1])
    if CAREFUL:
        high = row_times.to(tl.float32)
        low = (row_times - high.to(tl.float64)).to(tl.float32)
        column_high, column_low = tl.load(marks + 2 * size + index), tl.load(marks + 3 * size + index)
        rest = tl.abs((high[:, None] - column_high[None, :]) + (low[:, None] - column_low[None, :]))
        row_part = tl.zeros_like(high)
        visible = (index[None, :] >= lows) & (index[None, :] < highs)
        logits = tl.where(visible, products - slope / scale * rest, -float("inf"))
    else:
        # Both terms run to the tile's nearest column. They share a sign, so no digits cancel.
        edge = tl.load(times + tl.where(after, start, start + products.shape[1] - 1))
        row_part = tl.abs((row_times - edge).to(tl.float32))
        rest = tl.load(marks + after.to(tl.int32) * size + index)[None, :]
        logits = products - slope / scale * rest
    return logits, row_part * (slope * LOG2_E), row_part, rest
