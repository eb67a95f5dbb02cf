"""Tiny models with random weights, and clips to feed them. Nothing is downloaded."""

import numpy as np
import torch

from mmfuse_asd.clips import Clip
from mmfuse_asd.model import ROAMASD, ModelConfig
from mmfuse_asd.preprocessing import LANDMARK_POINTS, MOUTH_SIZE, SAMPLE_RATE

FACE = {"name": "talknet", "widths": [4, 8], "blocks": 1}
MOUTH = {"name": "auto_avsr", "widths": [4, 8], "width": 16, "depth": 1, "heads": 2, "ffn_dim": 16, "kernel": 5}
# Building this imports transformers, and a LoRA rank above 0 imports peft: seconds, once per process.
WHISPER = {
    "name": "whisper",
    "sizes": {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16},
}


def tiny_config(**overrides):
    """Log-mel audio, face crops of 32 px and mouth crops. `face=None, mouth="landmarks"` is shaped like `small`."""
    sizes = {"dim": 16, "depth": 1, "heads": 2, "head_dim": 8, "head_heads": 2, "head_ffn_dim": 16}
    config = ModelConfig(audio={"name": "logmel"}, face=FACE, mouth=MOUTH | {"lora_rank": 0}, **sizes)
    return config.override(face_size=32).override(**overrides)


def tiny_model(*, seed=0, **overrides):
    """A model of `tiny_config` in eval mode. It can be saved, and then opens in any process."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return ROAMASD(tiny_config(**overrides), pretrained=False).eval()


def random_clip(frames=12, *, rate=25.0, start=0.0, face_size=32, seed=0):
    """A clip of noise with every input."""
    random = np.random.default_rng(seed)
    shape = np.random.default_rng(0).uniform(0, 200, (len(LANDMARK_POINTS), 3))
    return Clip(
        times=start + np.arange(frames) / rate,
        face=random.integers(0, 256, (frames, face_size, face_size), np.uint8),
        mouth=random.integers(0, 256, (frames, MOUTH_SIZE, MOUTH_SIZE), np.uint8),
        landmarks=(shape + random.normal(0, 2, (frames, *shape.shape))).astype(np.float32),
        audio=random.normal(0, 0.1, round(frames / rate * SAMPLE_RATE)).astype(np.float32),
        audio_start=start,
    )
