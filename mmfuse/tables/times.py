"""Time columns and durations as plain numbers: int64 nanoseconds for pandas' time types, and float64 for the rest."""

import math
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch

from mmfuse import dates
from mmfuse.checks import is_number

Duration: TypeAlias = str | dates.Duration | float

# A kind of clock, beside the three of `dates`. Times of two kinds cannot be compared.
NUMBERS = "numbers"


def read_times(column: pd.Series) -> tuple[np.ndarray, str]:
    """Return the times, in UTC if they have a zone, and their kind of clock. Missing times come back as 0."""
    kind = column.dtype.kind
    if kind in "mM":
        values, _, clock = dates.as_times(f'time column "{column.name}"', column, torch.device("cpu"))
        return values.numpy(), str(clock)
    if kind not in "iuf":
        raise ValueError(
            f'time column "{column.name}" holds {column.dtype} values; '
            "convert it with pd.to_datetime, pd.to_timedelta or pd.to_numeric"
        )
    times = column.to_numpy(np.float64, na_value=0)
    exact_up_to = 2**24 if kind == "f" and column.dtype.itemsize < 8 else 2**53
    if (largest := np.abs(times).max(initial=0)) > exact_up_to:
        raise ValueError(
            f'time column "{column.name}" reaches {largest:g} in {column.dtype}, too large to count in steps of 1; '
            "load it as float64, or convert it with pd.to_datetime(column, unit=...)"
        )
    return times, NUMBERS


def read_duration(name: str, duration: Duration, clock: str) -> float:
    """Return a duration in the clock's own unit. Zero and infinity need none."""
    if isinstance(duration, str):
        if duration.lstrip("+-").isdigit():  # pandas would read nanoseconds
            raise ValueError(f'{name} must have a unit, such as "6h", got {duration!r}')
        duration = pd.Timedelta(duration)
    length = dates.as_length(name, duration, dated=clock != NUMBERS)
    if not is_number(length) or math.isnan(length):
        raise ValueError(f"{name} must be a duration or a number, got {duration!r}")
    return float(length) if clock == NUMBERS or math.isinf(length) else int(length)


def read_length(name: str, duration: Duration, clock: str) -> float:
    """Return a duration that must be finite and above zero."""
    length = read_duration(name, duration, clock)
    if not 0 < length < math.inf:
        raise ValueError(f"{name} must be finite and above 0, got {duration!r}")
    return length


def as_index(times: np.ndarray, clock: str) -> pd.Index:
    """The inverse of :func:`read_times`."""
    if clock == NUMBERS:
        return pd.Index(times)
    if clock == dates.ELAPSED:
        return pd.to_timedelta(times)
    return pd.to_datetime(times, utc=clock == dates.ZONED)
