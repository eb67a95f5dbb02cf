"""Kernel code that finds things: a program's sample, its tokens in the caller's tensors, and its scratch memory.

A timeline lists *entries* in time order. An entry has a *place* in the caller's tensors, and a *slot* in scratch
memory, where every sample starts on a tile of its own. A padded and a packed batch differ in this file alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mmfuse.backends.triton import buffers

PAD = tl.constexpr(buffers.PAD)
# Lengths and strides never specialise a kernel, so no new shape compiles anything.
SIZES = ["samples", "heads", "clocks", "count", "slots", "other_count", "other_slots"]
SIZES += [f"{tensor}_{axis}" for tensor in "xy" for axis in "bhn"]

# Scratch memory starts with the marks, float32 [heads, PLANES, slots]. Biases and log-sum-exps are in base 2.
HIGH, LOW = tl.constexpr(0), tl.constexpr(1)  # two parts that add up to the time
SHIFT = tl.constexpr(2)  # added to all of a token's scores: 0 for a key, -lse for a query, and -inf for padding
BIAS = tl.constexpr(3)  # two planes: SHIFT plus the bias as seen from the last and from the first time of the tile
NORM = tl.constexpr(5)  # one for each tile: the largest norm of its q or k
DISTANCE = tl.constexpr(6)  # keys, two planes: the distances behind BIAS, for the slopes' gradient
MINUS_DELTA = tl.constexpr(6)  # queries: the gradient of the log-sum-exp, less the output times its gradient
LOWEST = tl.constexpr(7)  # queries, one for each tile: its lowest log-sum-exp
PLANES = tl.constexpr(8)


class Sizes(NamedTuple):
    """The sizes of the queries or of the keys. Kernels take them one by one, as Triton specialises on tuples."""

    samples: tl.tensor
    heads: tl.tensor  # of the queries, on both sides
    clocks: tl.tensor  # timelines: one for each sample, or one for all
    count: tl.tensor  # entries in a timeline
    slots: tl.tensor  # in scratch memory, for one head of all samples


class Sample(NamedTuple):
    """The queries or the keys of one sample."""

    number: tl.tensor
    batch: tl.tensor  # its index on the first axis of the caller's tensors
    clock: tl.tensor  # its index on the first axis of the timeline
    offset: tl.tensor  # where it starts on the second
    entry: tl.tensor  # where it starts in the flattened timeline
    slot: tl.tensor  # where it starts in scratch memory
    size: tl.tensor  # how many entries it has
    length: tl.tensor  # how many of them are present: these come first
    times: tl.tensor  # a pointer to its times


class Packed(NamedTuple):
    """One head of one sample in scratch memory."""

    tokens: tl.tensor  # a pointer to [slots, 2, WIDTH]: k and v, or q and the output's gradient
    marks: tl.tensor  # a pointer into the first plane
    plane: tl.tensor  # the distance between planes


@triton.jit
def padded(count: tl.tensor) -> tl.tensor:
    return (count + PAD - 1) & -PAD


@triton.jit
def first_slot(offset: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Where a packed sample starts in scratch memory. One spare tile for each sample makes room at any lengths."""
    return (offset & -PAD) + number * PAD


@triton.jit
def find_sample(side: buffers.Side, sizes: Sizes, number: tl.tensor) -> Sample:
    if side.offsets is None:
        batch, clock, offset = number, tl.minimum(number, sizes.clocks - 1), 0
        slot, size = number * padded(sizes.count), sizes.count
        length = size if side.lengths is None else tl.load(side.lengths + clock).to(tl.int32)
    else:  # the filler counts as one more sample
        real = number < sizes.samples
        batch, clock, offset = 0, 0, tl.load(side.offsets + number).to(tl.int32)
        slot = first_slot(offset, number)
        size = tl.load(side.offsets + number + 1, mask=real, other=sizes.count).to(tl.int32) - offset
        if side.lengths is None:
            length = tl.where(real, size, 0)
        else:
            length = tl.load(side.lengths + number, mask=real, other=0).to(tl.int32)
    entry = tl.cast(clock, tl.int64) * sizes.count + offset
    return Sample(number, tl.cast(batch, tl.int64), clock, offset, entry, slot, size, length, side.times + entry)


@triton.jit
def locate(side: buffers.Side, sizes: Sizes, ROWS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """Return this program's sample, its head and its first row. A ``GROUP`` of query heads counts as one head."""
    # One grid axis, as the others end at 65,535. The last heads are the flattest and slowest, so they start first.
    program, tiles = tl.program_id(0), sizes.slots // ROWS
    head, slot = sizes.heads // GROUP - 1 - program // tiles, program % tiles * ROWS
    if side.offsets is None:
        number = slot // padded(sizes.count)
    else:  # search for the last sample that starts at or before the slot
        number, highest = 0, sizes.samples
        while number < highest:
            middle = (number + highest + 1) // 2
            reached = first_slot(tl.load(side.offsets + middle).to(tl.int32), middle) <= slot
            number, highest = tl.where(reached, middle, number), tl.where(reached, highest, middle - 1)
    sample = find_sample(side, sizes, number)
    return sample, head.to(tl.int64), slot - sample.slot


@triton.jit
def locate_again(side: buffers.Side, sizes: Sizes, ROWS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """Do as :func:`locate`, but return all rows, in a form that the compiler cannot tell from any other.

    It would otherwise hold the masks, addresses and RoPE table of a kernel's start in registers until its end.
    """
    samples, heads, clocks, count, slots = sizes
    zero = tl.minimum(count, 0)
    sample, head, start = locate(side, Sizes(samples, heads, clocks, count, slots + zero), ROWS, GROUP)
    return sample, head, start + tl.arange(0, ROWS)


@triton.jit
def find_packed(
    scratch: tl.tensor,
    sizes: Sizes,
    sample: Sample,
    head: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> Packed:
    """Each query head has its own marks, as it has its own slope. A ``GROUP`` of them share their tokens."""
    plane, slot = sizes.slots // PAD * PAD, sample.slot // PAD * PAD  # no change, but it shows the alignment
    tokens = (scratch + sizes.heads.to(tl.int64) * PLANES * plane).to(tl.pointer_type(DTYPE))
    return Packed(tokens + (head // GROUP * plane + slot) * (2 * WIDTH), scratch + head * PLANES * plane + slot, plane)


@triton.jit
def token_tile(
    packed: Packed, start: tl.tensor, PART: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to ``[TOKENS, WIDTH]`` of k or q (``PART`` 0), or of v or the output's gradient (1)."""
    within = tl.arange(0, TOKENS)[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :]
    pointers = packed.tokens + within + PART * WIDTH + start.to(tl.int64) * (2 * WIDTH)
    # Without the hints, some versions of Triton read a loop's tiles one element at a time.
    return tl.max_contiguous(tl.multiple_of(pointers, (2, 16)), (1, WIDTH))


@triton.jit
def mark(packed: Packed, plane: tl.tensor, index: tl.tensor) -> tl.tensor:
    return packed.marks + plane * packed.plane.to(tl.int64) + index


@triton.jit
def facing_marks(
    packed: Packed, plane: tl.tensor, start: tl.tensor, after: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Read a tile's marks from one of two planes: from the second if the tile comes ``after`` the rows."""
    offset = tl.multiple_of(start + tl.where(after, packed.plane, 0), 16)
    return tl.load(mark(packed, plane, tl.arange(0, TOKENS)) + offset)


@triton.jit
def places_of(side: buffers.Side, sample: Sample, index: tl.tensor) -> tl.tensor:
    """Where a sample's entries lie along the token axis of the caller's tensors."""
    places = (sample.offset + index).to(tl.int64)
    if side.order is not None:
        places = tl.load(side.order + sample.entry + index, mask=index < sample.size, other=0)
    return places


@triton.jit
def token_major(
    sizes: Sizes, sample: Sample, head: tl.tensor, places: tl.tensor, DIM: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Where tokens start in a tensor from :func:`buffers.token_major`."""
    return ((sample.batch * sizes.count + places) * (sizes.heads // GROUP) + head) * DIM


@triton.jit
def head_major(sizes: Sizes, sample: Sample, head: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Where queries lie in a contiguous ``[B, H, N]``."""
    return (sample.batch * sizes.heads + head) * sizes.count + places
