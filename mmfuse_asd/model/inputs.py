"""Checks of the tensors that the model is given."""

import torch
from torch import Tensor


def check_frames(name: str, reads: str, frames: Tensor, times: Tensor) -> None:
    """Raise unless ``frames`` holds one observation of the right kind for each time."""
    landmarks = reads == "landmarks"
    right_type = frames.is_floating_point() if landmarks else frames.dtype == torch.uint8
    if not right_type or frames.ndim != 4 or frames.shape[:2] != times.shape:
        wanted = "float landmarks [B, T, K, 3]" if landmarks else "grey uint8 crops [B, T, H, W]"
        raise ValueError(f"{name} is {_describe(frames)}; with times {list(times.shape)} it must be {wanted}")


def check_waveform(waveform: Tensor) -> None:
    """Raise unless this is a batch of mono sound."""
    if waveform.ndim != 2 or not waveform.is_floating_point():
        raise ValueError(f"waveform is {_describe(waveform)}; it must be float [B, S]: mono, 16 kHz, from -1 to 1")


def check_times(times: Tensor) -> None:
    """Raise unless these are frame times."""
    if times.ndim != 2 or not times.numel() or times.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"times is {_describe(times)}; it must be float64 or float32 [B, T] in seconds, and not empty")


def full_mask(name: str, mask: Tensor | None, like: Tensor) -> Tensor:
    """Return a mask for the first two axes of ``like``, from None (all present), ``[B, 1]`` or the full shape."""
    shape = like.shape[:2]
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=like.device)
    if mask.dtype != torch.bool or mask.shape not in (shape, (shape[0], 1)):
        raise ValueError(f"{name} is {_describe(mask)}; it must be bool {list(shape)} or [{shape[0]}, 1]")
    return mask.expand(shape)


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
