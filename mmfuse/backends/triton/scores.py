"""Kernel code that turns a tile's dot products into scores, in base 2, alike in both passes."""

from typing import NamedTuple

import triton
import triton.language as tl

from mmfuse.backends.triton.buffers import Side
from mmfuse.backends.triton.layout import BIAS, HIGH, LOW, SHIFT, Packed, Sample, facing_marks, mark
from mmfuse.backends.triton.runs import Rows

LOG2_E = tl.constexpr(1.4426950408889634)


class Scoring(NamedTuple):
    """All that a program needs to score its rows against a tile of columns."""

    rows: Rows
    other: Sample  # the columns' sample
    packed: Packed  # and their scratch memory
    slope: tl.tensor  # in base 2, as is the scale
    scale: tl.tensor


@triton.jit
def split_scale(scale: tl.tensor, key_side: Side, DTYPE: tl.constexpr) -> tl.tuple:
    """Return the base-2 scale as two factors: one for k as it is packed, and one for each dot product.

    RoPE rounds k anyway, so there k can take all of it at no loss. Float16 lacks the range.
    """
    if key_side.cos is not None and tl.float16 != DTYPE:
        of_keys, of_products = scale * LOG2_E, 1.0
    else:
        of_keys, of_products = 1.0, scale * LOG2_E
    return of_keys, of_products


@triton.jit
def two_parts(times: tl.tensor) -> tl.tuple:
    """Split float64 times into two float32 parts, whose differences lose nothing over hours."""
    high = times.to(tl.float32)
    return high, (times - high.to(tl.float64)).to(tl.float32)


@triton.jit
def careful_scores(products: tl.tensor, scoring: Scoring, start: tl.tensor) -> tl.tuple:
    """Return the shifted scores, -inf where a row does not see a column, and the distances."""
    rows, index = scoring.rows, start + tl.arange(0, products.shape[1])
    row_high, row_low = two_parts(rows.times)
    high, low = tl.load(mark(scoring.packed, HIGH, index)), tl.load(mark(scoring.packed, LOW, index))
    distances = tl.abs((row_high[:, None] - high[None, :]) + (row_low[:, None] - low[None, :]))
    shifts = tl.load(mark(scoring.packed, SHIFT, index))
    scores = tl.fma(products, scoring.scale, tl.fma(distances, -scoring.slope, shifts[None, :]))  # [ROWS, COLUMNS]
    if len(rows.lows.shape) > 0:  # there is a window
        column = tl.arange(0, products.shape[1])[None, :]  # compared without `start`, these are constants
        scores = tl.where((column >= rows.lows - start) & (column < rows.highs - start), scores, -float("inf"))
    return scores, distances


@triton.jit
def far_scores(products: tl.tensor, scoring: Scoring, start: tl.tensor, after: tl.tensor, base: tl.tensor) -> tl.tuple:
    """Return the shifted scores less each row's ``base``, and each row's distance to the tile's nearest column.

    A distance is that plus the column's own distance to the nearest. The two share a sign, so no digits cancel.
    """
    COLUMNS: tl.constexpr = products.shape[1]
    edge = tl.load(scoring.other.times + tl.where(after, start, start + COLUMNS - 1))
    row_distance = tl.abs((scoring.rows.times - edge).to(tl.float32))
    column_bias = facing_marks(scoring.packed, BIAS, start, after, COLUMNS)
    bias = column_bias[None, :] - (row_distance * scoring.slope + base)[:, None]
    # Where the scale is 1, the compiler starts the matrix product's accumulator at the bias.
    return products * scoring.scale + bias, row_distance
