from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import LIGHT, light_model
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial.transform import Rotation
from tiny import random_clip

from mmfuse import Stream
from mmfuse_asd.model import ROAMASD, collate
from mmfuse_asd.model.encoders.flow import Flow
from mmfuse_asd.model.light import MotionEncoder
from mmfuse_asd.model.memo import Memo
from mmfuse_asd.model.synchrony import MAX_LAG, Synchrony, contrastive_loss


@pytest.fixture(scope="module")
def model():
    return ROAMASD.from_pretrained("small")


def logits(model, *clips):
    with torch.no_grad():
        return model(**collate(clips, model.config))[0, : len(clips[0])]


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=2e-3, rtol=0)


@pytest.mark.parametrize("gain", [1e-3, 8])
def test_the_level_of_the_sound_does_not_matter(model, gain):
    clip = random_clip(40)
    clip.audio *= np.abs(np.sin(np.arange(len(clip.audio)) / 1500), dtype=np.float32)
    assert_same(logits(model, replace(clip, audio=clip.audio * gain)), logits(model, clip))
    assert not torch.allclose(
        logits(model, replace(clip, audio=np.roll(clip.audio, 2000))), logits(model, clip), atol=0.01
    )


@given(seed=st.integers(0, 999))
def test_position_size_and_pose_of_the_head_do_not_matter(model, seed):
    clip, rng = random_clip(20), np.random.default_rng(seed)
    moved = clip.landmarks @ Rotation.random(20, rng).as_matrix() * rng.uniform(0.2, 5, (20, 1, 1))
    moved = (moved + rng.uniform(0, 1000, (20, 1, 3))).astype(np.float32)
    assert_same(logits(model, replace(clip, landmarks=moved)), logits(model, clip))


@given(frames=st.integers(1, 40), short_by=st.integers(0, 639), start=st.sampled_from([0.0, 7200.0]))
def test_padding_and_the_content_of_gaps_change_nothing(model, frames, short_by, start):
    clip = random_clip(frames, start=start)
    clip = replace(clip, audio=clip.audio[: len(clip.audio) - short_by], audio_seen=None)
    clip.landmarks_seen[5:9] = clip.audio_seen[7000:9000] = False
    expected = logits(model, clip)
    clip.landmarks[5:9] = clip.audio[7000:9000] = np.nan
    assert_same(logits(model, clip, random_clip(70, seed=1)), expected)


def test_synchrony_peaks_for_any_lag_within_reach():
    features, times = torch.randn(1, 100, 48), torch.arange(100, dtype=torch.float64)[None] / 25
    synchrony = Synchrony(48)
    found = []
    synchrony.embed.register_forward_pre_hook(lambda _, inputs: found.append(float(inputs[0][0, 50, 0])))
    for lag in (-MAX_LAG, 0, MAX_LAG, MAX_LAG + 1):
        synchrony(Stream(features, times + lag / 25), Stream(features, times))
    assert found[:3] == pytest.approx([4] * 3, abs=0.01) and found[3] < 1


def test_the_contrastive_loss_pairs_frames_across_the_given_lag():
    features, times = torch.randn(2, 30, 48), torch.arange(30, dtype=torch.float64).expand(2, 30) / 25
    lags, paired = torch.tensor([0.12, -0.08]), torch.ones(2, 30, dtype=torch.bool)
    audio, mouth = Stream(features, times + lags[:, None]), Stream(features, times)
    assert contrastive_loss(audio, mouth, lags, paired) < 0.1
    assert contrastive_loss(audio, mouth, -lags, paired) > 3
    assert contrastive_loss(audio, mouth, lags, ~paired) == 0


def texture(shift=(0, 0), jaw=0.0):
    """A smooth random picture, moved as a whole, whose lowest quarter moves down by `jaw` more."""
    image = gaussian_filter(np.random.default_rng(0).normal(size=(64, 64)), 2)
    y, x = np.mgrid[8:56, 8:56].astype(float)
    moved = map_coordinates(image / image.std(), [y - shift[1] - jaw * (y >= 44), x - shift[0]])
    return torch.tensor(moved, dtype=torch.float32)[None]


@given(right=st.floats(-1.5, 1.5), down=st.floats(-1.5, 1.5), jaw=st.sampled_from([-0.6, 0.6]))
def test_flow_follows_the_jaw_and_not_the_box(right, down, jaw):
    rows = Flow()(torch.cat([texture(), texture((right, down), jaw)]))[0, 1, :, 2:-2].mean(1) / 5
    assert (rows[11:14].mean() - rows[5:8].mean()) / jaw == pytest.approx(0.7, abs=0.35)
    left_over = Flow()(torch.cat([texture(), texture((right, down))]))[0, :2, 2:-2, 2:-2].abs().mean() / 5
    assert left_over < 0.1, "of a pixel"


def test_signatures_come_from_either_view_and_from_the_face_only_if_the_model_says_so():
    model = ROAMASD(light_model(face={"name": "motion", **LIGHT}, face_synchrony=True), pretrained=False).eval()
    clip = random_clip(12)
    clip.landmarks_seen[:4] = clip.face_seen[2:6] = False
    batch = collate([clip], model.config)
    audio = model.encode_audio(*(batch.pop(name) for name in ("waveform", "audio_start", "audio_mask")))
    streams = audio | model.encode_video(**batch)
    voice, lips = model.signatures(streams)
    assert lips.present[0].tolist() == [True] * 2 + [False] * 2 + [True] * 8
    for stream in (voice, lips):
        torch.testing.assert_close(stream.features.norm(dim=-1), stream.present.float())
    assert model.signatures(audio) is None
    model.config = model.config.override(face_synchrony=False)
    assert torch.equal(model.signatures(streams)[1].present, streams["mouth"].present)


@torch.no_grad()
def test_a_memo_changes_no_feature_and_encodes_only_new_frames():
    encoder, memo, encoded = MotionEncoder(**LIGHT).eval(), Memo(), []
    encoder.stem.register_forward_pre_hook(lambda _, inputs: encoded.append(len(inputs[0])))
    crops, mask = torch.randint(256, (2, 30, 48, 48), dtype=torch.uint8), torch.ones(2, 30, dtype=torch.bool)
    mask[0, 8:11] = False
    for start in (0, 3, 10, 0):
        window = crops[:, start : start + 20], mask[:, start : start + 20]
        with memo.use():
            remembered = encoder(*window)
        torch.testing.assert_close(remembered, encoder(*window), atol=1e-4, rtol=0)
    # The last window's first half has been forgotten.
    assert encoded[::2] == [35, 6, 14, 17]
