"""The forward kernel: a softmax over the tiles of keys that can matter."""

from typing import NamedTuple

import triton
import triton.language as tl

from mmfuse.backends.triton.buffers import Side
from mmfuse.backends.triton.layout import (
    SIZES,
    Sizes,
    find_packed,
    find_sample,
    head_major,
    locate,
    locate_again,
    places_of,
    token_major,
    token_tile,
)
from mmfuse.backends.triton.runs import (
    Route,
    column_of,
    edge_route,
    far_route,
    narrow,
    near_route,
    skip_margin,
    survey,
    whole_route,
)
from mmfuse.backends.triton.scores import LOG2_E, Scoring, careful_scores, far_scores, split_scale
from mmfuse.backends.triton.tokens import largest_norm, load_rotated_tile, squared_norms, store_rows


class Sums(NamedTuple):
    """A softmax in progress, in which a score counts ``2 ** (score - peak)``."""

    total: tl.tensor  # [ROWS, WIDTH]: the weighted values
    weight: tl.tensor  # [ROWS]
    peak: tl.tensor  # [ROWS]


@triton.jit
def no_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Sums:
    zeros = tl.zeros([ROWS], tl.float32)
    return Sums(tl.zeros([ROWS, WIDTH], tl.float32), zeros, zeros - float("inf"))


@triton.jit
def sweep(sums: Sums, q: tl.tensor, scoring: Scoring, route: Route, LOOP: tl.constexpr, CAREFUL: tl.constexpr) -> Sums:
    """Add a route's tiles to the sums. Only careful tiles move the peak."""
    total, weight, peak = sums
    STEP: tl.constexpr = LOOP.careful_columns if CAREFUL else LOOP.columns
    for step in tl.range(route.begin, route.end, STEP, num_stages=LOOP.stages):
        start, after = column_of(route, step)
        k = tl.load(token_tile(scoring.packed, start, 0, STEP, q.shape[1]))
        products = tl.dot(q, tl.trans(k), input_precision=LOOP.precision)  # [ROWS, STEP]
        if CAREFUL:
            scores, _ = careful_scores(products, scoring, start)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            # Until a row meets a key its peak is -inf, and subtracting that would give NaN.
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            exponents, decay = scores - base[:, None], tl.exp2(peak - base)
            total, weight, peak = total * decay[:, None], weight * decay, new_peak
        else:
            exponents, _ = far_scores(products, scoring, start, after, peak)
        p = tl.exp2(exponents)
        weight += tl.sum(p, 1)
        v = tl.load(token_tile(scoring.packed, start, 1, STEP, q.shape[1]))
        total = tl.dot(p.to(q.dtype), v, total, input_precision=LOOP.precision)
    return Sums(total, weight, peak)


@triton.jit
def out_of_range(sums: Sums, DTYPE: tl.constexpr) -> tl.tensor:
    """Whether scores have risen so far above a fixed peak that the sums overflow, or that the exponents lose digits."""
    HEADROOM: tl.constexpr = 2.0**24 if tl.float32 == DTYPE else 2.0**64
    fine = (sums.weight < HEADROOM) & (tl.abs(tl.sum(sums.total, 1)) < 1e38)  # false for NaN too
    return tl.min(fine.to(tl.int32), 0) == 0


@triton.jit
def store_results(sums: Sums, out: tl.tensor, lse: tl.tensor, side: Side, sizes: Sizes, DIM: tl.constexpr) -> None:
    queries, head, index = locate_again(side, sizes, sums.total.shape[0], 1)
    inside, places = index < queries.size, places_of(side, queries, index)
    alive = (index < queries.length) & (sums.weight != 0)
    weight = tl.where(alive, sums.weight, 1.0)
    result = tl.where(alive[:, None], sums.total * (1 / weight)[:, None], 0.0)
    store_rows(out + token_major(sizes, queries, head, places, DIM, 1), result, inside, DIM)
    row_lse = tl.where(alive, (sums.peak + tl.log2(weight)) * (1 / LOG2_E), -float("inf"))
    tl.store(lse + head_major(sizes, queries, head, places), row_lse, mask=inside)


@triton.jit(do_not_specialize=SIZES)
def attend(
    q: tl.tensor,
    query_side: Side,
    key_side: Side,
    spans: tl.tensor,
    scratch: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.float32,
    margin: tl.float32,
    samples: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    count: tl.int32,
    slots: tl.int32,
    other_count: tl.int32,
    other_slots: tl.int32,
    x_b: tl.int64,
    x_h: tl.int64,
    x_n: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUP: tl.constexpr,
    CROSS: tl.constexpr,
    ROWS: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """Write the output and the log-sum-exp of a tile of queries. ``scratch`` holds the packed keys."""
    COLUMNS: tl.constexpr = LOOP.columns
    DTYPE: tl.constexpr = q.dtype.element_ty
    sizes = Sizes(samples, heads, clocks, count, slots)
    key_sizes = Sizes(samples, heads, clocks, other_count, other_slots)
    queries, head, start = locate(query_side, sizes, ROWS, 1)
    if start >= queries.length:
        store_results(no_sums(ROWS, WIDTH), out, lse, query_side, sizes, DIM)
        return

    index = start + tl.arange(0, ROWS)
    live, places = index < queries.length, places_of(query_side, queries, index)
    q_starts = q + (queries.batch * x_b + head * x_h + places * x_n) * ALIGN
    out_starts = out + token_major(sizes, queries, head, places, DIM, 1)
    q_tile = load_rotated_tile(q_starts, out_starts, query_side, queries.entry + index, live, DIM, WIDTH)
    keys = find_sample(key_side, key_sizes, queries.number)
    rows, runs = survey(queries, keys, spans, count, start, ROWS, COLUMNS, CROSS)
    packed = find_packed(scratch, key_sizes, keys, head, DTYPE, WIDTH, GROUP)
    _, product_scale = split_scale(scale, key_side, DTYPE)
    scoring = Scoring(rows, keys, packed, tl.load(slopes + head) * LOG2_E, product_scale)
    reach = product_scale * largest_norm(squared_norms(q_tile))
    sums = sweep(no_sums(ROWS, WIDTH), q_tile, scoring, near_route(runs, COLUMNS), LOOP, CAREFUL=True)

    # The nearest keys bound each row's log-sum-exp from below, and so tell which other tiles can matter.
    lowest = tl.min(tl.where(live, sums.peak + tl.log2(tl.maximum(sums.weight, 1.0)), float("inf")), 0)
    floor = lowest - skip_margin(queries, keys, margin)
    runs = narrow(runs, rows, keys, packed, reach, floor, scoring.slope, COLUMNS, QUERIES=False)
    if spans is not None:
        sums = sweep(sums, q_tile, scoring, edge_route(runs, COLUMNS), LOOP, CAREFUL=True)
    # Far keys seldom score much above the near ones, so the peak stays. If they did, start again with care.
    sums = sweep(sums, q_tile, scoring, far_route(runs, COLUMNS), LOOP, CAREFUL=False)
    if out_of_range(sums, DTYPE):
        sums = sweep(no_sums(ROWS, WIDTH), q_tile, scoring, whole_route(runs, COLUMNS), LOOP, CAREFUL=True)
    store_results(sums, out, lse, query_side, sizes, DIM)
