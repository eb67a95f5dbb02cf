import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import yaml
from runs import light_model, pixel_model, quick_config
from stores import random_store, write_store
from torch import nn

from mmfuse_asd.errors import InputError
from mmfuse_asd.evaluation.evaluate import evaluate
from mmfuse_asd.model import ROAMASD
from mmfuse_asd.model.encoders.base import PretrainedEncoder, register_encoder
from mmfuse_asd.training.calibration import fit_calibration
from mmfuse_asd.training.config import load_config
from mmfuse_asd.training.folder import claim
from mmfuse_asd.training.run import train

HERE = Path(__file__).parent
LIGHT = light_model()


class Stop(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise TimeoutError


@register_encoder("frozen for training tests")
class Frozen(PretrainedEncoder):
    reads, width, source = "landmarks", 3, {}

    def __init__(self, pretrained=True):
        super().__init__()
        self.table = nn.Parameter(torch.arange(3.0), requires_grad=False)

    def forward(self, inputs, mask):
        return inputs.mean(2) * self.table / 255


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return random_store(tmp_path_factory.mktemp("store"), LIGHT.preprocessing)


def last_weights(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)["state_dict"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (pixel_model(), {"precision": "bf16-mixed", "augment": {"swap": 0.3}}),
        (LIGHT, {"contrastive": 1, "calibrate": True, "augment": {"swap": 0.3, "splice": {"seconds": [1, 2]}}}),
    ],
    ids=["pixels", "spliced"],
)
def test_a_run_stopped_mid_epoch_resumes_to_the_same_weights(tmp_path, model, settings):
    store = random_store(tmp_path / "store", model.preprocessing, [5, 7, 9, 12, 12, 16])
    validation = random_store(tmp_path / "validation", model.preprocessing, [9], seed=7)
    config = quick_config(
        store, model, steps=8, batch_frames=50, validate_every=3, validation=validation.folder, **settings
    )
    train(config, tmp_path / "alone")
    for step in (1, 4):
        with pytest.raises(TimeoutError):
            train(config, tmp_path / "stopped", resume=True, callbacks=[Stop(step)])
    train(config.model_copy(update={"workers": 1}), tmp_path / "stopped", resume=True)
    torch.testing.assert_close(last_weights(tmp_path / "stopped"), last_weights(tmp_path / "alone"), rtol=0, atol=0)
    for name in ("model.safetensors", "metrics.csv"):
        assert (tmp_path / "stopped" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def test_the_folder_holds_the_model_with_the_best_validation_map(tmp_path, store, caplog):
    # With the labels inverted, the better the model fits, the worse it validates.
    inverted = {track.video_id: [(track.clip()[0], 1 - track.labels)] for track in store}
    validation, tmp_path = write_store(tmp_path / "inverted", LIGHT.preprocessing, inverted), tmp_path / "run"
    history = train(quick_config(store, LIGHT, validation=validation.folder, validate_every=2, steps=8), tmp_path)
    maps = [row["validation_map"] for row in history]
    assert max(maps) > maps[-1]
    assert evaluate(ROAMASD.from_pretrained(tmp_path), validation).map == max(maps)
    with (tmp_path / "metrics.csv").open() as file:
        assert [float(row["validation_map"]) for row in csv.DictReader(file)] == maps

    harmful = quick_config(store, LIGHT, validation=validation.folder, start_from=str(tmp_path))
    start, end = (row["validation_map"] for row in train(harmful, tmp_path.with_name("tuned")))
    assert end < start == max(maps) == evaluate(ROAMASD.from_pretrained(tmp_path.with_name("tuned")), validation).map
    assert "still those of start_from" in caplog.text


def test_a_run_never_overwrites_another(tmp_path, store):
    config = quick_config(store, LIGHT, steps=2)
    train(config, tmp_path / "run")
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match="holds a run already"):
        train(config, tmp_path / "run")
    with pytest.raises(InputError, match="other settings: seed was 0"):
        train(config.model_copy(update={"seed": 1}), tmp_path / "run", resume=True)
    with claim(tmp_path / "run", config, resume=True), pytest.raises(InputError, match="another run is writing"):
        train(config, tmp_path / "run", resume=True)
    (tmp_path / "run" / ".partial-left-by-a-kill").mkdir()
    train(config, tmp_path / "run", resume=True)
    assert contents(tmp_path / "run") == before

    ROAMASD(LIGHT).save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="is not a run"):
        train(config, tmp_path / "model", resume=True)


def test_a_run_does_not_resume_on_other_data(tmp_path):
    config = quick_config(random_store(tmp_path / "store", LIGHT.preprocessing), LIGHT, steps=1)
    train(config, tmp_path / "run")
    shutil.rmtree(tmp_path / "store")
    random_store(tmp_path / "store", LIGHT.preprocessing, [20])
    with pytest.raises(InputError, match="labelled and speaking frames were"):
        train(config, tmp_path / "run", resume=True)


def test_checkpoints_leave_out_frozen_weights(tmp_path, store):
    model = light_model(mouth={"name": "frozen for training tests"}, synchrony=False)
    config = quick_config(store, model, checkpoint_every=1)
    with pytest.raises(TimeoutError):
        train(config, tmp_path, callbacks=[Stop(2)])
    left_out = set(ROAMASD(model).state_dict()) - set(last_weights(tmp_path))
    assert left_out == {"encoders.mouth.table", "fusion._extra_state"}  # The config holds the fusion's settings.
    assert train(config, tmp_path, resume=True)[-1]["step"] == 6


def test_a_checkpoint_is_never_unpickled_freely(tmp_path, store):
    config = quick_config(store, LIGHT, steps=1)
    train(config, tmp_path)
    path = tmp_path / "checkpoint.pt"
    whole = path.read_bytes()
    torch.save(torch.load(path, weights_only=True) | {"object": Fraction(1, 2)}, path)
    for damaged in (path.read_bytes(), whole[:999]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged, or holds more than tensors"):
            train(config, tmp_path, resume=True)


def test_a_run_of_format_1_resumes(tmp_path):
    run = shutil.copytree(HERE / "run_format_1", tmp_path / "run")
    random_store(tmp_path / "store", LIGHT.preprocessing)
    history = train(load_config(run / "train.yaml", [f"root={tmp_path}"]), run, resume=True)
    assert [row["step"] for row in history] == [2, 4]


@pytest.mark.parametrize("source", ["preset", "start_from"])
def test_a_run_that_began_with_the_small_of_format_1_resumes_as_that_model(tmp_path, source):
    run = shutil.copytree(HERE / "run_format_1", tmp_path / "run")
    random_store(tmp_path / "store", LIGHT.preprocessing)
    # The stored run spells its model out. Here it leaves to the name what has since changed its meaning.
    settings = yaml.safe_load((run / "train.yaml").read_text()) | {source: "small"}
    del (
        settings["model"]["face"],
        settings["model"]["modality_dropout"],
        settings["model"]["preprocessing"]["box_scale"],
    )
    (run / "train.yaml").write_text(yaml.safe_dump(settings))
    for _ in range(2):  # The second time, its checkpoint has today's format.
        history = train(load_config(run / "train.yaml", [f"root={tmp_path}"]), run, resume=True)
        assert [row["step"] for row in history] == [2, 4]
    assert ROAMASD.from_pretrained(run).config.face is None


def test_fine_tuning_starts_from_the_saved_weights(tmp_path, store):
    start = ROAMASD(LIGHT)
    start.calibration.copy_(torch.tensor([3.0, 1.0]))
    start.save_pretrained(tmp_path / "start")
    settings = {"start_from": str(tmp_path / "start"), "learning_rate": 1e-4, "steps": 2, "seed": 5}
    train(quick_config(store, LIGHT, **settings).model_copy(update={"model": {}}), tmp_path / "tuned")
    tuned = ROAMASD.from_pretrained(tmp_path / "tuned")
    change = max((a - b).abs().max() for a, b in zip(tuned.parameters(), start.parameters(), strict=True))
    assert 0 < change < 3e-4
    assert tuned.calibration.tolist() == [3, 1]


def test_an_anchor_bounds_how_far_the_weights_stray(tmp_path, store):
    start = ROAMASD(LIGHT)
    start.save_pretrained(tmp_path / "start")
    changes = []
    for anchor in (0, 50):
        train(
            quick_config(store, LIGHT, start_from=str(tmp_path / "start"), anchor=anchor, steps=12),
            tmp_path / f"{anchor}",
        )
        tuned = ROAMASD.from_pretrained(tmp_path / f"{anchor}")
        changes.append(max((a - b).abs().max() for a, b in zip(tuned.parameters(), start.parameters(), strict=True)))
    assert changes[0] > 2 / 50 and 0 < changes[1] < 1 / 50


def test_a_diverged_run_stops_and_saves_nothing(tmp_path, store):
    with pytest.raises(InputError, match="not finite"):
        train(quick_config(store, LIGHT, learning_rate=1e30), tmp_path)
    assert set(contents(tmp_path)) == {"train.yaml"}


def test_a_bad_noise_file_is_named_from_inside_a_worker(tmp_path, store):
    (tmp_path / "bad.wav").write_text("not a sound")
    with pytest.raises(InputError, match=r"^\S*bad\.wav"):
        train(quick_config(store, LIGHT, workers=1, augment={"noise": tmp_path, "noise_chance": 1}), tmp_path / "run")


def test_calibration_undoes_a_distortion_whatever_the_class_sizes():
    rng = np.random.default_rng(0)
    labels = (rng.random(50_000) < 0.2).astype(int)
    odds = 2 * rng.normal(2 * labels - 1)  # The true log-odds when both classes weigh the same.
    assert fit_calibration(labels, 1 / (1 + np.exp(1 - odds / 1.5))) == pytest.approx((1.5, 1.5), abs=0.08)


def test_two_ranks_that_drop_different_streams_stay_equal_and_resume_after_a_kill(tmp_path):
    model = pixel_model(modality_dropout={"audio": 0.4, "face": 0.4, "mouth": 0.4})
    store = random_store(tmp_path / "store", model.preprocessing, [4, 5, 6, 7, 8])
    validation = random_store(tmp_path / "validation", model.preprocessing, [9], seed=7)
    config = quick_config(store, model, devices=2, batch_clips=1, validate_every=2, validation=validation.folder)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))

    def launch(*arguments):
        command = [sys.executable, HERE / "two_ranks.py", tmp_path, *arguments]
        return subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, start_new_session=True, timeout=300)

    assert launch("kill").returncode == -signal.SIGKILL
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert len(first["streams"]) == 6 and first["streams"] != second["streams"]
    assert first["weights"] == second["weights"]
    assert launch().returncode == 0
    torch.testing.assert_close(last_weights(tmp_path / "killed"), last_weights(tmp_path / "alone"), rtol=0, atol=0)
    assert (tmp_path / "killed" / "metrics.csv").read_text() == (tmp_path / "alone" / "metrics.csv").read_text()
