"""Tokens in time order: the form that every back end works on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.timing import rope_table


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
    """How far before and after its own time a query sees; numbers, or ``[B, 1]``."""

    past: Tensor | float
    future: Tensor | float


def make_timeline(
    times: Tensor, frequencies: Tensor | None, *, sort: bool, masked: bool, dtype: torch.dtype, device: torch.device
) -> Timeline:
    """Sort times from :func:`mmfuse.clock.align`, and tabulate RoPE for activations of ``dtype`` on ``device``."""
    order = None
    if sort:
        times, order = times.contiguous().sort(stable=True)
        order = order.to(device)
    if frequencies is None:
        return Timeline(times, order, None, None, masked)
    finite = times.where(times < math.inf, 0) if masked else times
    return Timeline(times, order, *rope_table(finite, frequencies, dtype, device), masked)


def make_window(window: tuple[float, float] | None, rounding: Tensor | float) -> Window | None:
    """Widen a window by the clock's rounding, so that a token on its very edge is always inside."""
    if window is None:
        return None
    # The cap keeps an endless window from turning an absent token's infinite time into NaN.
    past, future = (min(float(side), 1e30) + 2 * rounding for side in window)
    return Window(past, future)


def visible_spans(queries: Timeline, keys: Timeline, window: Window | None) -> Tensor | None:
    """Return the first key in each query's window and the first beyond it, ``[B, 2, N]``. Both sides are sorted."""
    if window is None:
        return None
    first = torch.searchsorted(keys.times, queries.times - window.past)
    stop = torch.searchsorted(keys.times, queries.times + window.future, right=True)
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
