"""The kernels that make a timeline of raw timestamps, in place of some thirty small torch calls.

They give what :func:`mmfuse.clock.align` and :func:`mmfuse.timing.rope_table` give for one set of times.
"""

import math

import triton
import triton.language as tl

INFINITY, NAT = tl.constexpr(math.inf), tl.constexpr(-(2**63))
TURN = tl.constexpr(2 * math.pi)
# Taylor's series, highest power first. Within half a turn they are off by under 1e-10.
TERMS = tl.constexpr(11)
COSINE = tl.constexpr(tuple((-1) ** n / math.factorial(2 * n) for n in range(11, -1, -1)))
SINE = tl.constexpr(tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(11, -1, -1)))


@triton.jit
def largest_rate(rates: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The largest magnitude, or infinity if there is a NaN."""
    largest = tl.zeros([32], tl.float64)
    for start in range(0, count, 32):
        index = start + tl.arange(0, 32)
        sizes = tl.abs(tl.load(rates + index, mask=index < count, other=0.0).to(tl.float64))
        largest = tl.maximum(largest, tl.where(sizes == sizes, sizes, INFINITY))
    return tl.max(largest, 0)


@triton.jit
def load_times(times: tl.tensor, mask: tl.tensor, strides: tl.tuple, index: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Return some of this program's times, as float64 or int64, and which of them are present."""
    times_b, times_n, mask_b, mask_n = strides
    clock, present = tl.program_id(0).to(tl.int64), index < count
    if mask is not None:
        present &= tl.load(mask + clock * mask_b + index * mask_n, mask=present, other=0) != 0
    values = tl.load(times + clock * times_b + index * times_n, mask=present, other=0)
    return values.to(tl.float64 if values.dtype.is_floating() else tl.int64), present


@triton.jit(do_not_specialize=["count", "heads", "pairs", "times_b", "times_n", "mask_b", "mask_n"])
def align_times(
    times: tl.tensor,
    mask: tl.tensor,
    slopes: tl.tensor,
    frequencies: tl.tensor,
    aligned: tl.tensor,
    lengths: tl.tensor,
    valid: tl.tensor,
    limit: tl.float32,
    count: tl.int32,
    heads: tl.int32,
    pairs: tl.int32,
    times_b: tl.int64,
    times_n: tl.int64,
    mask_b: tl.int64,
    mask_n: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Write one clock's times from its earliest on, with infinity for absent tokens, and count the present ones.

    ``valid`` is cleared if a rate is not finite, or if a time is NaT or lies beyond ``limit`` time units.
    """
    FLOATS: tl.constexpr = times.dtype.element_ty.is_floating()
    clock, strides = tl.program_id(0).to(tl.int64), (times_b, times_n, mask_b, mask_n)
    pace = largest_rate(slopes, heads)
    if frequencies is not None:
        pace = tl.maximum(pace, largest_rate(frequencies, pairs))

    # Integers stay integers until the origin is off: float64 cannot hold Unix nanoseconds.
    earliest = tl.full([BLOCK], INFINITY, tl.float64) if FLOATS else tl.full([BLOCK], 2**63 - 1, tl.int64)
    seen, faults = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        values, present = load_times(times, mask, strides, start + tl.arange(0, BLOCK), count)
        earliest = tl.where(present, tl.minimum(earliest, values), earliest)
        fine = tl.abs(values) * pace <= limit if FLOATS else values != NAT  # false for NaN too
        seen, faults = seen + present, faults + ~fine
    tl.store(valid, False, mask=(tl.sum(faults, 0) > 0) | (pace == INFINITY))
    if lengths is not None:
        tl.store(lengths + clock, tl.sum(seen, 0))

    origin = tl.min(earliest, 0)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values, present = load_times(times, mask, strides, index, count)
        elapsed = tl.where(present, (values - origin).to(tl.float64), INFINITY)
        tl.store(aligned + clock * count + index, elapsed, mask=index < count)


@triton.jit
def polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    result = COEFFICIENTS[0]
    for term in tl.static_range(TERMS):
        result = x * result + COEFFICIENTS[term + 1]
    return result


@triton.jit(do_not_specialize=["count"])
def tabulate_rope(
    times: tl.tensor,
    frequencies: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    count: tl.int64,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write ``[count, PAIRS]`` cosines and sines. They are float64 until they are stored."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count * PAIRS
    time = tl.load(times + index // PAIRS, mask=inside, other=0.0)
    turns = tl.where(time == INFINITY, 0.0, time) * tl.load(frequencies + index % PAIRS) * (1 / TURN)
    angles = (turns - tl.floor(turns + 0.5)) * TURN
    squares = angles * angles
    tl.store(cos + index, polynomial(squares, COSINE).to(tl.float32), mask=inside)
    tl.store(sin + index, (angles * polynomial(squares, SINE)).to(tl.float32), mask=inside)
