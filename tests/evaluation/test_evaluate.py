import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from stores import random_clip, random_store, write_store
from tiny import tiny_model
from typer.testing import CliRunner

from mmfuse_asd.cli import app
from mmfuse_asd.data.ava import COLUMNS
from mmfuse_asd.data.store import Store
from mmfuse_asd.data.writer import VideoWriter
from mmfuse_asd.errors import InputError
from mmfuse_asd.evaluation.evaluate import evaluate, predict
from mmfuse_asd.evaluation.metrics import average_precision
from mmfuse_asd.evaluation.scores import score
from mmfuse_asd.scoring import score_clips


def light_model(seed=0):
    return tiny_model(face=None, mouth="landmarks", seed=seed)


def test_the_figure_pools_the_labelled_rows_as_detection_scores_them(tmp_path):
    model = light_model()
    rule, rng = model.config.preprocessing, np.random.default_rng(0)
    faces = [(random_clip(rule, frames, start=7, seed=frames), rng.integers(-1, 2, frames)) for frames in (400, 1, 30)]
    scores = evaluate(model, write_store(tmp_path, rule, {"a": faces[:2], "b": faces[2:]}))
    labels = np.concatenate([labels for _, labels in faces])
    expected = np.concatenate(score_clips(model, [clip for clip, _ in faces]))
    assert scores.map == average_precision(labels[labels >= 0], expected[labels >= 0])
    assert scores.rows == (labels >= 0).sum()


def test_a_store_that_lacks_videos_gives_no_figure_unless_allowed(tmp_path):
    model = light_model()
    store = random_store(tmp_path, model.config.preprocessing)
    VideoWriter(tmp_path, "video1", store.preprocessing).finish("test", "it has vanished")
    with pytest.raises(InputError, match=r"video1 \(it has vanished\).*--allow-missing"):
        evaluate(model, Store(tmp_path))
    scores = evaluate(model, Store(tmp_path), allow_missing=True)
    assert (scores.missing, scores.rows) == (("video1",), 30 + 41 + 26)


def test_one_class_and_a_store_for_another_model_are_errors(tmp_path):
    model = light_model()
    rule = model.config.preprocessing
    with pytest.raises(InputError, match="both classes"):
        evaluate(model, write_store(tmp_path / "a", rule, {"v": [(random_clip(rule, 3), [1, 1, -1])]}))
    with pytest.raises(InputError, match="frame_rate"):
        evaluate(model, random_store(tmp_path / "b", replace(rule, frame_rate=10)))


def test_the_command_crosses_models_with_stores_and_its_predictions_score_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {"[red]a": light_model(0), "b": light_model(1)}
    stores = {name: random_store(name, models["b"].config.preprocessing, seed=len(name)) for name in ("x", "yy")}
    for name, model in models.items():
        model.save_pretrained(name)
    command = ["evaluate", *stores, "--model", "[red]a", "--model", "b", "--out", "out"]
    printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    table = [line.replace("|", " ").split() for line in printed.splitlines()[-2:]]
    assert table == [
        [name, *(f"{100 * evaluate(model, store).map:.2f}" for store in stores.values())]
        for name, model in models.items()
    ]
    record = json.loads((tmp_path / "out/scores.json").read_text())["results"][-1]
    predict(models["b"], stores["yy"])[COLUMNS].to_csv("truth.csv", index=False)
    assert score("truth.csv", tmp_path / "out" / record["predictions"]).map == record["map"]
    assert "not empty" in str(CliRunner().invoke(app, command).exception)


def test_two_ranks_give_the_figure_and_the_predictions_of_one(tmp_path):
    model = light_model()
    model.save_pretrained(tmp_path / "model")
    # Three groups of tracks, so that one rank has more than the other.
    random_store(tmp_path / "store", model.config.preprocessing, [2600, 2500, 90, 5000, 40, 70])
    command = ["evaluate", str(tmp_path / "store"), "--model", str(tmp_path / "model"), "--device", "cpu", "--out"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    two = subprocess.run(
        [*launcher, "--nproc-per-node=2", "-m", "mmfuse_asd.cli", *command, tmp_path / "two"],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    # The number of threads can change a sum's last bit.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    one = CliRunner().invoke(app, [*command, str(tmp_path / "one")])
    torch.set_num_threads(threads)
    assert two.stdout.count(one.stdout) == 1
    for name in ("scores.json", "predictions-1.csv"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()
