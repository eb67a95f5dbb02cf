"""Tokens in time order: the form that every back end works on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.clock import Rounding


class Timeline(NamedTuple):
    """The queries or the keys of an attention. The first axis is 1 if all samples share their times."""

    times: Tensor  # [B, N] float64; infinite for absent tokens, which therefore sort last
    order: Tensor | None  # [B, N]: each entry's place among the features, or None if the two are in step
    cos: Tensor | None  # [B, N, D / 2]
    sin: Tensor | None
    masked: bool  # whether any token may be absent

    @property
    def present(self) -> Tensor:
        return self.times < math.inf


class Window(NamedTuple):
    """How far before and after its own time a query sees."""

    past: float
    future: float
    rounding: Rounding

    def edges(self, times: Tensor) -> tuple[Tensor, Tensor]:
        """The earliest and latest times seen. A token on the very edge is inside, however its time was rounded."""
        return self.rounding.shifted(times, -self.past, -1), self.rounding.shifted(times, self.future, 1)


def visible_spans(queries: Timeline, keys: Timeline, window: Window | None) -> Tensor | None:
    """Return the first key in each query's window and the first beyond it, ``[B, 2, N]``. Both sides are sorted."""
    if window is None:
        return None
    earliest, latest = window.edges(queries.times)
    first, stop = torch.searchsorted(keys.times, earliest), torch.searchsorted(keys.times, latest, right=True)
    return torch.stack((first, stop), dim=1)


def skip_margin(dtype: torch.dtype, queries: int, keys: int) -> float:
    """How far below a row's log-sum-exp a score must lie to be left out.

    All scores that low weigh less together than 1/64 of the rounding of ``dtype``, in any row or column.
    """
    return math.log(max(queries, keys, 1) * 128 / torch.finfo(dtype).eps)


def take(x: Tensor, order: Tensor | None) -> Tensor:
    """Pick tokens from ``[B, ..., N, C]`` by ``[B or 1, M]``."""
    if order is None:
        return x
    # Copying whole rows is several times faster than `gather`, which indexes each element.
    *outer, length, width = x.shape
    starts = torch.arange(math.prod(outer), device=x.device).view(*outer, 1) * length
    rows = starts + order.view(order.shape[0], *[1] * (x.ndim - 3), order.shape[1])
    return x.flatten(0, -2).index_select(0, rows.flatten()).view(*outer, order.shape[1], width)


def invert(order: Tensor) -> Tensor:
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places)
