import json

import pytest
import torch
from tiny import WHISPER
from transformers import WhisperFeatureExtractor, WhisperModel

from mmfuse_asd.errors import InputError
from mmfuse_asd.model import LogMel
from mmfuse_asd.model.whisper import WhisperEncoder

SECOND = 16_000


def sound(seconds):
    """A sweep in noise, fading by 100 dB so that the floor comes into play."""
    time = torch.arange(round(seconds * SECOND)) / SECOND
    return ((300 * time**2).sin() + 0.1 * torch.randn(len(time))) * torch.logspace(0, -5, len(time))


def encode(encoder, waveform):
    with torch.no_grad():
        return encoder(waveform[None], torch.ones(1, len(waveform), dtype=torch.bool))[0]


def extract(waveform, bins=80, **options):
    extractor = WhisperFeatureExtractor(feature_size=bins)
    return extractor(waveform.numpy(), sampling_rate=SECOND, return_tensors="pt", **options).input_features


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("seconds", [0.02, 1.234, 30])
def test_log_mel_equals_the_transformers_extractor(bins, seconds):
    waveforms = torch.stack([sound(seconds), 0.01 * sound(seconds), 0 * sound(seconds)])
    expected = torch.cat([extract(waveform, bins, padding=False) for waveform in waveforms])
    torch.testing.assert_close(LogMel(bins)(waveforms), expected, atol=1e-5, rtol=0)


def test_log_mel_keeps_its_precision_under_autocast_and_casts():
    waveform = sound(1)[None]
    with torch.autocast("cpu", torch.bfloat16):
        found = LogMel().bfloat16()(waveform)
    assert torch.equal(found, LogMel()(waveform))


def test_whisper_tiny_holds_its_published_weights():
    waveform = sound(2.01)
    mel = extract(waveform)
    stock = WhisperModel.from_pretrained("openai/whisper-tiny", dtype=torch.float32).encoder
    with torch.no_grad():
        expected = stock(mel).last_hidden_state[0, :101]
    encoder = WhisperEncoder("openai/whisper-tiny")
    assert sum(parameter.numel() for parameter in encoder.parameters()) == 8_208_384
    torch.testing.assert_close(encode(encoder, waveform), expected, atol=1e-3, rtol=0)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        ours, plain = encode(encoder, waveform), stock(mel).last_hidden_state[0, :101]
    assert (ours - expected).norm() <= 2 * (plain - expected).norm()


@pytest.mark.parametrize("pad", [True, False])
def test_audio_beyond_30_seconds_is_encoded_too(pad):
    encoder = WhisperEncoder(pretrained=False, pad=pad, sizes=WHISPER["sizes"])
    waveform = 0.1 * torch.randn(61 * SECOND + 1)
    features = encode(encoder, waveform)
    assert len(features) == 3051
    torch.testing.assert_close(features[3000:], encode(encoder, waveform[60 * SECOND :]))
    waveform[45 * SECOND : 46 * SECOND] = 0
    assert (encode(encoder, waveform) != features)[2255:2295].any(1).all()


def test_the_unpadded_pass_is_whispers_own_at_30_seconds(whisper_folder):
    waveform = sound(30)
    padded, short = (encode(WhisperEncoder(str(whisper_folder), pad=pad), waveform) for pad in (True, False))
    torch.testing.assert_close(short, padded)


def test_a_sharded_folder_loads(whisper_folder, tmp_path):
    stock = WhisperModel.from_pretrained(whisper_folder)
    stock.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    loaded = WhisperEncoder(str(tmp_path / "shards")).whisper
    torch.testing.assert_close(loaded.state_dict(), stock.encoder.state_dict(), atol=0, rtol=0)


def rewrite_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\x10"), "model.safetensors is truncated"),
        (lambda folder: (folder / "config.json").unlink(), "cannot read .*config.json"),
        (lambda folder: rewrite_config(folder, encoder_layers=2), "15 missing, such as layers.1"),
        (lambda folder: rewrite_config(folder, model_type="bert"), "does not describe a Whisper"),
        (lambda folder: folder.rename(folder.with_name("moved")), "pass audio_model.*neither a folder nor a Hub id"),
    ],
)
def test_a_damaged_folder_never_gives_random_weights(damage, message, whisper_folder):
    damage(whisper_folder)
    with pytest.raises(InputError, match=message):
        WhisperEncoder(str(whisper_folder))
