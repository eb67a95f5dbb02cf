import json

import numpy as np
import pandas as pd
from typer.testing import CliRunner

from mmfuse_asd.cli import app

UNSEEN = ["s2/swwp2s", "s10/bbab8n"]
SETTINGS = """
preset: small
train: train
steps: 60
batch_frames: 600
learning_rate: 3e-3
warmup_steps: 10
precision: 32-true
accelerator: cpu
workers: 0
"""


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_a_model_trained_on_one_speaker_finds_the_speech_of_others(data_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grid = data_dir / "grid"
    speech = pd.read_csv(grid / "words.csv").groupby("clip").agg({"start": "min", "end": "max"})
    seen = [clip for clip in speech.index if clip.startswith("s1/")][::50]
    for name, clips in {"train": seen, "unseen": UNSEEN}.items():
        rows = [f"{c},,,not speaking\n{c},{speech.start[c]},{speech.end[c]},speaking\n" for c in clips]
        (tmp_path / f"{name}.csv").write_text("video_id,start,end,label\n" + "".join(rows))
        run("prepare", f"{name}.csv", "--videos", grid, "--out", name, "--model", "small", "--workers", 1)
    (tmp_path / "train.yaml").write_text(SETTINGS)
    run("train", "train.yaml", "--out", "model")

    run("evaluate", "unseen", "--model", "model", "--out", "figures")
    (scores,) = json.loads((tmp_path / "figures/scores.json").read_text())["results"]
    assert scores["rows"] == 150
    assert scores["map"] > 0.9  # Chance is the share of speaking rows, about a half.
    assert scores["balanced_accuracy"] > 0.8

    run("detect", grid / f"{UNSEEN[0]}.mp4", "--model", "model", "--out", "found")
    (track,) = json.loads((tmp_path / "found/swwp2s.json").read_text())["tracks"]
    times, (start, end) = np.array(track["times"]), speech.loc[UNSEEN[0]]
    assert np.mean((np.array(track["speaking"]) >= 0.5) == ((start <= times) & (times < end))) > 0.8
