import pytest
import torch
from tiny import MOUTH, WHISPER

from mmfuse_asd.model.encoders.base import build_encoder


@pytest.fixture
def mouth_state():
    """A tiny checkpoint as Auto-AVSR saves it."""
    state = build_encoder(MOUTH | {"lora_rank": 0}, pretrained=False).state_dict()
    state = {key: value[..., None] if "_cov" in key and value.ndim == 2 else value for key, value in state.items()}
    state = {key: value + 0.1 * torch.rand(value.shape) if value.ndim else value for key, value in state.items()}
    return state | {"decoder.embed.0.weight": torch.ones(2, 2), "ctc.ctc_lo.weight": torch.ones(2, 2)}


@pytest.fixture
def mouth_file(mouth_state, tmp_path):
    torch.save(mouth_state, tmp_path / "vsr.pth")
    return tmp_path / "vsr.pth"


@pytest.fixture
def whisper_folder(tmp_path):
    """A tiny Whisper, decoder included, as transformers saves it."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    WhisperForConditionalGeneration(WhisperConfig(**WHISPER["sizes"], **decoder)).save_pretrained(tmp_path / "whisper")
    return tmp_path / "whisper"
