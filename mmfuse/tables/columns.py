"""What a column holds, and how its values become numbers that a network can take."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

MOST_CATEGORIES = 256
_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
# The quantiles that a rank scale keeps. They lie closer in the tails, and end one in a thousand from the extremes.
_QUANTILES = torch.special.ndtr(torch.linspace(-3.1, 3.1, 63, dtype=torch.float64)).numpy()


@dataclass
class Scale:
    """A rising map through the points ``(knots, levels)``. Beyond them it goes on straight, or stays level."""

    knots: list[float]
    levels: list[float]
    bounded: bool

    @classmethod
    def fit(cls, values: np.ndarray, method: str) -> Self:
        values = np.sort(values[~np.isnan(values)])
        if len(values) == 0:
            return cls([0.0], [0.0], bounded=True)
        if values[0] == values[-1]:  # nothing can be learned about other values
            return cls([float(values[0])], [0.0], bounded=True)
        if method == "standard":
            mean = float(values.mean())
            return cls([mean, mean + float(values.std())], [0.0, 1.0], bounded=False)
        knots = np.unique(values[(_QUANTILES * len(values)).astype(int)])
        if len(knots) == 1:  # a rare event: it must not look like the usual value
            knots = np.unique([values[0], knots[0], values[-1]])
        ranks = (values.searchsorted(knots, "left") + values.searchsorted(knots, "right")) / (2 * len(values))
        return cls(knots.tolist(), torch.special.ndtri(torch.from_numpy(ranks)).tolist(), bounded=True)

    def apply(self, values: np.ndarray) -> np.ndarray:
        return self._map(values, self.knots, self.levels)

    def invert(self, values: np.ndarray) -> np.ndarray:
        return self._map(values, self.levels, self.knots)

    def _map(self, values: np.ndarray, xs: list[float], ys: list[float]) -> np.ndarray:
        if not self.bounded:
            return ys[0] + (values - xs[0]) * ((ys[1] - ys[0]) / (xs[1] - xs[0]))
        mapped, known = np.full(len(values), np.nan), ~np.isnan(values)
        mapped[known] = np.interp(values[known], xs, ys)
        return mapped


def content(column: pd.Series | pd.Index) -> str:
    """Return "numbers", "text", "empty" or pandas' own word, however the values are stored."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.dtype.categories
    if column.isna().all():
        return "empty"
    inferred = pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column)
    return "numbers" if inferred in _NUMERIC else "text" if inferred == "string" else inferred


def check_content(column: pd.Series, expected: str, reason: str) -> None:
    if (found := content(column)) not in (expected, "empty") and expected != "empty":
        raise ValueError(f'column "{column.name}" holds {found} values, but {reason} {expected}; convert it')


def check_keys(keys: pd.DataFrame, others: pd.DataFrame, reason: str) -> None:
    """Refuse keys that could never match, such as 7 and "7"."""
    for name, other in zip(keys, others, strict=True):
        check_content(keys[name], content(others[other]), reason)


def find_categories(column: pd.Series) -> list[Any] | None:
    """Return the categories of a training column, or None if it holds numbers."""
    kind, declared = content(column), isinstance(column.dtype, pd.CategoricalDtype)
    if column.isna().all():
        raise ValueError(f'column "{column.name}" has no value to fit on; leave it out')
    if kind not in ("numbers", "text"):
        raise ValueError(f'column "{column.name}" holds {kind} values; convert it to numbers or text, or leave it out')
    if kind == "numbers" and not declared:
        return None
    categories = distinct(column)
    if not declared and pd.to_numeric(pd.Series(categories), errors="coerce").notna().mean() > 0.5:
        raise ValueError(
            f'column "{column.name}" holds numbers as text, such as {categories[len(categories) // 2]!r}; '
            'convert it with pd.to_numeric, or with astype("category") if they are codes'
        )
    if len(categories) > MOST_CATEGORIES:
        raise ValueError(
            f'column "{column.name}" has {len(categories)} categories, and each would be a feature; '
            f"keep at most {MOST_CATEGORIES}, or leave it out"
        )
    return categories


def distinct(column: pd.Series) -> list[Any]:
    """The values that occur, in order, as Python's own types."""
    return sorted(pd.Index(column.dropna().unique().tolist()).tolist())


def read_numbers(column: pd.Series) -> np.ndarray:
    """Return float64, with NaN for missing cells."""
    check_content(column, "numbers", "it must hold")
    if content(column) == "empty":
        return np.full(len(column), np.nan)
    values = column.astype(object if column.dtype == "category" else column.dtype).to_numpy(np.float64, na_value=np.nan)
    if np.isinf(values).any():
        raise ValueError(f'column "{column.name}" is infinite in row {column.index[np.isinf(values).argmax()]}')
    return values


def read_codes(column: pd.Series, categories: list[Any]) -> np.ndarray:
    """Return each cell's place among the categories as float64: -1 if it is none of them, and NaN if it is missing."""
    check_content(column, content(pd.Index(categories)), "in training it held")
    codes, found = pd.factorize(column)
    places = {category: place for place, category in enumerate(categories)}
    _check_spelling(column.name, [value for value in found if value not in places], categories)
    return np.array([*(places.get(value, -1) for value in found), np.nan])[codes]


def _check_spelling(name: Any, unknown: list[Any], categories: list[Any]) -> None:
    """Refuse text that would be a known category but for its letter case or the spaces around it."""
    spellings = {category.strip().casefold(): category for category in categories if isinstance(category, str)}
    for value in unknown:
        if isinstance(value, str) and (known := spellings.get(value.strip().casefold())) is not None:
            raise ValueError(
                f'column "{name}" holds "{value}", but the encoder knows "{known}"; '
                "spell them alike, or rename one if they are different things"
            )
