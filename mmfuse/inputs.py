"""Check what a :class:`mmfuse.JointFusion` is called with, and bring it to one form."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmfuse.checks import check_device, check_mask, check_shape
from mmfuse.clock import Stamps, check_times, clock_device
from mmfuse.dates import as_times, check_kinds
from mmfuse.moving import combine_masks
from mmfuse.stream import Stream


class Queries(NamedTuple):
    features: Tensor  # [B, Q, query_dim or 0]
    times: Tensor | None  # [B, Q] or [Q]; None if they read the whole sample
    mask: Tensor | None
    kind: str | None  # of datetimes
    single: bool  # whether the result has no axis of queries

    def stamps(self) -> Stamps:
        assert self.times is not None
        return Stamps("query_times", self.times, self.mask, self.times.dtype)


def check_names(names: Iterable[str], known: Mapping[str, int], where: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f'unknown stream "{name}" in {where}; expected any of {list(known)}')


def check_streams(given: Mapping[str, Stream], widths: Mapping[str, int], device: torch.device) -> None:
    check_names(given, widths, "the input")
    for name, stream in given.items():
        check_shape(f'features of stream "{name}"', stream.features, (*stream.features.shape[:2], widths[name]))
        check_device(f'stream "{name}"', stream.features, device)


def read_queries(
    given: Mapping[str, Stream], times: Any, mask: Tensor | None, features: Tensor | None, width: int, like: Tensor
) -> Queries:
    """Check the queries against the streams and the module's ``query_dim``, ``width``."""
    device = like.device
    times, known, kind = as_times("query_times", times, clock_device(device))
    if times is not None and (not isinstance(times, Tensor) or times.ndim not in (1, 2)):
        came = list(times.shape) if isinstance(times, Tensor) else type(times).__name__
        raise ValueError(f"query_times must be a tensor [B, Q] or [Q], got {came}")
    if features is None and width:
        raise ValueError(f"the module has query_dim={width}, so it needs query_features")
    if features is not None and not width:
        raise ValueError("query_features need a module with query_dim, their width")
    if features is not None and not (isinstance(features, Tensor) and features.is_floating_point()):
        raise TypeError(f"query_features must be a floating-point tensor, got {getattr(features, 'dtype', features)}")

    batched = [stream.features for stream in given.values()] + [mask, features]
    sizes = [x.shape[0] for x in batched if isinstance(x, Tensor) and x.ndim > 1]
    batch = sizes[0] if sizes else times.shape[0] if times is not None and times.ndim == 2 else 1
    per_query = features is not None and features.ndim == 3
    count = times.shape[-1] if times is not None else features.shape[1] if features is not None and per_query else 1
    if times is not None:
        check_times("query_times", times, batch, count, device)
    check_mask("query_mask", mask, batch, count, device)
    if known is not None:
        mask = combine_masks(mask, known.expand(batch, count), device)
    if features is None:
        features = like.new_empty(batch, count, 0)
    else:
        check_shape("query_features", features, (batch, count, width), (batch, 1, width), (batch, width))
        check_device("query_features", features, device)
        features = (features if per_query else features[:, None]).expand(batch, count, width)
    return Queries(features, times, mask, kind, single=times is None and not per_query)


def check_dates(given: Mapping[str, Stream], queries: Queries, dated: bool) -> dict[str, str]:
    """Require times of the kind that the time unit is for: it is ``dated`` if it was a duration. Return their kinds."""
    clocks = {
        f'times of stream "{name}"': (stream._kind, stream.rate is not None or stream.times.is_floating_point())
        for name, stream in given.items()
        if not stream.timeless
    }
    if queries.times is not None:
        clocks["query_times"] = queries.kind, queries.times.is_floating_point()
    for name, (kind, floating) in clocks.items():
        if kind is not None and not dated:
            raise ValueError(f'{name} are {kind}, so time_unit must be a duration, such as np.timedelta64(1, "h")')
        if dated and floating:
            raise ValueError(
                f"time_unit is a duration, so {name} must be datetimes, timedeltas or int64 nanoseconds, not floats "
                "(with a rate, give the start as one of the first two)"
            )
    kinds = {name: kind for name, (kind, _) in clocks.items() if kind is not None}
    check_kinds(kinds)
    return kinds
