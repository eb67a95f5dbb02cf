"""The backward kernels: one with queries as rows for dq, and one with keys as rows for dk and dv.

Both read packed tokens alone. Each gradient is summed by one program in a fixed order, with no atomics, so it repeats
bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mmfuse.backends.triton.buffers import Side
from mmfuse.backends.triton.layout import (
    DISTANCE,
    MINUS_DELTA,
    NORM,
    SHIFT,
    SIZES,
    Packed,
    Sizes,
    facing_marks,
    find_packed,
    find_sample,
    head_major,
    locate,
    locate_again,
    mark,
    places_of,
    token_major,
    token_tile,
)
from mmfuse.backends.triton.runs import Route, column_of, edge_route, far_route, narrow, near_route, skip_margin, survey
from mmfuse.backends.triton.scores import LOG2_E, Scoring, careful_scores, far_scores, split_scale
from mmfuse.backends.triton.tokens import store_rows, store_unrotated


class Queries(NamedTuple):
    """A tile of queries, as rows."""

    q: tl.tensor
    grad: tl.tensor  # of the output
    lse: tl.tensor
    minus_delta: tl.tensor


class QuerySums(NamedTuple):
    """Sums over each row. All but the first serve the slope's gradient."""

    dq: tl.tensor
    moment: tl.tensor  # of the scores' gradients times the distances
    residue: tl.tensor  # of the scores' gradients
    mean_distance: tl.tensor


class KeySums(NamedTuple):
    dk: tl.tensor
    dv: tl.tensor


@triton.jit
def packed_norm(packed: Packed, start: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tensor:
    """A bound on the norms of a program's rows, which were packed in tiles of ``TOKENS``."""
    norm = tl.load(mark(packed, NORM, start // TOKENS))
    for tile in tl.static_range(1, ROWS // TOKENS):
        norm = tl.maximum(norm, tl.load(mark(packed, NORM, start // TOKENS + tile)))
    return norm


@triton.jit
def sweep_keys(
    sums: QuerySums,
    own: Queries,
    scoring: Scoring,
    route: Route,
    LOOP: tl.constexpr,
    SLOPES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> QuerySums:
    """Add a route's tiles of keys to the sums."""
    dq, moment, residue, mean_distance = sums
    STEP: tl.constexpr = LOOP.careful_columns if CAREFUL else LOOP.columns
    for step in tl.range(route.begin, route.end, STEP, num_stages=LOOP.stages):
        start, after = column_of(route, step)
        k = tl.load(token_tile(scoring.packed, start, 0, STEP, dq.shape[1]))
        v = tl.load(token_tile(scoring.packed, start, 1, STEP, dq.shape[1]))
        products = tl.dot(own.q, tl.trans(k), input_precision=LOOP.precision)  # [ROWS, STEP]
        if CAREFUL:
            scores, distances = careful_scores(products, scoring, start)
            p = tl.exp2(scores - own.lse[:, None])
        else:
            exponents, row_distance = far_scores(products, scoring, start, after, own.lse)
            p = tl.exp2(exponents)
            if SLOPES:
                rest = facing_marks(scoring.packed, DISTANCE, start, after, STEP)
                distances = row_distance[:, None] + rest[None, :]
        ds = p * (tl.dot(own.grad, tl.trans(v), input_precision=LOOP.precision) + own.minus_delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=LOOP.precision)
        if SLOPES:
            moment += tl.sum(ds * distances, 1)
            residue += tl.sum(ds, 1)
            mean_distance += tl.sum(p * distances, 1)
    return QuerySums(dq, moment, residue, mean_distance)


@triton.jit
def store_query_gradients(
    sums: QuerySums,
    gain: tl.tensor,
    dlse: tl.tensor,
    dq: tl.tensor,
    dslopes: tl.tensor,
    side: Side,
    sizes: Sizes,
    DIM: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = sums.dq.shape[0]
    queries, head, index = locate_again(side, sizes, ROWS, 1)
    live, places = index < queries.length, places_of(side, queries, index)
    starts, tile = dq + token_major(sizes, queries, head, places, DIM, 1), tl.where(live[:, None], sums.dq * gain, 0.0)
    store_unrotated(starts, tile, side, queries.entry + index, index < queries.size, DIM)
    if dslopes is not None:
        # A row's score gradients sum to that of its lse but for rounding, which the distances would magnify.
        rounding = sums.residue
        if dlse is not None:
            alive = live & (sums.mean_distance != 0)
            rounding -= tl.load(dlse + head_major(sizes, queries, head, places), mask=alive, other=0.0)
        tiles = sizes.slots // ROWS
        share = tl.sum(tl.where(live, rounding * sums.mean_distance - sums.moment, 0.0), 0)
        tl.store(dslopes + head * tiles + tl.program_id(0) % tiles, share)


@triton.jit(do_not_specialize=SIZES)
def query_gradients(
    query_side: Side,
    key_side: Side,
    spans: tl.tensor,
    query_scratch: tl.tensor,
    key_scratch: tl.tensor,
    slopes: tl.tensor,
    dlse: tl.tensor,
    dq: tl.tensor,
    dslopes: tl.tensor,
    scale: tl.float32,
    margin: tl.float32,
    samples: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    count: tl.int32,
    slots: tl.int32,
    other_count: tl.int32,
    other_slots: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    CROSS: tl.constexpr,
    ROWS: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """Write dq and, if ``dslopes`` is given, each program's share of its slope's gradient."""
    COLUMNS: tl.constexpr = LOOP.columns
    DTYPE: tl.constexpr = dq.dtype.element_ty
    SLOPES: tl.constexpr = dslopes is not None
    sizes = Sizes(samples, heads, clocks, count, slots)
    key_sizes = Sizes(samples, heads, clocks, other_count, other_slots)
    queries, head, start = locate(query_side, sizes, ROWS, 1)
    zeros = tl.zeros([ROWS], tl.float32)
    sums = QuerySums(tl.zeros([ROWS, WIDTH], tl.float32), zeros, zeros, zeros)
    if start >= queries.length:
        store_query_gradients(sums, 1.0, dlse, dq, dslopes, query_side, sizes, DIM)
        return

    packed = find_packed(query_scratch, sizes, queries, head, DTYPE, WIDTH, 1)
    own = Queries(
        tl.load(token_tile(packed, start, 0, ROWS, WIDTH)),
        tl.load(token_tile(packed, start, 1, ROWS, WIDTH)),
        -tl.load(mark(packed, SHIFT, start + tl.arange(0, ROWS))),
        tl.load(mark(packed, MINUS_DELTA, start + tl.arange(0, ROWS))),
    )
    keys = find_sample(key_side, key_sizes, queries.number)
    rows, runs = survey(queries, keys, spans, count, start, ROWS, COLUMNS, CROSS)
    columns = find_packed(key_scratch, key_sizes, keys, head, DTYPE, WIDTH, GROUP)
    _, product_scale = split_scale(scale, key_side, DTYPE)
    scoring = Scoring(rows, keys, columns, tl.load(slopes + head) * LOG2_E, product_scale)
    reach = product_scale * packed_norm(packed, start, ROWS, TOKENS)
    floor = tl.min(own.lse, 0) - skip_margin(queries, keys, margin)
    runs = narrow(runs, rows, keys, columns, reach, floor, scoring.slope, COLUMNS, QUERIES=False)
    sums = sweep_keys(sums, own, scoring, near_route(runs, COLUMNS), LOOP, SLOPES, CAREFUL=True)
    if spans is not None:
        sums = sweep_keys(sums, own, scoring, edge_route(runs, COLUMNS), LOOP, SLOPES, CAREFUL=True)
    sums = sweep_keys(sums, own, scoring, far_route(runs, COLUMNS), LOOP, SLOPES, CAREFUL=False)
    # The packed keys hold the rest of the scale.
    store_query_gradients(sums, product_scale / LOG2_E, dlse, dq, dslopes, query_side, sizes, DIM)


@triton.jit
def sweep_queries(
    sums: KeySums,
    k: tl.tensor,
    v: tl.tensor,
    scoring: Scoring,
    route: Route,
    LOOP: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> KeySums:
    """Add a route's tiles of queries to the sums."""
    dk, dv = sums
    STEP: tl.constexpr = LOOP.careful_columns if CAREFUL else LOOP.columns
    for step in tl.range(route.begin, route.end, STEP, num_stages=LOOP.stages):
        start, after = column_of(route, step)
        index = start + tl.arange(0, STEP)
        q = tl.load(token_tile(scoring.packed, start, 0, STEP, k.shape[1]))
        grad = tl.load(token_tile(scoring.packed, start, 1, STEP, k.shape[1]))
        products = tl.dot(k, tl.trans(q), input_precision=LOOP.precision)  # [ROWS, STEP]
        if CAREFUL:
            exponents, _ = careful_scores(products, scoring, start)
        else:
            exponents, _ = far_scores(products, scoring, start, after, 0.0)
        p = tl.exp2(exponents)  # the shift of a query has taken off its log-sum-exp
        dv = tl.dot(p.to(k.dtype), grad, dv, input_precision=LOOP.precision)
        minus_delta = tl.load(mark(scoring.packed, MINUS_DELTA, index))
        ds = p * (tl.dot(v, tl.trans(grad), input_precision=LOOP.precision) + minus_delta[None, :])
        dk = tl.dot(ds.to(k.dtype), q, dk, input_precision=LOOP.precision)
    return KeySums(dk, dv)


@triton.jit
def store_key_gradients(
    sums: KeySums,
    scale: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    side: Side,
    sizes: Sizes,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    keys, key_head, index = locate_again(side, sizes, sums.dk.shape[0], GROUP)
    live, inside = (index < keys.length)[:, None], index < keys.size
    starts = token_major(sizes, keys, key_head, places_of(side, keys, index), DIM, GROUP)
    store_unrotated(dk + starts, tl.where(live, sums.dk * scale, 0.0), side, keys.entry + index, inside, DIM)
    store_rows(dv + starts, tl.where(live, sums.dv, 0.0), inside, DIM)


@triton.jit(do_not_specialize=SIZES)
def key_gradients(
    key_side: Side,
    query_side: Side,
    spans: tl.tensor,
    key_scratch: tl.tensor,
    query_scratch: tl.tensor,
    slopes: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    scale: tl.float32,
    margin: tl.float32,
    samples: tl.int32,
    heads: tl.int32,
    clocks: tl.int32,
    count: tl.int32,
    slots: tl.int32,
    other_count: tl.int32,
    other_slots: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    CROSS: tl.constexpr,
    ROWS: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """Write dk and dv, summed over the ``GROUP`` query heads that share them. ``spans`` hold each key's queries."""
    COLUMNS: tl.constexpr = LOOP.columns
    DTYPE: tl.constexpr = dk.dtype.element_ty
    sizes = Sizes(samples, heads, clocks, count, slots)
    query_sizes = Sizes(samples, heads, clocks, other_count, other_slots)
    keys, key_head, start = locate(key_side, sizes, ROWS, GROUP)
    sums = KeySums(tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32))
    if start >= keys.length:
        store_key_gradients(sums, scale, dk, dv, key_side, sizes, DIM, GROUP)
        return

    packed = find_packed(key_scratch, sizes, keys, key_head * GROUP, DTYPE, WIDTH, GROUP)
    k, v = tl.load(token_tile(packed, start, 0, ROWS, WIDTH)), tl.load(token_tile(packed, start, 1, ROWS, WIDTH))
    queries = find_sample(query_side, query_sizes, keys.number)
    rows, all_runs = survey(keys, queries, spans, count, start, ROWS, COLUMNS, CROSS)
    _, product_scale = split_scale(scale, key_side, DTYPE)
    reach, floor = product_scale * packed_norm(packed, start, ROWS, TOKENS), -skip_margin(keys, queries, margin)
    for member in tl.range(GROUP, disable_licm=True):  # what the compiler would hoist does not fit in registers
        head = key_head * GROUP + member
        columns = find_packed(query_scratch, query_sizes, queries, head, DTYPE, WIDTH, 1)
        scoring = Scoring(rows, queries, columns, tl.load(slopes + head) * LOG2_E, product_scale)
        runs = narrow(all_runs, rows, queries, columns, reach, floor, scoring.slope, COLUMNS, QUERIES=True)
        sums = sweep_queries(sums, k, v, scoring, near_route(runs, COLUMNS), LOOP, CAREFUL=True)
        if spans is not None:
            sums = sweep_queries(sums, k, v, scoring, edge_route(runs, COLUMNS), LOOP, CAREFUL=True)
        sums = sweep_queries(sums, k, v, scoring, far_route(runs, COLUMNS), LOOP, CAREFUL=False)
    store_key_gradients(sums, scale, dk, dv, key_side, sizes, DIM, GROUP)
