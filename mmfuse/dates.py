"""Datetimes and durations of numpy, pandas and Python, as the int64 nanoseconds that tensors can hold."""

import datetime
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmfuse.checks import is_number

Duration = np.timedelta64 | datetime.timedelta
Moment = np.datetime64 | datetime.date | Duration

NAIVE, ZONED, ELAPSED = "datetimes without a time zone", "datetimes with a time zone", "timedeltas"
# Nanoseconds in int64 reach this many seconds either way.
_REACH = 9_200_000_000


class Times(NamedTuple):
    values: Any  # a tensor, unless what came is no clock at all
    known: Tensor | None  # False for NaT; None if there is none
    kind: str | None  # one of the three above, or None for plain numbers


def as_times(name: str, value: Any, device: torch.device) -> Times:
    """Bring an array or a column of times to ``device``. Tensors, and lists of numbers, are left to other checks."""
    if value is None or isinstance(value, Tensor):
        return Times(value, None, None)
    array, kind = _as_array(name, value)
    if array.size and isinstance(array.flat[0], str):
        raise ValueError(f"{name} are text; convert them with pd.to_datetime or np.datetime64")
    if kind is None and array.dtype.kind != "M":
        numbers = hasattr(value, "dtype") and array.dtype.kind in "iuf"
        return Times(torch.tensor(array.copy()).to(device) if numbers else value, None, None)

    letter, missing = array.dtype.kind, np.isnat(array)
    if kind == ELAPSED and np.datetime_data(array.dtype)[0] in ("Y", "M", "generic") and not missing.all():
        raise ValueError(f"{name}: {array.dtype} has no fixed length; use days or a smaller unit")
    if (np.abs(array[~missing].astype(f"{letter}8[s]").astype(np.int64)) > _REACH).any():
        raise ValueError(f"{name} must lie within the years 1679 to 2260, or 290 years, to fit nanoseconds in int64")
    nanoseconds = np.where(missing, 0, array.astype(f"{letter}8[ns]").astype(np.int64))
    known = torch.tensor(~missing) if missing.any() else None
    return Times(torch.tensor(nanoseconds).to(device), known, kind)


def _as_array(name: str, value: Any) -> tuple[np.ndarray, str | None]:
    if getattr(getattr(value, "dtype", None), "tz", None) is not None:  # a pandas column with a time zone
        return value.to_numpy(dtype=f"datetime64[{value.dtype.unit}]"), ZONED
    array = np.asarray(value)
    if array.dtype.kind != "O" or array.size == 0:
        return array, {"M": NAIVE, "m": ELAPSED}.get(array.dtype.kind)
    pairs = [_from_object(item) for item in array.flat]
    kinds = {kind for item, kind in pairs if item is not None}
    if not kinds:  # all are missing, so they fit any kind
        return np.full(array.shape, np.datetime64("NaT", "ns")), None
    if len(kinds) != 1:
        raise ValueError(f"{name} must be of one kind, got {' and '.join(sorted(str(kind) for kind in kinds))}")
    (kind,) = kinds
    if kind is None:
        return array, None
    nat = np.timedelta64("NaT", "ns") if kind == ELAPSED else np.datetime64("NaT", "D")
    return np.array([nat if item is None else item for item, _ in pairs]).reshape(array.shape), kind


def _from_object(item: Any) -> tuple[Any, str | None]:
    """Return a numpy scalar, or None for a missing time, and its kind."""
    if item is None or item != item:
        return None, None
    if isinstance(item, Duration):
        return (item.to_numpy() if hasattr(item, "to_numpy") else np.timedelta64(item)), ELAPSED
    if not isinstance(item, np.datetime64 | datetime.date):
        return item, None
    zoned = getattr(item, "tzinfo", None) is not None
    if hasattr(item, "to_numpy"):  # pandas keeps nanoseconds, and gives UTC
        return item.to_numpy(), ZONED if zoned else NAIVE
    if zoned and isinstance(item, datetime.datetime):
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(item), ZONED if zoned else NAIVE


def nanoseconds(name: str, value: Moment) -> int:
    """Return one datetime or duration as a count of nanoseconds."""
    times = as_times(name, value, torch.device("cpu")) if value == value else None
    if times is None or times.known is not None:
        raise ValueError(f"{name} is NaT")
    return int(times.values)


def as_length(name: str, value: Any, dated: bool) -> Any:
    """Return a length of time as a number. It must be a duration if the clock is ``dated``, and else no duration."""
    if isinstance(value, Duration):
        if not dated:
            raise ValueError(f"{name} is a duration, but the clock is in plain numbers; give it in the clock's unit")
        return nanoseconds(name, value)
    if isinstance(value, str):
        raise ValueError(f'{name} must be a number or a duration such as pd.Timedelta("1h"), got the text {value!r}')
    if dated and is_number(value) and abs(value) not in (0, math.inf):
        raise ValueError(f'{name} must be a duration such as np.timedelta64(1, "h") on this clock, got {value!r}')
    return value


def kinds_of(moments: Mapping[str, Any]) -> dict[str, str]:
    """Return the kind of each that is a datetime or a duration."""
    return {name: kind for name, moment in moments.items() if (kind := _from_object(moment)[1]) is not None}


def check_kinds(kinds: Mapping[str, str | None]) -> None:
    """Refuse to compare datetimes with timedeltas, or local time with UTC."""
    names = {kind: name for name, kind in kinds.items() if kind is not None}
    if len(names) > 1:
        found = ", but ".join(f"{name} are {kind}" for kind, name in names.items())
        raise ValueError(f"{found}; give all times in one kind")
