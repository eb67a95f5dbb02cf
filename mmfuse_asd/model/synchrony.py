"""How well lips and voice agree, as a stream of its own, and the loss that teaches the encoders to show it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmfuse import Stream, resample
from mmfuse_asd.model.layers import zero_absent
from mmfuse_asd.model.light import sum_around

#: The most frames by which sound may lead or trail the picture.
MAX_LAG = 6
_MAX_GAP = 0.1
# Frames of past and future to pool. One-sided spans keep the edges of a turn sharp. The last one picks the lag.
_SPANS = ((2, 2), (12, 0), (0, 12), (30, 0), (0, 30), (50, 50))


class Synchrony(nn.Module):
    """Pools the cosine similarity of audio and mouth features at each lag over spans of several lengths.

    One frame says little about whose voice it is, and a recording's lag is unknown but steady. Summing the evidence
    lag by lag is built in, so that attention need not learn it from an hour of video.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(4 * len(_SPANS) + 1, dim), nn.GELU(), nn.Linear(dim, dim))

    def forward(self, audio: Stream, mouth: Stream) -> Stream:
        """Return ``dim`` features at the mouth's frames, present where both streams are."""
        audio = resample(audio, mouth.times, max_gap=_MAX_GAP)
        both = audio.present & mouth.present
        voice = F.pad(signature(audio.masked(both)).detach(), (0, 0, MAX_LAG, MAX_LAG)).unfold(1, 2 * MAX_LAG + 1, 1)
        similarity = (signature(mouth).detach()[..., None] * voice).sum(2)  # [B, T, lags]
        counts = torch.cat([sum_around(both[..., None].float(), *span) for span in _SPANS], -1).clamp(min=1)
        sums = torch.stack([sum_around(similarity, *span) for span in _SPANS], 2)  # [B, T, spans, lags]
        belief = sums[:, :, -1:].softmax(-1)
        means = 5 * sums / counts[..., None] - 1
        lag = torch.arange(-MAX_LAG, MAX_LAG + 1, device=sums.device).abs() / MAX_LAG
        features = [(means * belief).sum(-1), means.amax(-1), means.mean(-1), counts.log() - 3, (belief * lag).sum(-1)]
        return Stream(self.embed(torch.cat(features, -1).to(mouth.features.dtype)), mouth.times, mask=both)


def contrastive_loss(audio: Stream, mouth: Stream, lags: Tensor, paired: Tensor) -> Tensor:
    """Return the loss of finding each frame's own sound among others of the batch, and the reverse (InfoNCE).

    Args:
        audio, mouth: The encoders' features.
        lags: ``[B]``, the seconds by which each clip's sound trails its picture.
        paired: ``[B, T]``, True where the voice is this face's.
    """
    audio = resample(audio, mouth.times + lags.to(mouth.times.device)[:, None], max_gap=_MAX_GAP)
    paired = paired & audio.present & mouth.present
    voice, lips = signature(audio)[paired], signature(mouth)[paired]
    total = voice[:0].sum()
    # Groups of neighbouring frames keep the cost linear and hold the hardest rivals: the same face and voice.
    for ours, theirs in zip(voice.split(256), lips.split(256), strict=True):
        scores = ours @ theirs.T / 0.1
        total = total - (scores.log_softmax(0).trace() + scores.log_softmax(1).trace()) / 2
    return total / max(len(voice), 1)


def joined(first: Stream, *others: Stream) -> Stream:
    """Add streams on the same frames. The length of a feature vector can then say how sure its encoder is."""
    for other in others:
        features = zero_absent(first.features, first.present) + zero_absent(other.features, other.present)
        first = Stream(features, first.times, mask=first.present | other.present)
    return first


def signature(stream: Stream) -> Tensor:
    """Two thirds of the features are compared. The rest stay free to say whether there is speech or motion at all."""
    compared = stream.features[..., : 2 * stream.features.shape[2] // 3]
    return F.normalize(zero_absent(compared, stream.present).float(), dim=-1)
