"""The paper's architecture as plain PyTorch would have it, over the weights of a ROAMASD.

Stock Whisper for each track, Conv3d stems, channels-first images, attention with a dense bias, float32 weights,
and streams dropped by masking after their encoders have run.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from mmfuse import Stream


class PlainModel(nn.Module):
    """Takes clips of one length, each with at most 30 s of audio of its own, and masks that cover whole clips."""

    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)
        self.model.fusion.backend = "reference"
        self.model.encoders["audio"].whisper.config._attn_implementation = "sdpa"
        self.train(model.training)

    def forward(self, *, times, frame_mask, waveform, audio_start, audio_mask, face, face_mask, mouth, mouth_mask):
        streams = {
            "audio": Stream(self.audio(waveform), rate=50, start=audio_start, mask=audio_mask[:, :1]),
            "face": Stream(self.face(face, frame_mask), times, mask=face_mask),
            "mouth": Stream(self.mouth(mouth, frame_mask), times, mask=mouth_mask),
        }
        return self.model.classify(streams, times, frame_mask)

    @torch.no_grad()
    def audio(self, waveform):
        encoder = self.model.encoders["audio"]
        mel = encoder.log_mel(F.pad(waveform, (0, 30 * 16_000 - waveform.shape[1])))
        return encoder.whisper(mel).last_hidden_state[:, : waveform.shape[1] // 320]

    def face(self, crops, mask):
        encoder = self.model.encoders["face"]
        x = stem((crops / 255 - 0.4161) / 0.1688, encoder.frontend.stem, encoder.frontend.norm, nn.ReLU(inplace=True))
        x = encoder.frontend.stages(x).mean((2, 3)).unflatten(0, mask.shape)
        for block in encoder.blocks:
            x = x + block(x, mask)
        return x

    def mouth(self, crops, mask):
        encoder = self.model.encoders["mouth"]
        x = stem((crops / 255 - 0.421) / 0.165, *encoder.frontend.frontend3D)
        x = encoder.frontend.trunk(x).mean((2, 3)).unflatten(0, mask.shape)
        return encoder.encoder(encoder.proj_encoder(x), mask)


def stem(frames, conv, norm, activation):
    """Map ``[B, T, H, W]`` to ``[B T, C, H / 4, W / 4]``."""
    x = F.conv3d(frames[:, None], conv.weight, None, conv.stride, conv.padding)
    x = activation(norm(x.flatten(3)).view(x.shape))
    return F.max_pool3d(x, (1, 3, 3), (1, 2, 2), (0, 1, 1)).transpose(1, 2).flatten(0, 1).contiguous()
