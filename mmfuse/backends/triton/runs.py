"""Kernel code that decides which tiles of columns a tile of rows visits.

Along time, a tile of rows meets five runs of tiles::

    edge | before | near | after | edge

``near`` overlaps the rows in time, and an ``edge`` is cut by a window: these are *careful* tiles, with an absolute
value for each score, and a mask if there is a window. ``before`` and ``after`` are *far* tiles, which need neither.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mmfuse.backends.triton.layout import LOWEST, NORM, Packed, Sample, mark

SCAN = tl.constexpr(128)  # tiles whose bounds are computed at once


class Rows(NamedTuple):
    """The times of a program's rows, and the columns that each sees: from ``lows`` up to ``highs``."""

    times: tl.tensor
    first_time: tl.tensor
    last_time: tl.tensor
    lows: tl.tensor  # [ROWS, 1], or an unused number if there is no window
    highs: tl.tensor


class Runs(NamedTuple):
    """The tile numbers that bound the five runs."""

    begin: tl.tensor
    far_begin: tl.tensor
    near_begin: tl.tensor
    near_end: tl.tensor
    far_end: tl.tensor
    end: tl.tensor


class Route(NamedTuple):
    """The columns of one loop. Its steps run from ``begin`` to ``end``, and from ``pause`` on lie ``jump`` further."""

    begin: tl.tensor
    pause: tl.tensor
    jump: tl.tensor
    end: tl.tensor


@triton.jit
def make_route(begin: tl.tensor, pause: tl.tensor, resume: tl.tensor, end: tl.tensor, COLUMNS: tl.constexpr) -> Route:
    """Go through the tiles from ``begin`` up to ``pause``, and from ``resume`` up to ``end``."""
    return Route(begin * COLUMNS, pause * COLUMNS, (resume - pause) * COLUMNS, (end - resume + pause) * COLUMNS)


@triton.jit
def near_route(runs: Runs, COLUMNS: tl.constexpr) -> Route:
    return make_route(runs.near_begin, runs.near_end, runs.near_end, runs.near_end, COLUMNS)


@triton.jit
def far_route(runs: Runs, COLUMNS: tl.constexpr) -> Route:
    return make_route(runs.far_begin, runs.near_begin, runs.near_end, runs.far_end, COLUMNS)


@triton.jit
def edge_route(runs: Runs, COLUMNS: tl.constexpr) -> Route:
    return make_route(runs.begin, runs.far_begin, runs.far_end, runs.end, COLUMNS)


@triton.jit
def whole_route(runs: Runs, COLUMNS: tl.constexpr) -> Route:
    return make_route(runs.begin, runs.end, runs.end, runs.end, COLUMNS)


@triton.jit
def column_of(route: Route, step: tl.tensor) -> tl.tuple:
    """Return the first column of a step, and whether it comes after the pause."""
    after = step >= route.pause
    return tl.multiple_of(step + tl.where(after, route.jump, 0), 16), after


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def tiles_before(time: tl.tensor, other: Sample, COLUMN: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Count the tiles whose ``COLUMN``-th time lies before ``time``."""
    low, high = 0, tl.cdiv(other.length, COLUMNS)
    while low < high:
        middle = (low + high) // 2
        before = tl.load(other.times + tl.minimum(middle * COLUMNS + COLUMN, other.length - 1)) < time
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    return low


@triton.jit
def column_at(pointer: tl.tensor, other: Sample) -> tl.tensor:
    """Read a span's bound, which counts from the start of a packed batch and may take in absent tokens."""
    return tl.minimum(tl.load(pointer).to(tl.int32) - other.offset, other.length)


@triton.jit
def survey(
    own: Sample,
    other: Sample,
    spans: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CROSS: tl.constexpr,
) -> tl.tuple:
    """Return the :class:`Rows` from ``start`` on, of which the first is present, and their :class:`Runs`."""
    last = tl.minimum(start + ROWS, own.length) - 1
    # Absent rows pass for the last present one, which keeps their arithmetic finite.
    index = tl.minimum(start + tl.arange(0, ROWS), last)
    times, first_time, last_time = tl.load(own.times + index), tl.load(own.times + start), tl.load(own.times + last)

    if CROSS:  # take in the nearest column on either side
        near_begin = tiles_before(first_time, other, 0, COLUMNS) - 1
        near_end = tiles_before(last_time, other, COLUMNS - 1, COLUMNS) + 1
    else:  # rows and columns are the same tokens
        near_begin, near_end = start // COLUMNS, last // COLUMNS + 1

    if spans is None:
        lows, highs = tl.full([], 0, tl.int32), other.length
        begin, end = 0, tl.cdiv(other.length, COLUMNS)
        far_begin, far_end = begin, end
    else:
        low_at = spans + tl.cast(own.clock, tl.int64) * 2 * count + own.offset
        high_at = low_at + count
        lows, highs = column_at(low_at + index, other)[:, None], column_at(high_at + index, other)[:, None]
        # Spans move forward with time, so the first and the last row tell what any row sees and what all see.
        begin, end = column_at(low_at + start, other) // COLUMNS, tl.cdiv(column_at(high_at + last, other), COLUMNS)
        begin = tl.minimum(begin, end)
        far_begin = tl.cdiv(column_at(low_at + last, other), COLUMNS)
        far_end = column_at(high_at + start, other) // COLUMNS
        near_begin, near_end = tl.minimum(near_begin, far_end), tl.maximum(near_end, far_begin)
    near_begin = clamp(near_begin, begin, end)
    runs = Runs(begin, far_begin, near_begin, clamp(near_end, near_begin, end), far_end, end)
    return Rows(times, first_time, last_time, lows, highs), runs


@triton.jit
def skip_margin(own: Sample, other: Sample, margin: tl.tensor) -> tl.tensor:
    """Extend ``margin``, which serves one score, to all scores of a row or a column."""
    return margin + tl.log2(tl.maximum(own.length, other.length).to(tl.float32))


@triton.jit
def narrow(
    runs: Runs,
    rows: Rows,
    other: Sample,
    packed: Packed,
    reach: tl.tensor,
    floor: tl.tensor,
    slope: tl.tensor,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> Runs:
    """Drop the outer tiles in which no score reaches ``floor``, as none exceeds ``reach * norm - slope * gap``.

    If the columns are ``QUERIES``, the floor counts from each one's log-sum-exp.
    """
    floor = tl.where(slope > 0, floor, -float("inf"))
    lowest, highest = tl.zeros([SCAN], tl.int32) + runs.near_begin, tl.zeros([SCAN], tl.int32) + runs.near_end
    for base in range(runs.begin, runs.end, SCAN):
        tile = base + tl.arange(0, SCAN)
        before, inside = tile < runs.near_begin, tile < runs.end
        edge = tl.load(other.times + tile * COLUMNS + tl.where(before, COLUMNS - 1, 0), mask=inside, other=0.0)
        gap = tl.where(before, rows.first_time - edge, edge - rows.last_time).to(tl.float32)
        bound = reach * tl.load(mark(packed, NORM, tile), mask=inside, other=0.0) - slope * gap
        if QUERIES:
            bound -= tl.load(mark(packed, LOWEST, tile), mask=inside, other=0.0)
        needed = inside & ~(bound < floor)  # written so that NaN skips nothing
        lowest = tl.where(needed, tl.minimum(lowest, tile), lowest)
        highest = tl.where(needed, tl.maximum(highest, tile + 1), highest)
    begin, end = tl.min(lowest, 0), tl.max(highest, 0)
    far_begin, far_end = clamp(runs.far_begin, begin, runs.near_begin), clamp(runs.far_end, runs.near_end, end)
    return Runs(begin, far_begin, runs.near_begin, runs.near_end, far_end, end)
