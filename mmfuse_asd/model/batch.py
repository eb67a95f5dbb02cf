"""Clips to a padded batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmfuse_asd.clips import Clip
from mmfuse_asd.model.config import ModelConfig


def collate(clips: Sequence[Clip], config: ModelConfig, *, share_audio: bool = False) -> dict[str, Tensor]:
    """Pad clips into the keyword arguments of :meth:`ROAMASD.forward`, on the CPU.

    An input that the model does not read, or that no clip has, is left out together with its mask.

    Args:
        clips: At least one.
        config: The model's settings.
        share_audio: Give one row of ``waveform`` to all clips that have the same audio, and add ``audio_index``.
            The model then encodes a scene's audio once for all of its faces.
    """
    batch = {
        "times": _pad([clip.times for clip in clips]),
        "frame_mask": _pad([np.ones(len(clip), bool) for clip in clips]),
    }
    for stream, source in config.inputs.items():
        if all(getattr(clip, source) is None for clip in clips):
            continue
        rows, name, length = clips, stream, batch["times"].shape[1]
        if stream == "audio":
            if share_audio:
                rows, batch["audio_index"] = _distinct_audio(clips)
            name, length = "waveform", 0
            batch["audio_start"] = torch.tensor([clip.audio_start for clip in rows], dtype=torch.float64)
        batch[name] = _pad([getattr(clip, source) for clip in rows], length)
        batch[f"{stream}_mask"] = _pad([getattr(clip, f"{source}_seen") for clip in rows], length)
    return batch


def _pad(arrays: Sequence[np.ndarray | None], length: int = 0) -> Tensor:
    given = [array for array in arrays if array is not None]
    padded = np.zeros((len(arrays), max(length, *map(len, given)), *given[0].shape[1:]), given[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        if array is not None:
            row[: len(array)] = array
    return torch.from_numpy(padded)


def _distinct_audio(clips: Sequence[Clip]) -> tuple[list[Clip], Tensor]:
    distinct: list[Clip] = []
    index = []
    for clip in clips:
        index.append(next((row for row, other in enumerate(distinct) if _same_audio(clip, other)), len(distinct)))
        if index[-1] == len(distinct):
            distinct.append(clip)
    return distinct, torch.tensor(index)


def _same_audio(a: Clip, b: Clip) -> bool:
    names = ("audio_start", "audio", "audio_seen")
    return all(np.array_equal(getattr(a, name), getattr(b, name)) for name in names)
