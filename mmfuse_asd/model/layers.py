"""Pieces that several parts of the model share. Sequences are ``[B, T, C]`` with a bool mask ``[B, T]``."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def zero_absent(x: Tensor, mask: Tensor) -> Tensor:
    """Zero the positions that a mask over the leading axes marks absent, even those that hold NaN."""
    return x.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), 0)


def unpack(values: Tensor, mask: Tensor) -> Tensor:
    """Undo ``x[mask]``, with zeros in the absent positions."""
    return values.new_zeros(mask.shape + values.shape[1:]).index_put_((mask,), values)


def conv_over_time(conv: nn.Conv1d, x: Tensor, mask: Tensor) -> Tensor:
    """Convolve along time, reading absent frames as zeros, just as the frames beyond either end."""
    # As a one-row image the sequence is channels-last already, which depthwise kernels are many times faster on.
    image = zero_absent(x, mask)[:, None].permute(0, 3, 1, 2)
    image = F.conv2d(
        image, conv.weight[:, :, None], conv.bias, padding=(0, conv.weight.shape[2] // 2), groups=conv.groups
    )
    return image[:, :, 0].mT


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
