"""Read a stream at other times."""

import math

import torch
from torch import Tensor

from mmfuse.checks import check_positive
from mmfuse.clock import Stamps, align, check_resolution, check_times
from mmfuse.stream import Stream
from mmfuse.timeline import take
from mmfuse.timing import wide


def resample(stream: Stream, times: Tensor, *, max_gap: float | None = None) -> Stream:
    """Interpolate linearly between the nearest present tokens on either side of each new time.

    Absent tokens play no part. Before the first present token and after the last, that token is held.

    Args:
        stream: its tokens may be in any order.
        times: ``[B, Q]`` or ``[Q]``, on the stream's clock.
        max_gap: tokens further apart than this are not joined. In such a gap, and beyond the ends, the nearest token
            is held for ``max_gap / 2`` and other times are absent. By default every gap is bridged.

    Returns:
        A stream at ``times``. It is absent, with zero features, where nothing can be read or a time is not finite.

    Example:
        >>> stream = Stream(torch.tensor([[[0.0], [10.0]]]), rate=1)
        >>> resample(stream, torch.tensor([0.25, 0.5, 9.0]), max_gap=1.5).features.flatten()
        tensor([2.5000, 5.0000, 0.0000])
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a Stream, got {type(stream).__name__}")
    if not isinstance(times, Tensor) or times.ndim == 0:
        raise TypeError(f"times must be a tensor [B, Q] or [Q], got {times!r}")
    features = stream.features
    batch, count, device = features.shape[0], times.shape[-1], features.device
    check_times("times", times, batch, count, device)
    if max_gap is not None:
        check_positive("max_gap", max_gap)

    asked = Stamps("times", times, torch.atleast_2d(times.isfinite()), times.dtype)
    stamps = [stream._stamps("the stream"), asked]
    (known, wanted), rounding = align(stamps, 0.0)
    # One absent token at the end stands for "no neighbour", on either side.
    known, order = torch.nn.functional.pad(known, (0, 1), value=math.inf).sort()
    # The mean step between tokens stands in for a time unit.
    span = known.nan_to_num(posinf=0.0).amax(1) - known[:, 0]
    pace = torch.where(span > 0, (known.isfinite().sum(1) - 1) / span, 0)
    for part in stamps:
        check_resolution(part, pace)
    features = torch.nn.functional.pad(features.where(stream.present[..., None], 0), (0, 0, 0, 1))
    after = (torch.searchsorted(known, wanted, right=True)).clamp(max=known.shape[1] - 1)
    before = (after - 1) % known.shape[1]
    since, until = ((known.gather(1, side) - wanted).abs().nan_to_num(math.inf, math.inf) for side in (before, after))

    finite = wanted.nan_to_num(posinf=0.0)
    limit = rounding.shifted(finite, max_gap or math.inf, 1) - finite
    present = (since.minimum(until) <= limit / 2) | (since + until <= limit)
    weight = torch.where(since + until <= limit, since / (since + until), (until < since).double())
    left, right = (
        take(features, order.gather(1, side).to(device)).to(wide(features.dtype)) for side in (before, after)
    )
    mixed = left.lerp(right, weight.to(left.dtype).to(device)[..., None]).to(features.dtype)
    present = present.to(device).expand(batch, count)
    return Stream(mixed.where(present[..., None], 0), times, mask=present)
