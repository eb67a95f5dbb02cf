"""Every entry point of the detector on a pretended GPU gives what it gives on the CPU."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from devices import pretend
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from media import drifting, noise, write_video
from runs import light_model, pixel_model, quick_config
from stores import random_store
from tiny import MOUTH, WHISPER, random_clip, tiny_model
from typer.testing import CliRunner

from mmfuse_asd import ROAMASD, Result, SpeakerDetector
from mmfuse_asd.cli import app
from mmfuse_asd.evaluation.evaluate import evaluate, predict
from mmfuse_asd.evaluation.robustness import PROTOCOL, robustness
from mmfuse_asd.model import collate, to_device
from mmfuse_asd.scoring import score_clips
from mmfuse_asd.training.run import train

pytestmark = pytest.mark.parametrize("device", ["cuda", "mps"])
MODELS = {
    "light": lambda: ROAMASD(light_model(), pretrained=False).eval(),
    "paper": lambda: tiny_model(audio=WHISPER | {"pad": False}, mouth=MOUTH, head_positions=True),
}


@contextmanager
def machine(device):
    """A pretended device, on which something must have run by the end."""
    with pretend(device) as rules, mock.patch("torch.cuda.get_device_capability", lambda _: (7, 5)):
        yield
    assert any("mm" in name for name in rules.operations)


@pytest.mark.parametrize("name", MODELS)
def test_the_model(device, name, tmp_path):
    model = MODELS[name]()
    # Float32 would not tell such frames apart.
    clips = [random_clip(12, start=1.7e9), random_clip(9, start=1.7e9, seed=1)]
    batch = collate([*clips, replace(clips[0], landmarks=None, mouth=None)], model.config, share_audio=True)
    bare = {key: value[:1] for key, value in batch.items() if key in ("face", "mouth", "waveform")}
    bare |= {"times": torch.arange(12, dtype=torch.float64)[None] / 25, "waveform": bare["waveform"].double()}
    expected, expected_bare, scores = model.predict(**batch), model.predict(**bare), score_clips(model, clips)
    with machine(device):
        model.to(device)
        torch.testing.assert_close(model.predict(**batch).cpu(), expected)
        torch.testing.assert_close(model.predict(**bare).cpu(), expected_bare)
        np.testing.assert_allclose(np.concatenate(score_clips(model, clips)), np.concatenate(scores), atol=1e-5)
        model.train()(**to_device(batch, device)).square().sum().backward()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
        model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size


def test_detect(device, tmp_path):
    video = write_video(tmp_path / "a.mkv", drifting(1), sound=noise(1))
    expected = SpeakerDetector.from_pretrained(device="cpu")(video).tracks[0].speaking
    with machine(device):
        done = CliRunner().invoke(app, ["detect", str(video), "--out", str(tmp_path), "--device", device])
        assert done.exit_code == 0, done.exception
    np.testing.assert_allclose(Result.load(tmp_path / "a.json").tracks[0].speaking, expected, atol=1e-5)


def test_live(device):
    def scores(detector):
        with detector.live(0.1) as session:
            session.push_audio(noise(0.4), 0.0, rate=16000)
            frames = [frame for n, rgb in enumerate(drifting(0.4)) for frame in session.push_frame(rgb, n / 25)]
            return [frame.faces[0].speaking for frame in frames + session.flush()]

    expected = scores(SpeakerDetector.from_pretrained(device="cpu"))
    with machine(device):
        np.testing.assert_allclose(scores(SpeakerDetector.from_pretrained(device=device)), expected, atol=1e-5)


def test_evaluation(device, tmp_path):
    model = MODELS["light"]()
    store = random_store(tmp_path, model.config.preprocessing, lengths=(30, 20))
    rows, figures = predict(model, store), evaluate(model, store)
    with mock.patch("mmfuse_asd.evaluation.robustness.PROTOCOL", PROTOCOL[::8]):
        table = robustness(model, store)
        with machine(device):
            model.to(device)
            pd.testing.assert_frame_equal(predict(model, store), rows, atol=1e-5)
            assert evaluate(model, store).map == pytest.approx(figures.map)
            pd.testing.assert_frame_equal(robustness(model, store), table)


class Pretended(CPUAccelerator):
    """Lightning's own accelerators would ask the driver."""

    def setup_device(self, device):
        pass


@pytest.mark.parametrize("settings", [light_model, pixel_model])
def test_training_steps(device, settings, tmp_path):
    model = settings(dropout=0.0, audio_dropout=0.0, mouth_dropout=0.0)
    store = random_store(tmp_path / "store", model.preprocessing, lengths=(30, 28))
    held_out = random_store(tmp_path / "held-out", model.preprocessing, lengths=(20,), seed=9)
    config = quick_config(
        store, model, steps=2, log_every=1, validation=held_out.folder, calibrate=True, contrastive=1.0
    )
    expected = train(config, tmp_path / "cpu")
    trainer = lightning.Trainer

    def on_device(**options):
        strategy = SingleDeviceStrategy(f"{device}:0", Pretended())
        return trainer(**options | {"accelerator": "auto", "strategy": strategy})

    with machine(device), mock.patch("lightning.Trainer", on_device):
        history = train(config, tmp_path / device)
    assert history == [pytest.approx(row, rel=1e-3) for row in expected]
