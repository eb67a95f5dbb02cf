"""Cut the score matrix into blocks for the chunked back end, leaving out the keys that cannot matter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from mmfuse.timeline import skip_margin

# Short samples share a block up to this many scores, which stay in a CPU's cache.
BLOCK_SCORES = 1 << 21
# Keys sampled beside a chunk of queries to bound its log-sum-exp from below.
PROBES = 32


def chunk_rows(device: torch.device) -> int:
    # SDPA gives each CPU thread 64 rows.
    return min(max(256, 64 * torch.get_num_threads()), 1024) if device.type == "cpu" else 1024


@dataclass
class Block:
    """Some samples, heads, queries and keys."""

    samples: slice
    heads: slice
    rows: slice
    columns: slice
    query_times: Tensor  # [b, M], finite and sorted
    key_times: Tensor  # [b, N]: of all keys, not only `columns`
    near: slice  # the keys before these precede every query, and those after follow every query
    spans: Tensor | None  # [b, 2, M or 1]: the keys that each query sees, unless that is all of them

    def queries(self, x: Tensor) -> Tensor:
        return x[self.samples, self.heads, self.rows]

    def keys(self, x: Tensor) -> Tensor:
        return x[self.samples, self.heads, self.columns]

    def distances(self, factors: Tensor, scratch: "Scratch") -> Tensor:
        """Return ``factors[h] * |t_i - t_j|`` as ``[b, h, M, K]``."""
        start, stop = self.columns.start, self.columns.stop
        left, right = (min(max(edge, start), stop) for edge in (self.near.start, self.near.stop))
        rows, keys = self.query_times[:, None, :, None], self.key_times[:, None, None]
        out = scratch.shaped(len(rows), len(factors), rows.shape[2], stop - start)
        factors = factors[:, None, None]

        def narrowed(difference: Tensor) -> Tensor:
            return difference.to(out.dtype).to(out.device).abs_()

        torch.mul(narrowed(rows - keys[..., left:right]), factors, out=out[..., left - start : right - start])
        # To either side a distance is a row term plus a column term, so one pass writes it.
        for edge, low, high in ((rows[:, :, :1], start, left), (rows[:, :, -1:], right, stop)):
            if low < high:
                row, column = narrowed(rows - edge) * factors, narrowed(edge - keys[..., low:high]) * factors
                torch.add(row, column, out=out[..., low - start : high - start])
        return out

    def bias(self, slopes: Tensor, scratch: "Scratch") -> Tensor:
        bias = self.distances(-slopes[self.heads], scratch)
        if self.spans is not None:
            bias += _blocked(self.spans, self.columns, bias)
        return bias


class Scratch:
    """Memory that one block after another reuses: fresh pages would cost as much as filling them."""

    def __init__(self, like: Tensor) -> None:
        self.buffer = like.new_empty(0)

    def shaped(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size > self.buffer.numel():
            self.buffer = self.buffer.new_empty(size + size // 2)
        return self.buffer[:size].view(shape)


def blocks(
    q: Tensor,
    k: Tensor,
    slopes: Tensor,
    query_times: Tensor,
    key_times: Tensor,
    spans: Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> Iterator[Block]:
    """Cover every score that can change a result in ``dtype``. A row without a key may be given any keys, or none."""
    batch, heads, length, _ = q.shape
    shared = len(key_times) == 1
    query_counts, key_counts = (times.isfinite().sum(1).expand(batch) for times in (query_times, key_times))
    query_times, key_times = _hold_last(query_times), _hold_last(key_times)
    steepest, step = float(slopes.detach().max()), chunk_rows(q.device)
    group = max(1, BLOCK_SCORES // (heads * length * k.shape[2]))
    for samples in (slice(start, start + group) for start in range(0, batch, group)):
        clocks = slice(0, 1) if shared else samples
        counts = key_counts[clocks]
        query_count, key_count = int(query_counts[samples].max()), int(counts.max())
        if key_count == 0:
            continue
        times = key_times[clocks, :key_count].contiguous()
        margin = skip_margin(dtype, query_count, key_count)
        # Times start at 0, so nothing lies further apart than the last of them.
        may_skip = group == 1 and steepest * max(float(times[0, -1]), float(query_times[clocks][0, -1])) > margin
        norms = k[samples.start, :, :key_count].to(slopes.dtype).norm(dim=-1) if may_skip else None
        rows_at_once = query_count if group > 1 or heads * query_count * key_count <= BLOCK_SCORES else step
        for start in range(0, query_count, max(rows_at_once, 1)):
            rows = slice(start, min(start + rows_at_once, query_count))
            seen, columns = _visible(None if spans is None else spans[clocks, :, rows], counts)
            if columns.start >= columns.stop:
                continue
            row_times = query_times[clocks, rows]
            edges = torch.searchsorted(times, row_times[:, [0, -1]])
            near = slice(int(edges[:, 0].min()), int(edges[:, 1].max()))
            block = Block(samples, slice(0, heads), rows, columns, row_times, times, near, seen)
            if norms is None:
                yield block
                continue
            head = 0
            for (low, high), run in groupby(_bands(block, q, k, norms, slopes, scale, margin)):
                end = head + len(list(run))
                together = max(1, BLOCK_SCORES // ((rows.stop - start) * (high - low)))
                for first in range(head, end, together):
                    some = slice(first, min(first + together, end))
                    yield Block(samples, some, rows, slice(low, high), row_times, times, near, seen)
                head = end


def _hold_last(times: Tensor) -> Tensor:
    """Give absent tokens the last present time, which keeps rows finite and sorted."""
    return times.nan_to_num(posinf=0).cummax(1).values


def _visible(spans: Tensor | None, key_counts: Tensor) -> tuple[Tensor | None, slice]:
    """Return each query's keys, as in :class:`Block`, and the range that covers them all."""
    if spans is None:
        fewest, most = int(key_counts.min()), int(key_counts.max())
        if fewest == most:
            return None, slice(0, most)
        spans = torch.stack((torch.zeros_like(key_counts), key_counts), dim=1)[..., None]
    spans = spans.minimum(key_counts[:, None, None])
    first, stop = spans.unbind(1)
    empty = first >= stop
    columns = slice(int(first.masked_fill(empty, 1 << 62).min()), int(stop.masked_fill(empty, 0).max()))
    # Softmax needs a finite score in each row, so a query without keys gets them all; its result is cleared later.
    return torch.stack((first.masked_fill(empty, 0), stop.masked_fill(empty, columns.stop)), dim=1), columns


def _blocked(spans: Tensor, columns: slice, like: Tensor) -> Tensor:
    """Return 0 where a query sees a key and minus infinity elsewhere, ``[b, 1, M or 1, K]``."""
    index = torch.arange(columns.start, columns.stop, columns.step or 1, device=like.device)
    first, stop = spans.to(like.device)[:, :, None, :, None].unbind(1)
    return torch.where((index >= first) & (index < stop), 0.0, -math.inf)


def _bands(
    block: Block, q: Tensor, k: Tensor, key_norms: Tensor, slopes: Tensor, scale: float, margin: float
) -> list[tuple[int, int]]:
    """Return for each head the range of keys outside which all scores lie ``margin`` below their row's sum."""
    start, stop = block.columns.start, block.columns.stop
    rows, times = block.query_times[0], block.key_times[0]
    q = block.queries(q)[0].to(slopes.dtype)

    def costs(distance: Tensor) -> Tensor:
        return distance.to(slopes.dtype).to(slopes.device) * slopes.view(-1, *[1] * distance.ndim)

    low = min(max(block.near.start - 1, start), stop - 1)
    high = min(max(block.near.stop + 1, low + 1), stop)
    probes = slice(low, high, -(-(high - low) // PROBES))
    scores = q @ k[block.samples.start, :, probes].to(q.dtype).mT * scale - costs((rows[:, None] - times[probes]).abs())
    if block.spans is not None:
        scores += _blocked(block.spans, probes, scores)[0]
    lower = scores.logsumexp(-1).amin(-1, keepdim=True)  # [H, 1]

    gaps = (times[start:stop] - times[start:stop].clamp(rows[0], rows[-1])).abs()
    upper = scale * q.norm(dim=-1).amax(-1, keepdim=True) * key_norms[:, start:stop] - costs(gaps)  # [H, K]
    # Written so that NaN skips nothing.
    needed = ~((upper < lower - margin) & (slopes[:, None] > 0))
    ends = torch.stack((needed, needed.flip(-1)), dim=1).to(torch.uint8).argmax(-1)
    return [(start + before, stop - after) for before, after in ends.tolist()]
