"""A packed batch for the back ends in plain torch: samples of about one length are padded to it, and go together."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from mmfuse.timeline import Attend, Timeline, Window, invert

# Another group costs about as much as this many pairs of a query and a key, so that much padding is let pass.
CPU_PADDING, GPU_PADDING = 1 << 15, 1 << 22

Padded = Callable[[Timeline, Timeline, Window | None], Attend]


def prepare(queries: Timeline, keys: Timeline, window: Window | None, device: torch.device, padded: Padded) -> Attend:
    """Return attention on packed tokens. ``padded`` makes it for one group's timelines and window."""
    query_sizes, key_sizes = _sizes(queries, keys)
    groups = _by_length(query_sizes, key_sizes, CPU_PADDING if device.type == "cpu" else GPU_PADDING)
    rows = _Side(queries, query_sizes, groups, device)
    columns = rows if keys is queries else _Side(keys, key_sizes, groups, device)
    attends = []
    for samples, own, other in zip(rows.members, rows.timelines, columns.timelines, strict=True):
        reach = None if window is None else window._replace(rounding=window.rounding.of(samples))
        attends.append(padded(own, other, reach))
    places = rows.places()

    def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        operands = zip(attends, rows.spread(q), columns.spread(k), columns.spread(v), strict=True)
        results = [function(own_q, own_k, own_v, return_lse) for function, own_q, own_k, own_v in operands]
        out = _gather([out for out, _ in results], q.new_zeros(1, q.shape[1], q.shape[3]), places)
        if not return_lse:
            return out, None
        empty = q.new_full((1, q.shape[1]), -math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
        return out, _gather([lse for _, lse in results if lse is not None], empty, places)

    return attend


def _gather(parts: list[Tensor], empty: Tensor, places: Tensor) -> Tensor:
    """Bring each group's rows, ``[b, H, n, ...]``, to their places in ``[1, H, N, ...]``; others are ``empty``."""
    rows = torch.cat([*(part.transpose(1, 2).flatten(0, 1) for part in parts), empty])
    return rows.index_select(0, places)[None].transpose(1, 2)


def _sizes(queries: Timeline, keys: Timeline) -> tuple[list[int], list[int]]:
    if queries.sizes is not None and keys.sizes is not None:
        return queries.sizes, keys.sizes
    assert queries.offsets is not None and keys.offsets is not None
    query_sizes, key_sizes = torch.stack((queries.offsets, keys.offsets)).diff().tolist()  # on a GPU, the one wait
    return query_sizes, key_sizes


def _by_length(queries: list[int], keys: list[int], padding: int) -> list[list[int]]:
    """Group the samples that have both queries and keys, the largest first."""
    groups: list[list[int]] = []
    height = width = needed = 0
    for sample in sorted(range(len(queries)), key=lambda sample: (keys[sample], queries[sample]), reverse=True):
        pairs = queries[sample] * keys[sample]
        if pairs == 0:
            continue
        height, needed = max(height, queries[sample]), needed + pairs
        if groups and (len(groups[-1]) + 1) * height * width - needed <= padding:
            groups[-1].append(sample)
        else:
            groups.append([sample])
            height, width, needed = queries[sample], keys[sample], pairs
    return groups or [[]]  # an empty group keeps every input in the graph


class _Side:
    """The queries or the keys of all groups: every group's ``[b, n]`` slots, one after the other."""

    def __init__(self, packed: Timeline, sizes: list[int], groups: list[list[int]], device: torch.device) -> None:
        assert packed.offsets is not None and packed.order is not None
        self.packed, self.device, clock = packed, device, packed.times.device
        self.shapes = [(len(group), max((sizes[sample] for sample in group), default=0)) for group in groups]
        self.counts = [samples * length for samples, length in self.shapes]

        # For each slot, its sample and its rank within the sample.
        members = torch.tensor(list(itertools.chain(*groups)), dtype=torch.int64, device="cpu")
        widths = torch.tensor([n for b, n in self.shapes for _ in range(b)], dtype=torch.int64, device="cpu")
        members, widths = (x.to(clock, non_blocking=clock.type == "cuda") for x in (members, widths))
        slots, ends = torch.arange(sum(self.counts), device=clock), widths.cumsum(0)
        row = torch.searchsorted(ends, slots, right=True)
        first, stop = packed.offsets[members[row]], packed.offsets[members[row] + 1]
        entries = first + slots - (ends - widths)[row]
        self.filled = entries < stop
        # Padding repeats a token of its own sample, so that not even NaN passes between samples.
        self.entries = entries.where(self.filled, first).clamp(max=packed.times.shape[1] - 1)
        on_device = self.entries.to(device)
        self.sources = packed.order[0, on_device]

        self.members = members[:, None].split([len(group) for group in groups])
        times = self._split(packed.times[0, self.entries].where(self.filled, math.inf))
        cos, sin = (
            [None] * len(groups) if table is None else self._split(table[0].index_select(0, on_device))
            for table in (packed.cos, packed.sin)
        )
        masked = [packed.masked or len({sizes[sample] for sample in group}) > 1 for group in groups]
        self.timelines = [Timeline(t, None, c, s, m) for t, c, s, m in zip(times, cos, sin, masked, strict=True)]

    def spread(self, x: Tensor) -> list[Tensor]:
        """Turn ``[1, H, N, D]`` into each group's ``[b, H, n, D]``."""
        return [part.transpose(1, 2) for part in self._split(x[0].transpose(0, 1).index_select(0, self.sources))]

    def places(self) -> Tensor:
        """Return each token's slot, or the one after the last if it has none."""
        assert self.packed.order is not None
        count, slots = self.packed.times.shape[1], len(self.entries)
        slot_of = self.entries.new_full((count + 1,), slots)
        slot_of = slot_of.scatter(0, self.entries.where(self.filled, count), torch.arange(slots, device=slot_of.device))
        return slot_of.to(self.device)[invert(self.packed.order)[0]]

    def _split(self, slots: Tensor) -> list[Tensor]:
        return [part.unflatten(0, shape) for part, shape in zip(slots.split(self.counts), self.shapes, strict=True)]
