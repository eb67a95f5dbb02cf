"""CSV files as people save them, read into columns that remember their line."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mmfuse_asd.data.store import UNLABELLED
from mmfuse_asd.errors import InputError

# Speech that cannot be heard is a negative in the official metric.
_LABELS = {
    **dict.fromkeys(["speaking_audible", "speaking_and_audible", "speaking", "1"], 1),
    **dict.fromkeys(["not_speaking", "0", "speaking_not_audible", "speaking_but_not_audible", "2"], 0),
}
_TEXT_COLUMNS = ("video_id", "entity_id", "label")
_SEPARATORS = ";\t,"  # The comma comes last: it may be a decimal mark.
_MAX_TITLE_LINES = 50
_HEAD = 100_000


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def files_in(path: Path, suffix: str) -> list[Path]:
    """Return ``path`` itself or, for a folder, its files that end in ``suffix``."""
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == suffix and not file.name.startswith("."))
    if not files:
        raise InputError(f"{path} holds no {suffix} file")
    return files


def plain_name(cell: str) -> str:
    """Return a column name or a label in the one spelling that is compared."""
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


class Table:
    """The rows of one CSV file, indexed by line number.

    Args:
        path: The file.
        positions: The column names of a file that has no header.
    """

    def __init__(self, path: Path, positions: Sequence[str]) -> None:
        self.path = path
        text = read_text(path)
        skip, separator, names = self._layout(text, positions)
        # Only for speed: a column in the other style is left as text, which `numbers` reads too.
        decimal = "," if separator != "," and re.search(r"\d,\d", text[:_HEAD]) else "."
        try:
            with warnings.catch_warnings():
                warnings.simplefilter(
                    "error", pd.errors.ParserWarning
                )  # Its only sign of a first row that is too long.
                cells = pd.read_csv(
                    io.BytesIO(text.encode()),
                    sep=separator,
                    decimal=decimal,
                    names=names,
                    index_col=False,
                    skiprows=skip,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    dtype=dict.fromkeys(_TEXT_COLUMNS, object),
                    keep_default_na=False,
                    na_values=[""],
                    low_memory=False,
                )
        except pd.errors.ParserWarning as error:
            raise InputError(f"{path}, line {skip + 1}: more cells than the header has names") from error
        except pd.errors.ParserError as error:
            raise InputError(f"{path}: {str(error).split('error: ')[-1].strip()}") from error
        cells.index += skip + 1
        self.cells = cells.dropna(how="all")
        # Joining files leaves their headers in the middle.
        self.cells = self.cells[self._map("video_id", plain_name) != "video_id"]

    def _layout(self, text: str, positions: Sequence[str]) -> tuple[int, str, list[str]]:
        """Return the number of lines above the data, the separator and the column names."""
        if not text:  # What detect writes for a video without faces.
            return 0, ",", list(positions)
        readings = (
            (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            for number, line in enumerate(text[:_HEAD].split("\n")[:_MAX_TITLE_LINES])
            for separator in _SEPARATORS
        )
        for number, separator, cells in readings:
            spare = [f"column {index + 1}" for index in range(len(cells))]
            names = [plain_name(cell) or other for cell, other in zip(cells, spare, strict=True)]
            if "video_id" in names and len(names) > 1:
                if repeated := [name for name in names if names.count(name) > 1]:
                    raise InputError(f"{self.path}, line {number + 1}: two columns are named {repeated[0]}")
                return number + 1, separator, names
            # One number is enough, so that a damaged first row is reported and not passed over as a title.
            if len(cells) >= len(positions) - 3 and any(np.isfinite(_number(cell)) for cell in cells):
                return number, separator, [*positions, *spare[len(positions) :]][: len(cells)]
        raise InputError(
            f"{self.path} has no header that names video_id, and no rows of {', '.join(positions[:3])}, ..."
        )

    def __contains__(self, name: str) -> bool:
        return name in self.cells.columns

    def require(self, *names: str) -> None:
        """Raise unless the file has all of these columns."""
        if missing := [name for name in names if name not in self]:
            raise InputError(f"{self.path} has no column {', '.join(missing)}; it has {', '.join(self.cells.columns)}")

    def reject(self, bad: np.ndarray, problem: str, *names: str) -> None:
        """Raise for the first row that ``bad`` marks, showing its cells in the columns ``names``."""
        if bad.any():
            line = self.cells.index[bad.argmax()]
            shown = ", ".join(f"{name} = {self.cells.at[line, name]}" for name in names)
            raise InputError(f"{self.path}, line {line}: {problem}" + (f" ({shown})" if shown else ""))

    def _map(self, name: str, convert: Callable[[str], object]) -> np.ndarray:
        """Convert each distinct cell once, which is what makes a million rows quick."""
        codes, distinct = pd.factorize(self.cells[name])
        return np.array([convert(str(cell)) for cell in [*distinct, ""]], dtype=object)[codes]

    def text(self, name: str) -> np.ndarray:
        """Return a column of names, none of them empty."""
        # An apostrophe before a formula's first character only keeps spreadsheets from running it.
        values = self._map(name, lambda cell: re.sub(r"^'(?=\s*[=+@-])", "", cell.strip()))
        self.reject(values == "", f"{name} is empty")
        return values

    def numbers(self, name: str, empty: float | None = None) -> np.ndarray:
        """Return a column of finite numbers. Empty cells become ``empty``, or are an error without it."""
        column = self.cells[name]
        blank = column.isna().to_numpy()
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(np.float64)
        else:
            values = np.array([_number(str(cell)) for cell in column.to_numpy(object)], np.float64)
        self.reject(~np.isfinite(values) & ~blank, "not a number", name)
        if empty is None:
            self.reject(blank, f"{name} is empty")
            return values
        return np.where(blank, empty, values)

    def labels(self) -> np.ndarray:
        """Return 1 for audible speech and 0 for the rest."""
        self.text("label")
        values = self._map("label", lambda cell: _LABELS.get(plain_name(cell), UNLABELLED)).astype(np.int8)
        self.reject(values < 0, "unknown label; use SPEAKING_AUDIBLE, SPEAKING_NOT_AUDIBLE or NOT_SPEAKING", "label")
        return values


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan
