import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import WHISPER, random_clip, tiny_model
from torch import nn

from mmfuse_asd.model import ROAMASD, Encoder, collate, register_encoder

VARIANTS = {
    "paper": {"audio": WHISPER, "mouth_lora_rank": 2},
    "unpadded": {"audio": WHISPER | {"pad": False}, "head_kernel": 3, "head_positions": True, "skip_absent": "learned"},
    "light": {"face": None, "mouth": "landmarks"},
}
INPUTS = ("face", "mouth", "landmarks", "audio")


@cache
def lively(variant):
    """A model with no weight left at zero or one, since those would hide a leak."""
    model = tiny_model(**VARIANTS[variant])
    for value in model.state_dict().values():
        if value.is_floating_point():
            value += 0.1 * torch.rand_like(value) if value.ndim == 1 else 0.1 * torch.randn_like(value)
    return model


def predict(model, *clips, **options):
    return model.predict(**collate(clips, model.config, **options))


@st.composite
def clips(draw):
    """Clips of any length and rate in which each input is whole, has a hole or is absent."""
    rate, start = draw(st.sampled_from([10, 25, 29.97, 60])), draw(st.sampled_from([0, 901.3]))
    clip = random_clip(draw(st.integers(1, 14)), rate=rate, start=start, seed=draw(st.integers(0, 99)))
    for name in INPUTS:
        state = draw(st.sampled_from(["whole", "hole", "absent"]))
        seen = getattr(clip, f"{name}_seen")
        if state == "hole":
            low, high = sorted(draw(st.integers(0, len(seen))) for _ in range(2))
            seen[low:high] = False
        elif state == "absent":
            clip = replace(clip, **{name: None})
    return clip


def spoil_absent_positions(batch):
    for name, mask_name in [("times", "frame"), ("waveform", "audio"), ("face", "face"), ("mouth", "mouth")]:
        if name in batch:
            batch[name][~batch[f"{mask_name}_mask"]] = torch.nan if batch[name].is_floating_point() else 255
    return batch


@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=15)
@given(st.lists(clips(), min_size=2, max_size=3))
def test_a_clip_scores_the_same_alone_and_in_a_batch_whose_gaps_hold_rubbish(variant, mates):
    model = lively(variant)
    batch = collate(mates, model.config)
    with torch.no_grad():
        clean = model(**batch)
        assert torch.equal(model(**spoil_absent_positions(batch)), clean)
        for clip, row in zip(mates, clean, strict=True):
            torch.testing.assert_close(row[: len(clip)], model(**collate([clip], model.config))[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_stream_and_its_timing_matter(variant):
    model, clip, other = lively(variant), random_clip(), random_clip(seed=1)
    changes = [{name: getattr(other, name)} for name in model.config.inputs.values()] + [{"audio_start": 0.08}]
    for change in changes:
        assert (predict(model, replace(clip, **change)) - predict(model, clip)).abs().max() > 1e-4, list(change)


def test_only_time_differences_matter():
    model = lively("paper")
    torch.testing.assert_close(predict(model, random_clip(start=86400.0)), predict(model, random_clip()))


@pytest.mark.parametrize("start", [-5.0, 0.6, 900.0])
def test_a_forgotten_audio_start_is_an_error(start):
    model = lively("light")
    batch = collate([random_clip(), random_clip(start=start)], model.config)
    del batch["audio_start"]
    with pytest.raises(ValueError, match="audio_start is at its default"):
        model(**batch)


def record_batch_sizes(model):
    sizes = {name: [] for name in model.encoders}
    for name, encoder in model.encoders.items():
        encoder.register_forward_pre_hook(lambda _, inputs, name=name: sizes[name].append(len(inputs[0])))
    return sizes


def test_no_encoder_runs_for_an_absent_stream():
    model = tiny_model()
    sizes = record_batch_sizes(model)
    batch = collate([random_clip(), replace(random_clip(), audio=None)], model.config)
    model.predict(**batch | {"face_mask": torch.zeros(2, 1, dtype=torch.bool)})
    assert sizes == {"audio": [1], "face": [], "mouth": [2]}


def test_faces_that_share_audio_have_it_encoded_once():
    model = tiny_model()
    first, second, third = (random_clip(seed=seed) for seed in range(3))
    scene = [first, third, replace(second, audio=first.audio.copy()), replace(second, audio=None)]
    expected = predict(model, *scene)
    sizes = record_batch_sizes(model)
    torch.testing.assert_close(predict(model, *scene, share_audio=True), expected)
    batch = collate(scene[::2], model.config)
    one_waveform = {"waveform": batch["waveform"][:1], "audio_start": 0.0, "audio_mask": None}
    torch.testing.assert_close(model.predict(**batch | one_waveform), expected[::2])
    assert sizes["audio"] == [2, 1]


def test_skip_paths_carry_interpolated_audio_and_zeros_for_what_is_absent():
    model, seen = tiny_model(audio=WHISPER), []
    model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].chunk(4, -1)))
    clip = random_clip(10)
    clip.times += 0.005  # A quarter of the way from every second audio token to the next.
    clip.audio_seen[1920:3840] = clip.face_seen[8] = False  # Frames 3 to 5.
    batch = collate([replace(clip, mouth=None)], model.config)
    model(**batch)
    (audio, face, mouth, _), heard = seen[0], torch.tensor([0, 1, 2, 6, 7, 8, 9])
    tokens = model.projections["audio"](
        model.encode_audio(batch["waveform"], 0.0, batch["audio_mask"])["audio"].features
    )
    torch.testing.assert_close(audio[heard], 0.75 * tokens[0, 2 * heard] + 0.25 * tokens[0, 2 * heard + 1])
    assert not audio[3:6].any() and not mouth.any()
    assert face.any(1).tolist() == clip.face_seen.tolist()


def pad_further(batch, frames):
    padded = {name: value for name, value in batch.items() if name == "audio_start"}
    for name, value in batch.items() - padded.items():
        extra = frames * 640 if name in ("waveform", "audio_mask") else frames
        padded[name] = torch.cat([value, value.new_zeros(len(value), extra, *value.shape[2:])], 1)
    return spoil_absent_positions(padded)


def test_padding_enters_neither_batch_statistics_nor_gradients():
    model = tiny_model(modality_dropout=None, dropout=0.0, mouth_dropout=0.0, mouth_update_norms=True).train()
    twin, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    batch = collate([random_clip(9), random_clip(4, seed=1)], model.config)
    for each, inputs in ((model, batch), (twin, pad_further(batch, 5))):
        each(**inputs).square().mean(2).sum().backward()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert all(not torch.equal(value, before[key]) for key, value in model.state_dict().items() if "running" in key)
    gradients = [{name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (model, twin)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("absent", [(), ("audio",), ("face", "mouth"), ("audio", "face", "mouth")])
@pytest.mark.parametrize("frames", [1, 5])
def test_every_trained_parameter_gets_a_gradient_whatever_is_absent(absent, frames):
    model = tiny_model(**VARIANTS["paper"], skip_absent="learned").train()
    model(**collate([replace(random_clip(frames), **dict.fromkeys(absent))], model.config)).sum().backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all() if parameter.requires_grad else parameter.grad is None, name


@pytest.mark.parametrize(("rates", "face", "mouth"), [({"face": 0.5}, 0.5, 0.85), (None, 1, 1), ({}, 1, 1)])
def test_training_drops_visual_streams_independently_and_before_their_encoders(rates, face, mouth):
    model = tiny_model(modality_dropout=rates).train()
    sizes = record_batch_sizes(model)
    crops = torch.zeros(2000, 1, 8, 8, dtype=torch.uint8)
    streams = model.encode_video(torch.zeros(2000, 1), face=crops, mouth=crops)
    kept = {name: stream.present[:, 0] for name, stream in streams.items()}
    shares = [float(x.float().mean()) for x in (kept["face"], kept["mouth"], kept["face"] & kept["mouth"])]
    assert shares == pytest.approx([face, mouth, face * mouth], abs=0.03)
    assert sizes == {"audio": [], "face": [kept["face"].sum()], "mouth": [kept["mouth"].sum()]}


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_tiny_model_overfits_a_batch(bfloat16):
    model = tiny_model(audio=WHISPER | {"pad": False}, mouth_lora_rank=2, modality_dropout=None, dropout=0.0).train()
    if bfloat16:
        model.use_bfloat16()
    batch = collate([random_clip(8), random_clip(6, seed=1)], model.config)
    labels, mask = torch.randint(2, (14,)), batch["frame_mask"]
    frozen = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(**batch)[mask], labels)
        loss.backward()
        optimizer.step()
    assert loss < 0.02
    assert all(torch.equal(model.get_parameter(name), value) for name, value in frozen.items())
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16_stays_close_to_float32(variant, autocast):
    model, mates = lively(variant), [random_clip(start=3600.0), random_clip(5)]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = predict(copy.deepcopy(model).use_bfloat16(), *mates)
    torch.testing.assert_close(found, predict(model, *mates), atol=0.02, rtol=0)


def test_probabilities_are_the_softmax_until_calibrated():
    model, logits = tiny_model(), torch.randn(3, 5, 2)
    torch.testing.assert_close(model.probabilities(logits), logits.softmax(-1)[..., 1])
    model.calibration.copy_(torch.tensor([0.5, -1.0]))
    assert model.probabilities(torch.tensor([1.0, 3.0])) == 0.5


def test_padded_frames_are_not_speaking():
    speaking = predict(tiny_model(), random_clip(3), random_clip(1))
    assert (speaking > 0).tolist() == [[True, True, True], [True, False, False]]


def test_predict_refuses_training_mode():
    with pytest.raises(RuntimeError, match="training mode"):
        predict(tiny_model().train(), random_clip())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"face": torch.rand(2, 12, 32, 32)}, r"face is float32 \[2, 12, 32, 32\].*uint8"),
        ({"face": torch.zeros(2, 12, 32, 32, 3, dtype=torch.uint8)}, "grey uint8 crops"),
        ({"mouth": torch.zeros(2, 11, 88, 88, dtype=torch.uint8)}, r"with times \[2, 12\]"),
        ({"face_mask": torch.ones(2, 12)}, "face_mask is float32"),
        ({"waveform": torch.zeros(2, 7680, dtype=torch.int16)}, "waveform is int16"),
        ({"waveform": torch.zeros(3, 99), "audio_mask": None, "audio_start": 0.0}, "3 waveforms came with 2 clips"),
        ({"times": torch.arange(12).expand(2, 12)}, "in seconds"),
    ],
)
def test_wrong_inputs_are_named(change, message):
    model = tiny_model()
    with pytest.raises(ValueError, match=message):
        model(**collate([random_clip(), random_clip()], model.config) | change)


@pytest.mark.parametrize("name", ["times", "frame_mask", "waveform", "audio_mask", "face", "mouth_mask"])
def test_an_array_in_place_of_a_tensor_is_named(name):
    model = tiny_model()
    batch = collate([random_clip()], model.config)
    with pytest.raises(TypeError, match=f"{name} is of type ndarray"):
        model.predict(**batch | {name: batch[name].numpy()})


@register_encoder("test_brightness")
class Brightness(Encoder):
    reads = "face"

    def __init__(self, width=3, stride=1):
        super().__init__()
        self.width, self.stride, self.linear = width, stride, nn.Linear(1, width)

    def forward(self, inputs, mask):
        return self.linear(inputs[:, :: self.stride].float().mean((2, 3))[..., None] / 255)


def test_a_users_encoder_plugs_in_and_is_saved(tmp_path):
    model = tiny_model(face="test_brightness", face_width=5)
    model.save_pretrained(tmp_path)
    loaded, clip = ROAMASD.from_pretrained(tmp_path), random_clip()
    assert loaded.encoders["face"].linear.out_features == 5
    assert torch.equal(predict(loaded, clip), predict(model, clip))
    assert not torch.equal(predict(loaded, replace(clip, face=np.zeros_like(clip.face))), predict(model, clip))


def test_an_encoder_that_breaks_the_interface_is_named():
    with pytest.raises(ValueError, match=r"Brightness returned \[1, 6, 3\]; it must return \[B, 12, 3\]"):
        predict(tiny_model(face="test_brightness", face_stride=2), random_clip())
