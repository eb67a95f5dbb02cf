"""The fast paths against the benchmark's plain model, which also shows that the benchmark compares like with like."""

import pytest
import torch
from tiny import WHISPER, random_clip, tiny_model

from benchmarks.model_plain import PlainModel
from mmfuse_asd.model import collate


@pytest.mark.parametrize("training", [False, True])
def test_the_model_equals_plain_conv3d_stems_and_dense_attention(training):
    model = tiny_model(audio=WHISPER, mouth_lora_rank=2, modality_dropout=None, dropout=0.0, mouth_dropout=0.0)
    model.train(training)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value += 0.2 * torch.rand_like(value) if value.ndim == 1 else 0.05 * torch.randn_like(value)
    plain = PlainModel(model)
    # More frames than one pass through a trunk takes.
    batch = collate([random_clip(35, face_size=30, seed=seed) for seed in range(2)], model.config)
    batch["mouth_mask"][0] = batch["audio_mask"][1] = False
    found, expected = model(**batch), plain(**batch)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict())
    (found.square().sum() + expected.square().sum()).backward()
    gradients = [{name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (model, plain.model)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
