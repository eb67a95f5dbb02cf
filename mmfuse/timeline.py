"""Tokens in time order: the form that every back end works on."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.clock import Rounding

#: What a back end returns. It takes q, k and v, ``[B, H, N, D]``, and whether to give each row's log-sum-exp too,
#: ``[B, H, N]``, which is -inf for a row that sees no key.
Attend = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


class Timeline(NamedTuple):
    """The queries or the keys of an attention. The first axis is 1 if all samples share their times.

    In a *packed* batch the first axis is 1 too, and the samples follow each other along the second, each in its own
    time order. Entries after the last sample are absent filler.
    """

    times: Tensor  # [B, N] float64; infinite for absent tokens, which therefore sort last
    order: Tensor | None  # [B, N]: each entry's place among the features, or None if the two are in step
    cos: Tensor | None  # [B, N, D / 2]
    sin: Tensor | None
    masked: bool  # whether any token may be absent
    offsets: Tensor | None = None  # [S + 1], if packed: where each sample starts, and the last one ends
    samples: Tensor | None = None  # [1, N], if packed: each entry's sample, or S for filler
    sizes: list[int] | None = None  # if the host knows them: the most entries that each packed sample can have

    @property
    def present(self) -> Tensor:
        return self.times < math.inf

    @property
    def lengths(self) -> Tensor:
        """How many tokens are present in each sample, ``[B]`` or, if packed, ``[S]``."""
        if self.offsets is None:
            return self.present.sum(1)
        before = torch.nn.functional.pad(self.present[0].cumsum(0), (1, 0))
        return (before[self.offsets] if self.masked else self.offsets).diff()

    def search(self, times: Tensor, samples: Tensor | None, right: bool = False) -> Tensor:
        """Do ``searchsorted`` of ``times`` within each one's sample, and return places in the whole timeline."""
        if self.samples is None or samples is None:
            return torch.searchsorted(self.times, times, right=right)
        # A time's rank among all times is an integer, which combines with its sample into one exact key.
        every, stride = self.times.sort().values, self.times.shape[1] + 1
        keys = self.samples * stride + torch.searchsorted(every, self.times)
        return torch.searchsorted(keys, samples * stride + torch.searchsorted(every, times, right=right))


class Window(NamedTuple):
    """How far before and after its own time a query sees."""

    past: float
    future: float
    rounding: Rounding

    def edges(self, times: Tensor, samples: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The earliest and latest times seen. A token on the very edge is inside, however its time was rounded."""
        rounding = self.rounding if samples is None else self.rounding.of(samples)
        return rounding.shifted(times, -self.past, -1), rounding.shifted(times, self.future, 1)


def visible_spans(queries: Timeline, keys: Timeline, window: Window | None) -> Tensor | None:
    """Return the first key in each query's window and the first beyond it, ``[B, 2, N]``. Both sides are sorted."""
    if window is None:
        return None
    earliest, latest = window.edges(queries.times, queries.samples)
    return torch.stack((keys.search(earliest, queries.samples), keys.search(latest, queries.samples, True)), dim=1)


def skip_margin(dtype: torch.dtype, queries: int, keys: int) -> float:
    """How far below a row's log-sum-exp a score must lie to be left out.

    All scores that low weigh less together than 1/64 of the rounding of ``dtype``, in any row or column.
    """
    return math.log(max(queries, keys, 1) * 128 / torch.finfo(dtype).eps)


def take(x: Tensor, order: Tensor | None) -> Tensor:
    """Pick tokens from ``[B, ..., N, C]`` by ``[B or 1, M]``."""
    if order is None:
        return x
    index = order.view(order.shape[0], *[1] * (x.ndim - 3), order.shape[1], 1)
    if not x.is_cpu:
        return x.gather(-2, index.expand(*x.shape[:-2], -1, x.shape[-1]))
    if x.ndim == 4 and not x.is_contiguous():  # heads that were split off the features: their rows lie together
        return take(x.transpose(1, 2).flatten(2), order).unflatten(2, (x.shape[1], x.shape[3])).transpose(1, 2)
    # On a CPU, copying whole rows is several times faster than `gather`, which indexes each element.
    *outer, length, width = x.shape
    starts = torch.arange(math.prod(outer), device=x.device).view(*outer, 1) * length
    rows = starts + index[..., 0]
    return x.flatten(0, -2).index_select(0, rows.flatten()).view(*outer, order.shape[1], width)


def invert(order: Tensor) -> Tensor:
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter(1, order, places)
