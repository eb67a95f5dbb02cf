"""Pieces that several parts of the model share. Sequences are ``[B, T, C]`` with a bool mask ``[B, T]``."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Frames per pass through a trunk that keeps no graph: few enough for a CPU's cache, many enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 32, 2048


def zero_absent(x: Tensor, mask: Tensor) -> Tensor:
    """Zero the positions that a mask over the leading axes marks absent, even those that hold NaN."""
    return x.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), 0)


def unpack(values: Tensor, mask: Tensor) -> Tensor:
    """Undo ``x[mask]``, with zeros in the absent positions."""
    return values.new_zeros(mask.shape + values.shape[1:]).index_put_((mask,), values)


def conv_over_time(conv: nn.Conv1d, x: Tensor, mask: Tensor) -> Tensor:
    """Convolve along time, reading absent frames as zeros, just as the frames beyond either end."""
    return conv(zero_absent(x, mask).mT).mT


def norm_present(norm: nn.BatchNorm1d, x: Tensor, mask: Tensor) -> Tensor:
    """Apply a BatchNorm whose statistics count only the present frames."""
    if norm.training and len(present := x[mask]) > 1:
        return unpack(norm(present), mask)
    flat = F.batch_norm(x.flatten(0, 1), norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
    return flat.view(x.shape)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return ``[N, width]``, with sines at even indices and cosines at odd ones."""
    angles = positions[:, None] * 10000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def conv_norm(conv: nn.Conv2d | nn.Conv3d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    """Apply a convolution without bias and then a BatchNorm, as one operation once the statistics are fixed.

    A Conv3d over one input channel runs as the 2D convolution that it equals: ``x`` then holds each frame's
    neighbours as channels.
    """
    weight = conv.weight.flatten(1, -3)
    stride, padding = conv.stride[-2:], conv.padding[-2:]
    if norm.training:
        return norm(F.conv2d(x, weight, None, stride, padding))
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return F.conv2d(x, weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale, stride, padding)


def map_frames(trunk: Callable[[Tensor], Tensor], frames: Tensor, mask: Tensor, *, taps: int, whole: bool) -> Tensor:
    """Run a per-frame network on the present frames alone, each stacked with its neighbours in time.

    Args:
        trunk: Maps ``[N, taps, H, W]`` to ``[N, C]``.
        frames: Normalised ``[B, T, H, W]``.
        mask: ``[B, T]``. An absent neighbour is zeros.
        taps: The frames in a stack; odd.
        whole: Pass all frames at once, as batch statistics need.

    Returns:
        ``[B, T, C]``.
    """
    padded = F.pad(zero_absent(frames, mask), (0, 0, 0, 0, taps // 2, taps // 2))
    stacks = padded.unfold(1, taps, 1)  # [B, T, H, W, taps], a view
    present = mask.nonzero()
    size = len(present) if whole else _CPU_CHUNK if frames.is_cpu else _GPU_CHUNK
    features = [trunk(stacks[part[:, 0], part[:, 1]].contiguous().permute(0, 3, 1, 2)) for part in present.split(size)]
    return unpack(torch.cat(features), mask)
