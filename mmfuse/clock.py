"""Bring the caller's timestamps to one exact form, and notice when a clock has been lost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.checks import HALF, check_device, check_shape, require

# Timestamps must resolve this many parts of the time unit: float32 seconds then serve 25 fps for 5.8 hours.
RESOLUTION = 16


class Stamps(NamedTuple):
    """Timestamps as the caller gave them."""

    name: str
    times: Tensor  # [B, L] or [L]
    mask: Tensor | None  # [B, L] or [B, 1]
    stored_as: torch.dtype  # the coarsest type that the times have passed through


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


def align(parts: Sequence[Stamps], pace: float | Tensor) -> tuple[list[Tensor], Tensor | float]:
    """Put several sets of timestamps on one clock that starts at each sample's earliest present token.

    Args:
        parts: checked by :func:`check_times`.
        pace: time units per unit of the timestamps, to judge whether they are fine enough.

    Returns:
        Each part's times as float64 ``[B or 1, L]``, infinite where a token is absent; and how far rounding may have
        moved a sample's timestamps, ``[B or 1, 1]``.
    """
    first = parts[0]
    floating = first.times.is_floating_point()
    device = clock_device(first.times.device)
    # Integers stay integers until the origin is off: float64 cannot hold Unix nanoseconds.
    dtype, never = (torch.float64, math.inf) if floating else (torch.int64, torch.iinfo(torch.int64).max)
    clocks, earliest, roundings = [], [], []
    for part in parts:
        if part.times.is_floating_point() != floating:
            raise ValueError(
                f"{first.name} are {first.times.dtype} but {part.name} are {part.times.dtype}; integer and float "
                "clocks cannot be mixed, so give all times in one unit and kind (a rate gives float64)"
            )
        times = torch.atleast_2d(part.times.to(device).to(dtype))
        mask = None if part.mask is None else part.mask.to(device)
        clocks.append(times if mask is None else times.where(mask, never))
        if times.shape[1] > 0:
            earliest.append(clocks[-1].amin(1, keepdim=True))
            if floating:
                roundings.append(_rounding(part, times if mask is None else times.where(mask, 0), pace))

    origin = earliest[0] if earliest else clocks[0].new_zeros(1, 1)
    for time in earliest[1:]:
        origin = origin.minimum(time)
    rounding = roundings[0] if roundings else 0.0
    for amount in roundings[1:]:
        rounding = amount.maximum(torch.as_tensor(rounding))
    if floating:
        origin = origin.clamp(max=torch.finfo(dtype).max)  # finite even if nothing is present
        return [times - origin for times in clocks], rounding
    return [(times - origin).double().where(times != never, math.inf) for times in clocks], rounding


def _rounding(part: Stamps, times: Tensor, pace: float | Tensor) -> Tensor:
    largest = times.abs().amax(1, keepdim=True)
    rounding = largest * torch.finfo(part.stored_as).eps
    # One comparison serves both checks, as it fails for NaN and infinity too.
    require(
        rounding * pace <= 1 / RESOLUTION,
        f"{part.name} must be finite wherever a token is present, and resolve 1/{RESOLUTION} of the time unit. "
        f"These are not finite, or too large for {part.stored_as}: mask the tokens that have no time, "
        "and keep Unix times in float64 or int64 from their source on",
    )
    return rounding
