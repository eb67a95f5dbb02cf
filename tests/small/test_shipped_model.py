"""The shipped weights, held to the figures that the model card promises."""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mmfuse_asd import ROAMASD
from mmfuse_asd.model import ModelConfig
from mmfuse_asd.model.storage import find_model
from mmfuse_asd.scoring import score_clips
from mmfuse_asd.video import read_audio, read_tracks


@pytest.fixture(scope="module")
def measure():
    folder = str(Path(__file__).parents[2] / "recipes" / "small")
    sys.path.insert(0, folder)
    import measure

    yield measure
    sys.path.remove(folder)


def test_the_weights_are_the_small_preset_and_fit_the_wheel():
    assert ROAMASD.from_pretrained("small").config == ModelConfig.preset("small")
    assert sum(path.stat().st_size for path in find_model("small").iterdir()) < 5e6


def test_the_voice_test(measure, data_dir, tmp_path):
    figures = measure.voice_test(data_dir, tmp_path, "small", ("own voice", "other voice"))
    assert figures["AUC"] >= 0.95
    assert figures["own voice"] >= 0.80
    assert figures["other voice"] <= 0.10


def test_the_scene_test(measure, data_dir, tmp_path):
    figures = measure.scene_test(data_dir, tmp_path, "small")
    assert figures["AUC"] >= 0.95
    assert figures["balanced accuracy"] == pytest.approx(0.879, abs=0.01)  # As the model card reports it.
    with (tmp_path / "scenes" / "panel.csv").open(newline="") as file:
        photograph = [float(score) for *_, name, score in csv.reader(file) if name == "panel:5"]
    assert max(photograph) < 0.5


@pytest.mark.parametrize("name", ["h02", "h18", "h30"])
def test_an_unseen_speaker_needs_a_voice_and_moving_lips_in_view(data_dir, name):
    model = ROAMASD.from_pretrained("small")
    (track,) = read_tracks(data_dir / "hdtf" / name / "1.mp4", model.config.preprocessing)
    clip = track.clip
    music = [read_audio(path) for path in sorted((data_dir / "noise" / "music").glob("*.ogg"))]
    silence, *over_music = (replace(clip, audio=np.resize(a, len(clip.audio))) for a in [clip.audio * 0, *music])
    photograph = replace(clip, landmarks=clip.landmarks[[40] * len(clip)])
    own, *never = score_clips(model, [clip, silence, photograph, replace(clip, landmarks=None)])
    assert (own >= 0.5).mean() > 0.8
    assert np.max(never) < 0.5
    # Music sometimes passes for a voice: the model card reports 3% of the frames.
    assert np.mean(np.array(score_clips(model, over_music)) >= 0.5) < 0.05
