"""The PhysioNet benchmark, on a small generated archive."""

import importlib
import io
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

pytest.importorskip("sklearn")
STAYS = np.arange(1000, 1300)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def folder(tmp_path):
    """Those who die have a lower GCS and more lactate. The last stay has no readings."""
    random = np.random.default_rng(0)
    died = random.random(len(STAYS)) < 0.3
    with tarfile.open(tmp_path / "set-a.tar.gz", "w:gz") as archive:
        for stay, ill in zip(STAYS, died, strict=True):
            fixed = {"RecordID": stay, "Age": 20 + stay % 70, "Gender": stay % 2, "Height": 170, "ICUType": stay % 4}
            lines = ["Time,Parameter,Value", *(f"00:00,{name},{value}" for name, value in fixed.items())]
            lines += ["00:00,Weight,-1", "00:00,,3"]
            for hour in np.sort(random.choice(48, 8 * (stay != STAYS[-1]), replace=False)):
                means = {"GCS": 12 - 2 * ill, "Lactate": 5 + 2 * ill, "HR": 80}
                lines += [f"{hour:02}:30,{name},{random.normal(mean):.2f}" for name, mean in means.items()]
            text, member = "\n".join(lines).encode(), tarfile.TarInfo(f"set-a/{stay}.txt")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    outcomes = pd.DataFrame({"RecordID": STAYS, "In-hospital_death": died.astype(int)})
    outcomes[::-1].to_csv(tmp_path / "Outcomes-a.txt", index=False)
    parts = np.resize(["train", "train", "val", "test"], len(STAYS))
    splits = pd.DataFrame({"RecordID": STAYS, "first": parts, "second": parts[::-1]})
    splits.to_csv(tmp_path / "splits.csv", index=False)
    return tmp_path


def test_both_methods_learn_on_every_split(folder, load, monkeypatch, capsys):
    monkeypatch.setitem(load("physionet_trees").SETTINGS, "max_iter", 10)
    monkeypatch.setattr(load("physionet"), "DRAWS", 1)
    monkeypatch.setattr(sys, "argv", ["physionet", str(folder), "--size", "1"])
    load("physionet").main()
    report = capsys.readouterr().out
    assert re.findall(r"^(\w+): \d+ s", report, re.MULTILINE) == ["first", "second"]
    assert min(map(float, re.search(r"\nfusion (\d\.\d{3}) trees (\d\.\d{3})\n$", report).groups())) > 0.9
    # The readings are noise around a level, which the last value follows.
    ours, carried = map(float, re.findall(r"(?:forecast +fusion|last value) +(\S+)", report)[-2:])
    assert ours < carried


def test_a_forecast_is_of_the_coming_hours_and_reads_none_of_them(folder, load):
    records, fusion = load("physionet_data").read_records(folder), load("physionet_model")
    assert set(records.readings.variable) == {"GCS", "Lactate", "HR"}
    tables, hours = fusion.Tables(records), records.readings.time / pd.Timedelta("1h")
    model, noon = fusion.Model(tables, fusion.COURSE), 5  # the sixth query is at 12 h
    whole, cut = (tables.encode(records._replace(readings=records.readings[hours <= end])) for end in (48, 12))
    forecasts = [model(stays)[1] for stays in (whole, cut)]
    torch.testing.assert_close(*(forecast[:, : noon + 1] for forecast in forecasts))
    assert not torch.allclose(*(forecast[:, noon + 1] for forecast in forecasts), atol=1e-3)
    measured = np.isin(STAYS, records.readings.stay[(hours > 12) & (hours <= 18)])
    assert whole.labels[:, noon, 1].isfinite().tolist() == measured.tolist()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("splits.csv", "RecordID", "Stay", "its column RecordID"),
        ("splits.csv", "1001,", "1000,", "lists a stay twice"),
        ("splits.csv", "1001,", "7,", "stay 7, which is in no archive"),
        ("splits.csv", "1000,train", "1000,tset", "must have the parts"),
        ("Outcomes-a.txt", "1001,", "7,", "a record or an outcome, but not both"),
        ("Outcomes-a.txt", ",1\n", ",2\n", "In-hospital_death of 0 and 1"),
    ],
)
def test_a_bad_file_is_refused(folder, load, monkeypatch, capsys, name, old, new, message):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    monkeypatch.setattr(sys, "argv", ["physionet", str(folder)])
    with pytest.raises(SystemExit):
        load("physionet").main()
    assert message in capsys.readouterr().err


def test_splits_from_a_spreadsheet_are_the_same(folder, load):
    path, data = folder / "splits.csv", load("physionet_data")
    clean = data.read_splits(path, STAYS)
    path.write_text(path.read_text().upper().replace(",", "; ").replace("\n", ";\r\n"), "utf-8-sig")
    pd.testing.assert_frame_equal(data.read_splits(path, STAYS), clean)


def test_half_an_archive_is_refused(folder, load):
    path = folder / "set-a.tar.gz"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match="cut short"):
        load("physionet_data").read_records(folder)
