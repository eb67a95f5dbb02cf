"""Clips to a padded batch, and a batch to a device."""

from collections.abc import Mapping, Sequence
from typing import Any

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


def to_device(batch: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
    """Move the model's inputs to a device. Apple GPUs have no float64, so there the times stay on the CPU."""
    apple = torch.device(device).type == "mps"
    moved = dict(batch)
    for name, value in batch.items():
        if not isinstance(value, Tensor):
            continue
        if apple and name in ("times", "audio_start"):
            moved[name] = value.cpu()
        elif apple and value.dtype == torch.float64:
            moved[name] = value.float().to(device)
        else:
            moved[name] = value.to(device, non_blocking=value.is_cpu and value.is_pinned())
    return moved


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
        index.append(next((row for row, other in enumerate(distinct) if clip.has_audio_of(other)), len(distinct)))
        if index[-1] == len(distinct):
            distinct.append(clip)
    return distinct, torch.tensor(index)
