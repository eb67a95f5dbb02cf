"""Checks of the tensors that the model is given."""

import torch
from torch import Tensor

from mmfuse import Stream


def check_frames(name: str, reads: str, frames: Tensor, times: Tensor) -> None:
    """Raise unless ``frames`` holds one observation of the right kind for each time."""
    _check_tensor(name, frames)
    landmarks = reads == "landmarks"
    right_type = frames.is_floating_point() if landmarks else frames.dtype == torch.uint8
    if not right_type or frames.ndim != 4 or frames.shape[:2] != times.shape:
        wanted = "float landmarks [B, T, K, 3]" if landmarks else "grey uint8 crops [B, T, H, W]"
        raise ValueError(f"{name} is {_describe(frames)}; with times {list(times.shape)} it must be {wanted}")


def check_waveform(waveform: Tensor) -> None:
    """Raise unless this is a batch of mono sound."""
    _check_tensor("waveform", waveform)
    if waveform.ndim != 2 or not waveform.is_floating_point():
        raise ValueError(f"waveform is {_describe(waveform)}; it must be float [B, S]: mono, 16 kHz, from -1 to 1")


def check_times(times: Tensor) -> None:
    """Raise unless these are frame times."""
    _check_tensor("times", times)
    if times.ndim != 2 or not times.numel() or times.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"times is {_describe(times)}; it must be float64 or float32 [B, T] in seconds, and not empty")


def check_audio_start(audio: Stream, times: Tensor, frame_mask: Tensor) -> None:
    """Raise if the start was left at 0 and a clip's sound then reaches none of its frames."""
    if audio.rate is None or isinstance(audio.start, Tensor) or audio.start != 0:
        return
    frame_mask = frame_mask.to(times.device)
    reached = (times >= 0) & (times <= audio.features.shape[1] / audio.rate) & frame_mask
    if (frame_mask.any(1) & ~reached.any(1)).any():
        raise ValueError(
            "audio_start is at its default of 0, where the sound overlaps none of a clip's frames; "
            "pass the time of the first sample on the clock of times (as a tensor, if it really is 0)"
        )


def full_mask(name: str, mask: Tensor | None, like: Tensor, device: torch.device) -> Tensor:
    """Return a mask for the first two axes of ``like``, from None (all present), ``[B, 1]`` or the full shape."""
    shape = like.shape[:2]
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    _check_tensor(name, mask)
    if mask.dtype != torch.bool or mask.shape not in (shape, (shape[0], 1)):
        raise ValueError(f"{name} is {_describe(mask)}; it must be bool {list(shape)} or [{shape[0]}, 1]")
    return mask.expand(shape)


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; it must be a tensor, as from torch.as_tensor")


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
