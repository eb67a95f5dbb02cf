"""Read a stream at other times."""

import math
from typing import Any

import torch
from torch import Tensor

from mmfuse.checks import check_positive
from mmfuse.clock import Stamps, align, causal_lead, check_resolution, check_times, clock_device
from mmfuse.dates import Duration, as_length, as_times, check_kinds
from mmfuse.stream import Stream
from mmfuse.timeline import take
from mmfuse.timing import wide


def resample(stream: Stream, times: Any, *, max_gap: float | Duration | None = None, causal: bool = False) -> Stream:
    """Read a stream at other times, by linear interpolation or, with ``causal``, from the past alone.

    By default each value lies between the nearest present tokens on either side, so it **depends on a later token**.
    Before the first present token and after the last, that token is held. Absent tokens play no part.

    Args:
        stream: its tokens may be in any order.
        times: ``[B, Q]`` or ``[Q]``, on the stream's clock and in any form that :class:`Stream` takes.
        max_gap: tokens further apart than this are not joined. In such a gap, and beyond the ends, the nearest token
            is held for ``max_gap / 2`` and other times are absent. By default every gap is bridged.
        causal: take the last present token at or before each time, if it is no older than ``max_gap``. Of tokens
            with one time, that is the last in the stream.

    Returns:
        A stream at ``times``. It is absent, with zero features, where nothing can be read or a time is not finite.

    Example:
        >>> stream = Stream(torch.tensor([[[0.0], [10.0]]]), rate=1)
        >>> resample(stream, torch.tensor([0.25, 0.5, 9.0]), max_gap=1.5).features.flatten()
        tensor([2.5000, 5.0000, 0.0000])
        >>> resample(stream, torch.tensor([0.5, 1.0, 9.0]), causal=True).features.flatten()
        tensor([ 0., 10., 10.])
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a Stream, got {type(stream).__name__}")
    features, device = stream.features, stream.features.device
    times, real, kind = as_times("times", times, clock_device(device))
    if not isinstance(times, Tensor) or times.ndim == 0:
        raise TypeError(f"times must be a tensor [B, Q] or [Q], got {times!r}")
    batch, count = features.shape[0], times.shape[-1]
    check_times("times", times, batch, count, device)
    check_kinds({"the stream's times": stream._kind, "the new times": kind})
    kind = kind or stream._kind
    gap = math.inf if max_gap is None else as_length("max_gap", max_gap, kind is not None)
    if max_gap is not None:
        check_positive("max_gap", gap)

    real = times.isfinite() if real is None else real.to(times.device)
    stamps = [stream._stamps("the stream"), Stamps("times", times, torch.atleast_2d(real), times.dtype)]
    (known, wanted), rounding = align(stamps, 0.0)
    # One absent token at the end stands for "no neighbour", on either side.
    known, order = torch.nn.functional.pad(known, (0, 1), value=math.inf).sort(stable=True)
    # The mean step between tokens stands in for a time unit.
    span = known.nan_to_num(posinf=0.0).amax(1) - known[:, 0]
    pace = torch.where(span > 0, (known.isfinite().sum(1) - 1) / span, 0)
    for part in stamps:
        check_resolution(part, pace)
    features = torch.nn.functional.pad(features.where(stream.present[..., None], 0), (0, 0, 0, 1))

    finite, latest = wanted.nan_to_num(posinf=0.0), wanted
    limit = rounding.shifted(finite, gap, 1) - finite
    if causal:  # a token at the very time counts, however that was rounded
        lead = torch.as_tensor(causal_lead(stamps, pace))[:, None]
        latest = rounding._replace(lead=lead).shifted(wanted, 0, 1)
    after = torch.searchsorted(known, latest, right=True).clamp(max=known.shape[1] - 1)
    before = (after - 1) % known.shape[1]
    since, until = ((known.gather(1, side) - wanted).abs().nan_to_num(math.inf, math.inf) for side in (before, after))

    def token(side: Tensor) -> Tensor:
        return take(features, order.gather(1, side).to(device))

    if causal:
        values, present = token(before), since <= limit
    else:
        joined = since + until <= limit
        weight = torch.where(joined, since / (since + until), (until < since).double()).to(wide(features.dtype))
        values = token(before).to(weight.dtype).lerp(token(after).to(weight.dtype), weight.to(device)[..., None])
        present = joined | (since.minimum(until) <= limit / 2)
    present = present.to(device).expand(batch, count)
    result = Stream(values.to(features.dtype).where(present[..., None], 0), times, mask=present)
    result._kind = kind
    return result
