"""Read the PhysioNet/CinC Challenge 2012 (Silva et al., 2012) as PhysioNet publishes it."""

import csv
import io
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

DESCRIPTORS = ["Age", "Gender", "Height", "ICUType"]
PARTS = ["train", "val", "test"]
END = pd.Timedelta("48h")  # of every record


class Records(NamedTuple):
    readings: pd.DataFrame  # long: stay, time, variable, value
    stays: pd.DataFrame  # a row for each, sorted: stay, the descriptors, died

    def of(self, stays: Iterable[int]) -> Self:
        return self._make(frame[frame.stay.isin(stays)] for frame in self)

    def without(self, variables: Iterable[str]) -> Self:
        return self._replace(readings=self.readings[~self.readings.variable.isin(variables)])


def read_records(folder: Path) -> Records:
    """Read ``set-*.tar.gz`` and ``Outcomes-*.txt``."""
    archives = sorted(folder.glob("set-*.tar.gz"))
    if not archives:
        raise ValueError(f"{folder} holds no set-*.tar.gz")
    readings = pd.concat(map(_read_archive, archives), ignore_index=True).astype({"variable": "category"})
    names = [path.name.replace("set-", "Outcomes-").replace(".tar.gz", ".txt") for path in archives]
    died = pd.concat(_read_outcomes(folder / name) for name in names)
    if len(odd := died.index.symmetric_difference(readings.stay.unique())):
        raise ValueError(f"stay {odd[0]} has a record or an outcome, but not both")

    # -1 stands for a missing value, and some rows name no variable.
    readings = readings[(readings.value != -1) & readings.variable.notna() & (readings.variable != "RecordID")]
    fixed = readings.variable.isin(DESCRIPTORS)
    stays = (
        readings[fixed]
        .pivot_table("value", "stay", "variable")
        .reindex(index=died.index.sort_values(), columns=DESCRIPTORS)
    )
    stays = stays.astype({"ICUType": "category"}).assign(died=died).rename_axis(index="stay", columns=None)
    return Records(readings[~fixed], stays.reset_index())


def read_splits(path: Path, stays: pd.Series) -> pd.DataFrame:
    """Return a column for each split, which names each stay's part."""
    splits = _read_table(path)
    if splits.empty:
        raise ValueError(f"{path} has no split; each column after RecordID is one")
    for name, parts in splits.items():
        if set(parts) != set(PARTS):
            raise ValueError(f"{name} in {path} must have the parts {PARTS}, got {parts.unique().tolist()[:6]}")
    if len(unknown := splits.index.difference(stays)):
        raise ValueError(f"{path} lists stay {unknown[0]}, which is in no archive")
    return splits


def _read_outcomes(path: Path) -> pd.Series:
    died = _read_table(path).get("in-hospital_death")
    if died is None or not pd.to_numeric(died, errors="coerce").isin([0, 1]).all():
        raise ValueError(f"{path} must have a column In-hospital_death of 0 and 1")
    return pd.to_numeric(died).astype(bool)


def _read_table(path: Path) -> pd.DataFrame:
    """Return the cells as text in lower case, by RecordID."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, index_col=False)
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{path} is not a table in UTF-8 that starts with its header: {error}") from None
    table = table.dropna(how="all").rename(columns=lambda name: name.strip().lower())
    table = table.drop(columns=[name for name in table if name.startswith("unnamed: ") and table[name].isna().all()])
    table = table.map(lambda cell: cell.strip().lower(), na_action="ignore")
    if "recordid" not in table or table.empty or pd.to_numeric(table.recordid, errors="coerce").isna().any():
        raise ValueError(f"{path} must start with its header, and have a number in every row of its column RecordID")
    table.index = pd.to_numeric(table.pop("recordid")).astype(int)
    if table.index.has_duplicates:
        raise ValueError(f"{path} lists a stay twice")
    return table


def _read_archive(path: Path) -> pd.DataFrame:
    try:
        records = dict(_read_lines(path))
    except (tarfile.TarError, EOFError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    # One call for all records: a call for each would take ten times as long.
    text = b"\n".join(line for lines in records.values() for line in lines)
    types = {"time": "category", "variable": "category", "value": float}
    readings = pd.read_csv(io.BytesIO(text), names=list(types), dtype=types, index_col=False)
    moments = pd.to_timedelta(readings.time.cat.categories + ":00")  # hours and minutes since admission
    stays = np.repeat(list(records), [len(lines) for lines in records.values()])
    return readings.assign(time=moments.take(readings.time.cat.codes, fill_value=pd.NaT), stay=stays)


def _read_lines(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and Path(member.name).stem.isdigit():
                lines = archive.extractfile(member).read().split()
                if lines[:1] != [b"Time,Parameter,Value"]:
                    raise ValueError(f"{member.name} in {path} does not start with Time,Parameter,Value")
                yield int(Path(member.name).stem), lines[1:]
