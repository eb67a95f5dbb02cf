"""One real clip in the forms that users' videos come in, through the trained `small` model."""

import shutil
import subprocess

import numpy as np
import pytest

from mmfuse_asd import InputError, SpeakerDetector

# For each file: its frames that show the face, and what a note must say.
PARTLY = {
    "no-audio.mp4": (75, "no audio"),
    "audio-ends-early.mp4": (75, "no audio from 1.2 s on"),
    "five-frames.mp4": (5, "only 0.2 s"),
    "black-frames.mp4": (67, "blank from 1.2 to 1.5 s"),
    "cut-short.mkv": (None, "though the file states"),
}
# The hardest cases, which have a test of their own.
SENSITIVE = ("15fps.mp4", "60fps.mp4")


@pytest.fixture(scope="module")
def cases(data_dir, tmp_path_factory):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run(["bash", data_dir.parent / "make-media-cases", folder], check=True, stdin=subprocess.DEVNULL)
    return folder


def frame_count(path):
    command = ["ffprobe", "-v", "quiet", "-count_frames", "-select_streams", "v", "-of", "default=nw=1:nk=1"]
    return int(subprocess.check_output([*command, "-show_entries", "stream=nb_read_frames", path]))


@pytest.fixture(scope="module")
def detector():
    return SpeakerDetector.from_pretrained("small", device="cpu")


def assert_same_scores(track, reference, name):
    # Some containers start the picture a few milliseconds in.
    expected = np.interp(track.times - track.times[0], reference.times, reference.speaking)
    assert abs(track.speaking - expected).mean() < 0.05, name
    assert ((track.speaking >= 0.5) == (expected >= 0.5)).mean() > 0.95, name


@pytest.mark.parametrize("name", SENSITIVE)
def test_scores_survive_lossy_conversion_to_another_rate(cases, detector, name):
    assert_same_scores(detector(cases / "same" / name).tracks[0], detector(cases / "reference.mp4").tracks[0], name)


def test_scores_survive_lossless_conversion_to_another_rate(cases, detector, tmp_path):
    options = ["-vf", "fps=60", "-crf", "0", "-c:a", "copy"]
    subprocess.run(
        ["ffmpeg", "-nostdin", "-v", "error", "-i", cases / "reference.mp4", *options, tmp_path / "a.mp4"], check=True
    )
    assert_same_scores(detector(tmp_path / "a.mp4").tracks[0], detector(cases / "reference.mp4").tracks[0], "lossless")


def test_every_case_gets_its_result(cases, detector):
    (reference,) = detector(cases / "reference.mp4").tracks
    assert 0.3 < (reference.speaking >= 0.5).mean() < 0.8, "the clip has speech between two pauses"
    same = sorted((cases / "same").iterdir())
    assert len(same) >= 12
    for path in same:
        (track,) = detector(path).tracks
        assert len(track.times) == frame_count(path), path.name
        np.testing.assert_allclose(track.turns, reference.turns, atol=0.25, err_msg=path.name)
        if path.name not in SENSITIVE:
            assert_same_scores(track, reference, path.name)
        np.testing.assert_allclose(track.boxes.mean(0), reference.boxes.mean(0), atol=0.005, err_msg=path.name)
    for path in (cases / "partly").iterdir():
        frames, note = PARTLY[path.name]
        result = detector(path)
        assert sum(len(track.times) for track in result.tracks) == (frames or frame_count(path)), path.name
        assert any(note in text for text in result.notes), path.name
    for path in (cases / "refuse").iterdir():
        with pytest.raises(InputError, match=path.name):
            detector(path)
