"""Bring the caller's timestamps to one exact form, and notice when a clock has been lost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.checks import HALF, check_device, check_shape, exporting_onnx, require

# Timestamps must resolve this many parts of the time unit: float32 seconds then serve 25 fps for 5.8 hours.
RESOLUTION = 16


class Stamps(NamedTuple):
    """Timestamps as the caller gave them."""

    name: str
    times: Tensor  # [B, L] or [L]
    mask: Tensor | None  # [B, L] or [B, 1]
    stored_as: torch.dtype  # the coarsest type that the times have passed through


class Rounding(NamedTuple):
    """How far storing may have moved two timestamps apart: ``slack * (|origin| + t)``, at ``t`` after the origin."""

    slack: Tensor | float  # [B, 1] if it depends on which streams a sample has
    origin: Tensor | float  # [B or 1, 1]

    def shifted(self, times: Tensor, by: float, side: int) -> Tensor:
        """Return ``times + by``, and beyond that towards ``side`` by as much as rounding can explain."""
        # The cap keeps an endless shift from turning an absent token's infinite time into NaN.
        by = max(-1e30, min(float(by), 1e30))
        origin = self.origin.abs() if isinstance(self.origin, Tensor) else abs(self.origin)
        size = times.clamp(max=1e30) + (origin + abs(by))
        return times + exact(by) + size * (side * self.slack)


def exact(number: float) -> Tensor | float:
    """Return a number for arithmetic on times. The ONNX exporter would round a plain one to float32."""
    return torch.tensor(number, dtype=torch.float64) if exporting_onnx() else number


def clock_device(device: torch.device) -> torch.device:
    """Where float64 times are kept for tensors on ``device``: Apple GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def check_times(name: str, times: Tensor, batch: int, length: int, device: torch.device) -> None:
    check_shape(name, times, (batch, length), (length,), (1, length))
    check_device(name, times, device, clock_device(device))
    if times.dtype in HALF:
        raise ValueError(f"{name} are {times.dtype}, which merges nearby instants; pass float64, float32 or int64")
    if times.dtype == torch.bool or times.is_complex():
        raise ValueError(f"{name} must be float64, float32 or int64, got {times.dtype}")
    if times.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} require a gradient, but none is computed for times; detach them")


def align(parts: Sequence[Stamps], pace: float | Tensor) -> tuple[list[Tensor], Rounding]:
    """Put several sets of timestamps on one clock that starts at each sample's earliest present token.

    Args:
        parts: checked by :func:`check_times`.
        pace: time units per unit of the timestamps, to judge whether they are fine enough.

    Returns:
        Each part's times as float64 ``[B or 1, L]``, infinite where a token is absent; and their rounding.
    """
    first = parts[0]
    floating = first.times.is_floating_point()
    device = clock_device(first.times.device)
    # Integers stay integers until the origin is off: float64 cannot hold Unix nanoseconds.
    dtype, never = (torch.float64, math.inf) if floating else (torch.int64, torch.iinfo(torch.int64).max)
    clocks, earliest = [], []
    for part in parts:
        if part.times.is_floating_point() != floating:
            raise ValueError(
                f"{first.name} are {first.times.dtype} but {part.name} are {part.times.dtype}; integer and float "
                "clocks cannot be mixed, so give all times in one unit and kind (a rate gives float64)"
            )
        times = torch.atleast_2d(part.times.to(device).to(dtype))
        mask = None if part.mask is None else part.mask.to(device)
        clocks.append(times if mask is None else times.where(mask, never))
        if times.shape[1] == 0:
            earliest.append(clocks[-1].new_full((clocks[-1].shape[0], 1), never))
            continue
        earliest.append(clocks[-1].amin(1, keepdim=True))
        check_resolution(part, pace)

    origin = earliest[0]
    for time in earliest[1:]:
        origin = origin.minimum(time)
    if not floating:
        return [(times - origin).double().where(times != never, math.inf) for times in clocks], Rounding(0.0, 0.0)
    origin = origin.nan_to_num(posinf=0.0)
    return [times - origin for times in clocks], Rounding(_coarsest(parts, device), origin)


def _coarsest(parts: Sequence[Stamps], device: torch.device) -> Tensor | float:
    # Float32 gets no more than it must: at hours, its steps come close to those of a fast stream.
    fine, coarse = 2 * torch.finfo(torch.float64).eps, torch.finfo(torch.float32).eps
    narrow = [part for part in parts if part.stored_as == torch.float32 and part.times.shape[-1] > 0]
    masks = [part.mask for part in narrow if part.mask is not None]
    if len(masks) < len(narrow) or len(narrow) in (0, len(parts)):
        return coarse if narrow else fine
    # A stream that is wholly masked must count as little as one left out.
    return torch.cat(masks, dim=1).any(1, keepdim=True).to(device).double() * (coarse - fine) + fine


def check_resolution(part: Stamps, pace: float | Tensor) -> None:
    """Require finite times that are fine enough for ``pace`` (a number or ``[B]``) time units per unit of time."""
    times = part.times if part.mask is None else part.times.where(part.mask.to(part.times.device), 0)
    if times.shape[-1] == 0 or not part.stored_as.is_floating_point:
        return
    # One comparison serves both checks, as it fails for NaN and infinity too.
    require(
        times.abs().amax(-1).to(clock_device(times.device)) * pace
        <= 1 / (RESOLUTION * torch.finfo(part.stored_as).eps),
        f"{part.name} must be finite wherever a token is present, and resolve 1/{RESOLUTION} of the time unit. "
        f"These are not finite, or too large for {part.stored_as}: mask the tokens that have no time, "
        "and keep Unix times in float64 or int64 from their source on",
    )
