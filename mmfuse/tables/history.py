"""What each row knows of the rows before it. Nothing here reads a later row."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mmfuse.tables.cells import Cells, number_groups
from mmfuse.tables.columns import check_keys


class Memory(NamedTuple):
    """All that later rows need of earlier ones, for each of G groups."""

    keys: pd.DataFrame
    start: np.ndarray  # [G]: the time of the first row
    end: np.ndarray  # [G]: and of the last
    totals: np.ndarray  # [columns, G, 3]: the number of readings, their sum and the sum of their squares
    last: np.ndarray  # [columns, G]: the last reading
    read_at: np.ndarray  # [columns, G]: and its time


class Trace(NamedTuple):
    """One column's past at each row, ``[N]``. All but ``readings`` are NaN before its first reading."""

    last: np.ndarray
    age: np.ndarray
    readings: np.ndarray
    mean: np.ndarray
    std: np.ndarray


class History:
    """Follows the columns of a frame through time, one after another, and leaves what it has seen in ``memory``.

    The memory of earlier frames enters as one more row for each group, ahead of the group's new rows.
    """

    def __init__(self, cells: Cells, before: Memory | None, *, merged: bool) -> None:
        columns, none = len(cells.values), cells.times[:0]
        if before is None:
            empty = np.zeros((columns, 0))
            before = Memory(cells.keys.iloc[:0], none, none, np.zeros((columns, 0, 3)), empty, empty.astype(none.dtype))
        check_keys(cells.keys, before.keys, "the earlier rows held")
        keys = pd.concat([part for part in (before.keys, cells.keys) if len(part)] or [cells.keys], ignore_index=True)
        groups, times, earlier = number_groups(keys), np.concatenate((before.end, cells.times)), len(before.end)
        _check_order(groups, times, earlier, merged)

        self._before, self._times = before, cells.times
        self._order = np.lexsort((times, groups))
        self._groups = groups[self._order]
        self._places = self._order.argsort()[earlier:]  # where the frame's rows lie once sorted
        firsts = np.flatnonzero(np.diff(self._groups, prepend=-1))
        self._lasts = np.flatnonzero(np.diff(self._groups, append=-1))
        starts = self._sorted(before.start, cells.times)[firsts]
        self.elapsed = cells.times - starts[groups[earlier:]]

        shape, rows = (columns, len(firsts)), self._order[self._lasts]
        blank = np.zeros((*shape, 3)), np.zeros(shape), np.zeros(shape, times.dtype)
        self.memory = Memory(keys.iloc[rows], starts, times[rows], *blank)

    def follow(self, column: int, values: np.ndarray) -> Trace:
        before, known = self._before, np.nan_to_num(values)
        terms = self._sorted(before.totals[column], np.stack((~np.isnan(values), known, known**2), axis=1))
        totals = pd.DataFrame(terms, copy=False).groupby(self._groups).cumsum().to_numpy()
        # Before a group's first reading this points into another group, but there the count is 0.
        source = np.maximum.accumulate(np.where(terms[:, 0] > 0, np.arange(len(terms)), 0))
        last = self._sorted(before.last[column], values)[source]
        read_at = self._sorted(before.read_at[column], self._times)[source]
        self.memory.totals[column] = totals[self._lasts]
        self.memory.last[column] = last[self._lasts]
        self.memory.read_at[column] = read_at[self._lasts]

        count, total, squares = totals[self._places].T
        seen = np.where(count > 0, 1.0, np.nan)
        mean = total / (count * seen)
        # Rounded, so that a constant series has no spread at all: ranks would magnify the noise.
        variance = (squares / np.where(count > 1, count, np.nan) - mean**2).round(9).clip(min=0)
        age = self._times - read_at[self._places]
        return Trace(last[self._places] * seen, age * seen, count, mean, np.sqrt(variance))

    def usual_gap(self, values: np.ndarray) -> float:
        """The median time from one reading to the next. Where none is repeated, the median time into a group."""
        rows = np.flatnonzero(~np.isnan(values))
        rows = rows[self._places[rows].argsort()]
        gaps = np.diff(self._times[rows])[np.diff(self._groups[self._places[rows]]) == 0]
        for lengths in (gaps, self.elapsed):
            if (lengths > 0).any():
                return float(np.median(lengths[lengths > 0]))
        return 1.0

    def _sorted(self, earlier: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.concatenate((earlier, new))[self._order]


def _check_order(groups: np.ndarray, times: np.ndarray, earlier: int, merged: bool) -> None:
    """Refuse a row that the memory has already passed: its features would hold its future."""
    if earlier == 0:
        return
    remembered = pd.Index(groups[:earlier]).get_indexer(groups[earlier:])
    new, ends = times[earlier:][remembered >= 0], times[remembered[remembered >= 0]]
    if (new <= ends if merged else new < ends).any():
        raise ValueError(
            "a row lies before the end of the rows given as `after`, or belongs to their last token; "
            "encode each group's rows in order of time, and a whole token at once"
        )
