"""Turn a frame's rows into features, as fitted on the training part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mmfuse.checks import check_fraction
from mmfuse.tables.cells import Cells, Layout, get_column, read_cells
from mmfuse.tables.columns import Scale, content, distinct, find_categories, read_numbers
from mmfuse.tables.history import History
from mmfuse.tables.rows import Rows
from mmfuse.tables.times import Duration, read_length, read_times

FORMAT = 1
OF_THE_ROW = ("value", "present")
OF_THE_PAST = ("last", "deviation", "freshness", "mean", "std", "rate")
# These have a range of their own, so each gets a fitted scale.
_RESCALED = ("std", "rate")
_ONE_HOT = ("value", "last")


@dataclass
class _Column:
    name: Any
    categories: list[Any] | None
    scales: dict[str, Scale] = field(default_factory=dict)  # by feature
    gap: float = 1.0  # the usual time between readings

    def labels(self, feature: str) -> list[str]:
        """Name the numbers that a feature of this column takes: one, one for each category, or none."""
        if self.categories is None or feature in ("present", "freshness", "rate"):
            return [f"{self.name}:{feature}"]
        return [f"{self.name}:{feature}={item}" for item in self.categories] if feature in _ONE_HOT else []


class Encoder:
    """Turns frames into features. Make one with :meth:`fit` or :meth:`from_dict`.

    Example:
        >>> import pandas as pd
        >>> from mmfuse.tables import Encoder
        >>> frame = pd.DataFrame({"hour": [0, 1, 3], "pulse": [60, None, 80], "ward": ["a", "b", "a"]})
        >>> encoder = Encoder.fit(frame, time="hour", scale="standard")
        >>> encoder.names
        ['pulse:value', 'pulse:present', 'ward:value=a', 'ward:value=b', 'ward:present']
        >>> encoder.encode(frame).features[1]
        tensor([0., 0., 0., 1., 1.])
    """

    def __init__(self, layout: Layout, features: list[str], columns: list[_Column]) -> None:
        self._layout, self._features, self._columns = layout, features, columns
        labels = [[label for feature in features for label in column.labels(feature)] for column in columns]
        #: The columns, or a long frame's variables, that are read.
        self.columns = [column.name for column in columns]
        #: The name of each feature, such as ``"pulse:last"``.
        self.names = [label for own in labels for label in own]
        #: The number of features, for ``JointFusion``'s ``streams`` or ``query_dim``.
        self.width = len(self.names)
        self._owners = torch.tensor([place for place, own in enumerate(labels) for _ in own], dtype=torch.int64)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        columns: Sequence[Any] | None = None,
        *,
        time: str | None,
        by: str | Sequence[str] = (),
        variable: str | None = None,
        value: str | None = None,
        step: Duration | None = None,
        features: Sequence[str] = OF_THE_ROW,
        scale: str = "rank",
    ) -> Self:
        """Learn the scales and the categories from the training part of a table.

        Args:
            frame: wide, with a column for each thing measured; or long, with ``variable`` and ``value``.
            columns: the columns, or a long frame's variables, to read. By default all others, so name them if the
                frame also holds the label.
            time: a column of datetimes, timedeltas or numbers; None for static data.
            by: the columns that say whose each row is, such as a patient's id.
            variable: a long frame's column that says what was measured.
            value: a long frame's column of numbers.
            step: merge the rows of each step, such as ``"1h"``, into one token at the step's end.
            features: what each column gives. Of the row itself: ``"value"`` and ``"present"``. Of the group's rows so
                far: ``"last"``, ``"deviation"``, ``"freshness"``, ``"mean"``, ``"std"`` and ``"rate"``.
            scale: ``"rank"`` maps numbers to a normal distribution, whatever their skew and outliers; ``"standard"``
                only shifts and stretches them.
        """
        features = _as_list(features)
        layout = Layout(time, _as_list(by), variable, value)
        _check_settings(layout, step, features, scale)
        if time is not None:
            _, layout.clock = read_times(get_column(frame, time))
            layout.step = None if step is None else read_length("step", step, layout.clock)
        categories = _choose_columns(frame, layout, None if columns is None else _as_list(columns))
        if variable is not None:
            layout.unread = [name for name in distinct(frame[variable]) if name not in categories]
        encoder = cls(layout, features, [_Column(name, known) for name, known in categories.items()])

        cells, history = encoder._read(frame, None)
        for place, (column, values) in enumerate(zip(encoder._columns, cells.values, strict=True)):
            if np.isnan(values).all():
                raise ValueError(f'"{column.name}" has no value to fit on; leave it out')
            if column.categories is None:
                column.scales["value"] = Scale.fit(values, scale)
            if history is not None:
                column.gap = history.usual_gap(values)
            if rescaled := [feature for feature in features if feature in _RESCALED and column.labels(feature)]:
                unscaled = _describe(column, place, values, history)
                column.scales |= {feature: Scale.fit(unscaled[feature], scale) for feature in rescaled}
        return encoder

    def encode(self, frame: pd.DataFrame, *, after: Rows | None = None) -> Rows:
        """Return the features of a frame's rows, which may come in any order. What is unknown is 0.

        Args:
            frame: laid out as in training. Rows without a time are left out.
            after: the result for the previous chunk of a live feed, so that the past carries on.
        """
        cells, history = self._read(frame, after)
        features = np.empty((self.width, len(cells.times)), np.float32)
        for place, numbers in enumerate(self._numbers(cells, history)):
            features[place] = np.where(np.isnan(numbers), 0, numbers)
        times = None if self._layout.time is None else torch.tensor(cells.times)
        filled, memory = ~np.isnan(cells.values).all(axis=0), None if history is None else history.memory
        by_row = torch.from_numpy(features).T.contiguous()
        return Rows(cells.frame, by_row, times, self.columns, cells.keys, filled, self._layout.clock, memory)

    def scale(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return a wide frame with its fitted columns of numbers scaled, as for the targets of a forecast."""
        return self._map(frame, Scale.apply)

    def unscale(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The inverse of :meth:`scale`: predictions in the columns' own units."""
        return self._map(frame, Scale.invert)

    def drop_columns(self, features: Tensor, p: float) -> Tensor:
        """Make each column missing from each sample with chance ``p``, to train for it. Takes ``[B, ..., width]``."""
        check_fraction("p", p)
        if features.ndim < 2 or features.shape[-1] != self.width:
            raise ValueError(f"features must be [B, ..., {self.width}], got {list(features.shape)}")
        shape = (len(features), *[1] * (features.ndim - 2), len(self.columns))
        kept = torch.rand(shape, device=features.device) >= p
        return features * kept[..., self._owners.to(features.device)]

    def to_dict(self) -> dict[str, Any]:
        """Return all that was fitted, as plain data for ``json.dump``."""
        columns = [asdict(column) for column in self._columns]
        return {"format": FORMAT, "layout": asdict(self._layout), "features": list(self._features), "columns": columns}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild an encoder from :meth:`to_dict`."""
        if state.get("format") != FORMAT:
            raise ValueError(f"expected an encoder's state of format {FORMAT}, got format {state.get('format')!r}")
        columns = [
            _Column(**saved | {"scales": {feature: Scale(**scale) for feature, scale in saved["scales"].items()}})
            for saved in state["columns"]
        ]
        return cls(Layout(**state["layout"]), list(state["features"]), columns)

    def __repr__(self) -> str:
        return f"Encoder(columns={self.columns}, features={self._features}, width={self.width})"

    def _read(self, frame: pd.DataFrame, after: Rows | None) -> tuple[Cells, History | None]:
        cells = read_cells(frame, self._layout, {column.name: column.categories for column in self._columns})
        if after is not None and (after.features.shape[1], after._clock) != (self.width, self._layout.clock):
            raise ValueError(f"after must come from this encoder, got {after}")
        if set(self._features).isdisjoint(OF_THE_PAST):
            return cells, None
        merged = self._layout.variable is not None or self._layout.step is not None
        return cells, History(cells, None if after is None else after._memory, merged=merged)

    def _numbers(self, cells: Cells, history: History | None) -> Iterator[np.ndarray]:
        """Yield ``[N]`` for each of ``names``."""
        for place, (column, values) in enumerate(zip(self._columns, cells.values, strict=True)):
            described = _describe(column, place, values, history)
            for feature in filter(column.labels, self._features):
                numbers = described[feature]
                if feature in _RESCALED:
                    yield column.scales[feature].apply(numbers)
                elif feature in _ONE_HOT and column.categories is not None:
                    yield from (numbers == code for code in range(len(column.categories)))
                else:
                    yield numbers

    def _map(self, frame: pd.DataFrame, function: Callable[[Scale, np.ndarray], np.ndarray]) -> pd.DataFrame:
        numeric = [column for column in self._columns if column.categories is None]
        if not any(column.name in frame.columns for column in numeric):
            raise ValueError(f"the frame has none of {[column.name for column in numeric]}")
        mapped = frame.copy(deep=False)
        for column in numeric:
            if column.name in frame.columns:
                mapped[column.name] = function(column.scales["value"], read_numbers(get_column(frame, column.name)))
        return mapped


def _describe(column: _Column, place: int, values: np.ndarray, history: History | None) -> dict[str, np.ndarray]:
    """A column's features by name, NaN where unknown. The past is that of the scaled values, which outliers spare."""
    if column.categories is None:
        values = column.scales["value"].apply(values)
    described = {"value": values, "present": ~np.isnan(values)}
    if history is None:
        return described
    trace = history.follow(place, values)
    return described | {
        "last": trace.last,
        "deviation": np.abs(trace.last),
        "freshness": 1 / (1 + trace.age / column.gap),
        "mean": trace.mean,
        "std": trace.std,
        "rate": np.where(trace.readings > 0, trace.readings / (1 + history.elapsed / column.gap), np.nan),
    }


def _as_list(names: Any) -> list[Any]:
    """One name or many, as Python's own types."""
    return [names] if isinstance(names, str) else pd.Index(names).tolist()


def _check_settings(layout: Layout, step: Duration | None, features: list[str], scale: str) -> None:
    known = (*OF_THE_ROW, *OF_THE_PAST)
    if not features or not set(features) <= set(known) or len(set(features)) < len(features):
        raise ValueError(f"features must be some of {list(known)}, each once, got {features}")
    if scale not in ("rank", "standard"):
        raise ValueError(f'scale must be "rank" or "standard", got {scale!r}')
    if (layout.variable is None) != (layout.value is None):
        raise ValueError("a long frame needs both variable and value, and a wide one neither")
    if layout.time is None and (step is not None or not set(features) <= set(OF_THE_ROW)):
        raise ValueError(f"without times there is no step, and the features are at most {list(OF_THE_ROW)}")


def _choose_columns(frame: pd.DataFrame, layout: Layout, names: list[Any] | None) -> dict[Any, list[Any] | None]:
    """Return the categories of each column to read, or None for one that holds numbers."""
    placing = [layout.time, *layout.by]
    if layout.variable is None:
        names = [name for name in frame.columns.tolist() if name not in placing] if names is None else names
        return {name: find_categories(get_column(frame, name)) for name in names}
    variables = get_column(frame, layout.variable)
    if content(variables) not in ("text", "numbers"):
        raise ValueError(
            f'column "{layout.variable}" holds {content(variables)} values; name variables by text or number'
        )
    if names is None:
        names = distinct(variables[get_column(frame, layout.value).notna().to_numpy()])
    if clashes := [name for name in names if name in placing]:
        raise ValueError(f'variable "{clashes[0]}" has the name of the time column or a key; rename one of them')
    return dict.fromkeys(names)
