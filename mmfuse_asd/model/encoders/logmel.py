"""Whisper's log-mel features in torch."""

import math

import torch
from torch import Tensor, nn

from mmfuse_asd.preprocessing import SAMPLE_RATE

WINDOW = 400
HOP = 160


class LogMel(nn.Module):
    """Log-mel frames at 100 per second, equal to those of transformers' ``WhisperFeatureExtractor``.

    Each clip is floored at 80 dB below its own maximum, and its ends are mirrored. Append ``WINDOW`` zeros to make a
    clip's frames independent of any further padding.
    """

    def __init__(self, bins: int = 80) -> None:
        super().__init__()
        # Not a buffer: `module.bfloat16()` must not round it.
        self.filters = _mel_filters(bins)

    def power(self, waveform: Tensor) -> Tensor:
        """Map ``[B, S]`` at 16 kHz to the power in each band, float32 ``[B, bins, S // 160]``."""
        self.filters = self.filters.to(waveform.device)
        with torch.autocast(waveform.device.type, enabled=False):
            window = torch.hann_window(WINDOW, device=waveform.device)
            spectrum = torch.stft(waveform.float(), WINDOW, HOP, window=window, return_complex=True)[..., :-1]
            return self.filters @ (spectrum.real.square() + spectrum.imag.square())

    def forward(self, waveform: Tensor) -> Tensor:
        """Map ``[B, S]`` at 16 kHz to float32 ``[B, bins, S // 160]``. Frame ``j`` is centred on sample ``160 j``."""
        level = self.power(waveform).clamp(min=1e-10).log10()
        return (level.maximum(level.amax((1, 2), keepdim=True) - 8) + 4) / 4


def _mel_filters(bins: int) -> Tensor:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mel) and logarithmic above."""
    step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(SAMPLE_RATE / 2000) / step, bins + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 1000 / 15, 1000 * (step * (mels - 15)).exp())[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, SAMPLE_RATE / 2, WINDOW // 2 + 1, dtype=torch.float64)
    triangles = ((hertz - low) / (centre - low)).minimum((high - hertz) / (high - centre)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()
