"""A long or wide frame as one row for each token, with one number for each column."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmfuse.tables.columns import distinct, read_codes, read_numbers
from mmfuse.tables.times import NUMBERS, as_index, read_times, rounding

# This many readings without one variable of the training frame are named in another way, and not merely sparse.
_ENOUGH_READINGS = 100


@dataclass
class Layout:
    """Which columns of a frame say when, of whom and what."""

    time: str | None
    by: list[str]
    variable: str | None
    value: str | None
    clock: str | None = None
    step: float | None = None  # in the clock's unit
    unread: list[Any] = field(default_factory=list)  # the variables that a long training frame had besides


class Cells(NamedTuple):
    frame: pd.DataFrame  # the rows, for the user to see and to take labels from
    keys: pd.DataFrame  # [N, len(by)]
    times: np.ndarray  # [N]; zeros if the frame has no times
    values: np.ndarray  # [columns, N]: numbers and category codes, NaN where missing


def get_column(frame: pd.DataFrame, name: Any) -> pd.Series:
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"expected a pandas DataFrame, got {type(frame).__name__}")
    if name not in frame.columns:
        advice = "; it is in the index, so call reset_index()" if name in frame.index.names else ""
        raise ValueError(f'the frame has no column "{name}", only {frame.columns.tolist()}{advice}')
    if isinstance(column := frame[name], pd.DataFrame):
        raise ValueError(f'the frame has {column.shape[1]} columns named "{name}"')
    return column


def number_groups(keys: pd.DataFrame, *more: np.ndarray) -> np.ndarray:
    """Number the distinct rows from 0, in sorted order."""
    parts = [*(keys[name].array for name in keys), *more]
    if not parts:
        return np.zeros(len(keys), np.int64)
    return pd.DataFrame(dict(enumerate(parts))).groupby(list(range(len(parts)))).ngroup().to_numpy(np.int64)


def read_cells(frame: pd.DataFrame, layout: Layout, categories: Mapping[Any, list[Any] | None]) -> Cells:
    """Read the columns that ``categories`` names. It has None for those that hold numbers."""
    frame, times = _dated(frame, layout)
    for name in layout.by:
        if (missing := get_column(frame, name).isna().to_numpy()).any():
            raise ValueError(
                f'column "{name}" says whose each row is, but row {frame.index[missing.argmax()]} has none'
            )
    if layout.variable is not None:
        return _from_long(frame, times, layout, list(categories))
    values = np.empty((len(categories), len(frame)))
    for place, (name, known) in enumerate(categories.items()):
        column = get_column(frame, name)
        values[place] = read_numbers(column) if known is None else read_codes(column, known)
    if layout.step is None:
        return Cells(frame, frame[layout.by], times, values)

    tokens, keys, ends = _tokens(frame[layout.by], times, layout)
    order = times.argsort(kind="stable")
    merged = np.empty((len(categories), len(ends)))
    for place, known in enumerate(categories.values()):
        steps = pd.Series(values[place, order]).groupby(tokens[order])
        merged[place] = steps.mean() if known is None else steps.last()
    return _merged_cells(keys, ends, merged, layout, categories)


def _dated(frame: pd.DataFrame, layout: Layout) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows that have a time, and those times."""
    if layout.time is None:
        return frame, np.zeros(len(frame))
    dated = get_column(frame, layout.time).notna().to_numpy()
    if not dated.any():  # pandas gives such a column any type
        return frame.iloc[:0], np.zeros(0, np.float64 if layout.clock == NUMBERS else np.int64)
    frame = frame if dated.all() else frame[dated]
    times, clock = read_times(frame[layout.time])
    if clock != layout.clock:
        raise ValueError(f'time column "{layout.time}" holds {clock}, but in training it held {layout.clock}')
    return frame, times


def _from_long(frame: pd.DataFrame, times: np.ndarray, layout: Layout, variables: list[Any]) -> Cells:
    names = get_column(frame, layout.variable)
    places = read_codes(names, variables)
    readings = read_numbers(get_column(frame, layout.value))
    used = (places >= 0) & ~np.isnan(readings)
    enough = np.count_nonzero(~np.isnan(readings)) >= _ENOUGH_READINGS
    if enough and not (places >= 0).any() and not names.isin(layout.unread).any():
        raise ValueError(
            f'column "{layout.variable}" names none of the fitted variables, such as {variables[:3]}, '
            f"but {distinct(names)[:3]}; name them as in training"
        )
    tokens, keys, ends = _tokens(frame.loc[used, layout.by], times[used], layout)
    cells, size = places[used].astype(np.int64) * len(ends) + tokens, len(variables) * len(ends)
    with np.errstate(invalid="ignore"):  # 0 / 0 marks a missing cell
        means = np.bincount(cells, readings[used], size) / np.bincount(cells, minlength=size)
    return _merged_cells(keys, ends, means.reshape(len(variables), len(ends)), layout, dict.fromkeys(variables))


def _tokens(keys: pd.DataFrame, times: np.ndarray, layout: Layout) -> tuple[np.ndarray, pd.DataFrame, np.ndarray]:
    """Return each row's token, and the keys and the time of each token."""
    if layout.step is not None:
        # A token lies at the end of its step, so that it holds nothing from its future.
        times = -((rounding(times) - times) // layout.step) * layout.step
    tokens = number_groups(keys, times)
    examples = np.empty(tokens.max(initial=-1) + 1, np.int64)
    examples[tokens] = np.arange(len(tokens))
    return tokens, keys.iloc[examples].reset_index(drop=True), times[examples]


def _merged_cells(
    keys: pd.DataFrame,
    times: np.ndarray,
    values: np.ndarray,
    layout: Layout,
    categories: Mapping[Any, list[Any] | None],
) -> Cells:
    shown: dict[Any, Any] = {name: keys[name] for name in keys}
    if layout.clock is not None:
        shown[layout.time] = as_index(times, layout.clock)
    for column, (name, known) in zip(values, categories.items(), strict=True):
        shown[name] = (
            column if known is None else pd.Categorical.from_codes(np.nan_to_num(column, nan=-1).astype(int), known)
        )
    return Cells(pd.DataFrame(shown, copy=False), keys, times, values)
