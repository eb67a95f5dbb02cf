"""Cut the score matrix into blocks for the chunked back end, leaving out the keys that cannot matter."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mmfuse.backends.operands import distances, in_two_parts
from mmfuse.timeline import skip_margin

# This many scores stay in a CPU's cache.
BLOCK_SCORES = 1 << 21
# A bias of up to this many scores is built once and kept for all layers.
KEPT_SCORES = 1 << 24
# From this many scores on, each head of a sample is worth a block of its own.
HEAD_SCORES = 3 << 16
# The score of a key that a query may not see. It is finite since a row may see no key of one block; such a block gets
# no weight beside any other, and a row that sees no key at all is cleared.
UNSEEN = -1e30
# Keys sampled beside a chunk of queries to bound its log-sum-exp from below.
PROBES = 32


def block_shape(device: torch.device) -> tuple[int, int]:
    """The most rows and columns in a block of a long sample: more workers need more to share."""
    threads = torch.get_num_threads()
    factor = 4 if device.type != "cpu" or threads > 16 else 2 if threads > 4 else 1
    return 768 * factor, 2048 * factor


def is_short(queries: int, keys: int) -> bool:
    return queries * keys < HEAD_SCORES


def may_skip(queries: int, keys: int, device: torch.device) -> bool:
    """Whether enough keys might be skipped to pay for finding them. Only then must the tokens be in time order."""
    return keys > block_shape(device)[1] and not is_short(queries, keys)


@dataclass
class Block:
    """Some samples, heads, queries and keys. The distance of a pair is ``row_part + rest``."""

    samples: slice
    heads: slice
    rows: slice
    columns: slice
    row_part: Tensor | None  # [b, 1, M, 1]
    rest: Tensor  # [b, 1, 1, K] beside a row part, else [b, 1, M, K]
    unseen: Tensor | None  # [b, 1, M or 1, K], to add to the scores

    def queries(self, x: Tensor) -> Tensor:
        return x[self.samples, self.heads, self.rows]

    def keys(self, x: Tensor) -> Tensor:
        return x[self.samples, self.heads, self.columns]

    def add_bias(self, scores: Tensor, slopes: Tensor) -> Tensor:
        """Add the bias in place, all but its row part, which no softmax would notice."""
        scores.addcmul_(self.rest, slopes[self.heads, None, None], value=-1)
        return scores if self.unseen is None else scores.add_(self.unseen)

    def bias(self, slopes: Tensor) -> Tensor:
        """Return what :meth:`add_bias` adds."""
        factors = -slopes[self.heads, None, None]
        return self.rest * factors if self.unseen is None else torch.addcmul(self.unseen, self.rest, factors)

    def row_bias(self, slopes: Tensor) -> Tensor | float:
        return 0.0 if self.row_part is None else self.row_part * -slopes[self.heads, None, None]


@dataclass
class _Chunk:
    """Some queries of some samples, with all their keys."""

    times: Tensor  # [b, M]
    key_times: Tensor  # [b, N]
    spans: Tensor  # [b, 2, M or 1]: each query's first key, and the first beyond
    like: Tensor

    def narrowed(self, difference: Tensor) -> Tensor:
        return difference.to(self.like.dtype).to(self.like.device).abs_()[:, None]

    def distances(self, columns: slice, edge: int | None) -> tuple[Tensor | None, Tensor]:
        """Split the distances at the key ``edge``, which must lie between the queries and the other columns."""
        rows, keys = self.times[:, :, None], self.key_times[:, None]
        if edge is None:
            return None, distances(in_two_parts(rows, self.like), in_two_parts(keys[..., columns], self.like))[:, None]
        middle = keys[..., edge, None]
        return self.narrowed(rows - middle), self.narrowed(middle - keys[..., columns])

    def unseen(self, columns: slice) -> Tensor | None:
        if int(self.spans[:, 0].max()) <= columns.start and int(self.spans[:, 1].min()) >= columns.stop:
            return None
        index = torch.arange(columns.start, columns.stop, columns.step or 1, device=self.like.device)
        first, stop = self.spans.to(self.like.device)[:, :, None, :, None].unbind(1)
        return torch.where((index >= first) & (index < stop), 0.0, UNSEEN)


def blocks(
    q: Tensor,
    k: Tensor,
    slopes: Tensor,
    query_times: Tensor,
    key_times: Tensor,
    spans: Tensor | None,
    offsets: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    whole: bool,
) -> Iterator[Block]:
    """Cover, once, every score that can change a result in ``dtype``. Absent rows may be covered too.

    With ``whole``, heads that need the same keys share a block, as a fused routine likes it.
    A packed batch has ``offsets``, ``[2, S + 1]``: those of the queries and those of the keys.
    """
    if offsets is None:
        yield from _padded_blocks(q, k, slopes, query_times, key_times, spans, scale, dtype, whole)
        return
    for (row, column), (row_stop, column_stop) in itertools.pairwise(offsets.T.tolist()):
        rows, columns = slice(row, row_stop), slice(column, column_stop)
        sample = (q[:, :, rows], k[:, :, columns], slopes, query_times[:, rows], key_times[:, columns])
        for block in _padded_blocks(*sample, None if spans is None else spans[..., rows] - column, scale, dtype, whole):
            block.rows = slice(block.rows.start + row, block.rows.stop + row)
            block.columns = slice(block.columns.start + column, block.columns.stop + column)
            yield block


def _padded_blocks(
    q: Tensor,
    k: Tensor,
    slopes: Tensor,
    query_times: Tensor,
    key_times: Tensor,
    spans: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    whole: bool,
) -> Iterator[Block]:
    if q.numel() == 0 or k.numel() == 0:
        return
    batch, heads, length, _ = q.shape
    query_counts, key_counts = query_times.isfinite().sum(1), key_times.isfinite().sum(1)[:, None, None]
    if spans is None:
        spans = torch.cat((torch.zeros_like(key_counts), key_counts), dim=1)
    spans = spans.minimum(key_counts)
    # Absent tokens share a block only with short samples, where any finite time will do for them.
    query_times, key_times = query_times.nan_to_num(posinf=0), key_times.nan_to_num(posinf=0)
    height, width = block_shape(q.device)
    # Short samples share a block, but only a few at a time, so that little of it is padding.
    group = max(1, height * width // 2 // (heads * length * k.shape[2])) if is_short(length, k.shape[2]) else 1

    for samples in (slice(start, start + group) for start in range(0, batch, group)):
        clocks = slice(0, 1) if len(key_times) == 1 else samples
        query_count, key_count = int(query_counts[clocks].max()), int(key_counts[clocks].max())
        long = may_skip(query_count, key_count, q.device)
        # Rows are shared out evenly, so that no block is left with a handful.
        parts = query_count // height if whole else -(-query_count * key_count // (height * width))
        step = height if long else max(1, -(-query_count // max(parts, 1)))
        # A fused routine wants a head for each thread; a larger bias would only cost fresh pages.
        together = heads if is_short(query_count, key_count) else torch.get_num_threads() if whole else 1
        norms = k[samples.start, :, :key_count].norm(dim=-1) if long else None
        largest = None if norms is None else norms.amax(-1, keepdim=True)
        for rows in (slice(start, min(start + step, query_count)) for start in range(0, query_count, step)):
            seen = spans[clocks] if spans.shape[2] == 1 else spans[clocks, :, rows]
            chunk = _Chunk(query_times[clocks, rows], key_times[clocks, :key_count], seen, slopes)
            low, high = int(seen[:, 0].min()), int(seen[:, 1].max())
            if low >= high:
                continue
            if norms is None or largest is None:
                columns = slice(low, high)
                bias = (*chunk.distances(columns, None), chunk.unseen(columns))
                for head in range(0, heads, together):
                    yield Block(samples, slice(head, head + together), rows, columns, *bias)
                continue
            near = torch.searchsorted(chunk.key_times[0], chunk.times[0, [0, -1]]).tolist()
            margin = skip_margin(dtype, query_count, key_count)
            queries = q[samples.start, :, rows] * scale
            floor = _lower_bound(chunk, queries, k[samples.start], low, high, near) - margin
            bands = _bands(chunk, queries.norm(dim=-1).amax(-1, keepdim=True), norms, largest, floor, low, high)
            yield from _tile(chunk, samples, rows, bands, near, height // 4, width, whole)


def _lower_bound(chunk: _Chunk, q: Tensor, k: Tensor, low: int, high: int, near: list[int]) -> Tensor:
    """Return ``[H, 1]``, at most the log-sum-exp of any row, from a few of the nearest keys."""
    slopes = chunk.like[:, None]
    first = min(max(near[0] - 1, low), high - 1)
    stop = min(max(near[1] + 1, first + 1), high)
    probes = slice(first, stop, -(-(stop - first) // PROBES))
    scores = q @ k[:, probes].mT - chunk.distances(probes, None)[1][0] * slopes[..., None]
    if (unseen := chunk.unseen(probes)) is not None:
        scores += unseen[0]
    return (scores.amax(-1) - scores.softmax(-1).amax(-1).log()).amin(-1, keepdim=True)


def _bands(
    chunk: _Chunk, query_norm: Tensor, key_norms: Tensor, largest: Tensor, floor: Tensor, low: int, high: int
) -> list[tuple[int, int]]:
    """Return for each head the range of keys outside which no score can reach ``floor``. NaN skips nothing."""
    slopes, first, last = chunk.like[:, None], chunk.times[:, :1], chunk.times[:, -1:]
    # The largest norm gives a rough range first: looking at every key for every chunk would take quadratic time.
    radii = ((query_norm * largest - floor) / slopes).where(slopes > 0, math.inf)
    radius = float(radii.nan_to_num(math.inf, math.inf).max())
    rough = torch.searchsorted(chunk.key_times, torch.cat((first - radius, last + radius), dim=1))[0].tolist()
    low = min(max(low, rough[0] - 1), high - 1)
    high = max(min(high, rough[1] + 1), low + 1)

    times = chunk.key_times[:, low:high]
    upper = query_norm * key_norms[:, low:high] - chunk.narrowed(times - times.clamp(first, last))[0] * slopes
    needed = ~((upper < floor) & (slopes > 0))  # [H, K]
    ends = torch.stack((needed, needed.flip(-1)), dim=1).to(torch.uint8).argmax(-1)
    return [(low + before, high - after) for before, after in ends.tolist()]


def _tile(
    chunk: _Chunk,
    samples: slice,
    rows: slice,
    bands: list[tuple[int, int]],
    near: list[int],
    grain: int,
    width: int,
    whole: bool,
) -> Iterator[Block]:
    """Yield each head's band in blocks whose edges are multiples of ``grain``, so that their shapes recur."""
    count = chunk.key_times.shape[1]

    def widened(start: int, stop: int) -> tuple[int, int]:
        return start // grain * grain, min(-(-stop // grain) * grain, count)

    bands, (left, right) = [widened(*band) for band in bands], widened(*near)
    low, high = min(band[0] for band in bands), max(band[1] for band in bands)
    left, right = min(max(left, low), high), min(max(right, low), high)
    # To either side of the queries a distance is a row term plus a column term, so no matrix of them is needed.
    pieces: list[tuple[int, int, int | None]] = [(s, min(s + width, right), None) for s in range(left, right, width)]
    pieces += [(max(stop - width, low), stop, stop - 1) for stop in range(left, low, -width)]
    pieces += [(start, min(start + width, high), start) for start in range(right, high, width)]
    for start, stop, edge in pieces:
        (row_part, rest), unseen = chunk.distances(slice(start, stop), edge), chunk.unseen(slice(start, stop))
        cuts = [(max(start, band[0]), min(stop, band[1])) for band in bands]
        for _, alike in itertools.groupby(range(len(cuts)), cuts.__getitem__ if whole else None):
            heads = list(alike)
            first, last = cuts[heads[0]]
            if first < last:
                part = slice(first - start, last - start)
                bias = (row_part, rest[..., part], None if unseen is None else unseen[..., part])
                yield Block(samples, slice(heads[0], heads[-1] + 1), rows, slice(first, last), *bias)
