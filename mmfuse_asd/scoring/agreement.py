"""How well each face's lips agree with the voice, second by second and at every lag."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from mmfuse import resample
from mmfuse_asd.clips import Clip
from mmfuse_asd.model import ROAMASD, collate, to_device

#: Lips and voice are compared this many times a second.
RATE = 25
#: The sound may lead or trail the picture by this many seconds.
MAX_OFFSET = 2.0
# One more on each side, so that a peak at the limit has its neighbours.
_STEPS = round(MAX_OFFSET * RATE) + 1
LAGS = np.arange(-_STEPS, _STEPS + 1) / RATE
# Where the voice is the face's own, agreement stands about this many standard deviations above the other lags.
OWN_VOICE = 2.0


@torch.inference_mode()
def agreement(model: ROAMASD, clips: Sequence[Clip], start: float, seconds: int) -> np.ndarray:
    """Return ``[faces, seconds, lags]``: the log-likelihood ratio that the voice at each of ``LAGS`` is the face's own.

    Each second's cosines are measured against their own spread over the lags, so the scale of a model's cosines does
    not matter. Without lips or sound, the result is zero.

    Args:
        model: One with ``synchrony``.
        clips: Faces with the same audio.
        start, seconds: The stretch to compare.
    """
    sound = to_device(collate([replace(clips[0], face=None, mouth=None, landmarks=None)], model.config), model.device)
    video = to_device(collate([replace(clip, audio=None) for clip in clips], model.config), model.device)
    streams = model.encode_audio(sound.get("waveform"), sound.get("audio_start", 0.0), sound.get("audio_mask"))
    if not streams or (pair := model.signatures(streams | model.encode_video(**video))) is None:
        return np.zeros((len(clips), seconds, len(LAGS)))
    ticks = torch.from_numpy(start + np.arange(-_STEPS, seconds * RATE + _STEPS) / RATE).to(video["times"].device)
    voice = resample(pair[0], ticks, max_gap=0.1)
    lips = resample(pair[1], ticks[_STEPS:-_STEPS], max_gap=0.1)
    cosines = torch.einsum("ftc,tcl->ftl", lips.features, voice.features[0].unfold(0, len(LAGS), 1))
    both = lips.present[..., None] & voice.present[0].unfold(0, len(LAGS), 1)
    by_second = len(clips), seconds, RATE, len(LAGS)
    return _log_ratio(cosines.cpu().numpy().reshape(by_second), both.cpu().numpy().reshape(by_second))


def _log_ratio(cosines: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Pool ``[..., frames, lags]`` over the frames."""
    mean = (cosines * present).sum(-1, keepdims=True) / present.sum(-1, keepdims=True).clip(1)
    counts = present.sum(-2)
    pooled = ((cosines - mean) * present).sum(-2) / np.sqrt(counts.clip(1))
    spread = np.sqrt((pooled**2).sum(-1, keepdims=True) / (counts > 0).sum(-1, keepdims=True).clip(1))
    # Silence and a frozen picture have no spread but that of rounding.
    expected = OWN_VOICE * np.sqrt(counts / RATE) * (spread > 1e-3)
    return expected * pooled / spread.clip(1e-3) - expected**2 / 2
