"""What the face and mouth encoders share: a 3D stem in front of a network that sees one frame at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmfuse_asd.model.layers import unpack, zero_absent

_TAPS = 5
# Frames per pass: few enough for a CPU's cache, many enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 64, 2048


class Stem(nn.Conv3d):
    """A Conv3d over one channel, run as the 2D convolution that it equals: a frame's neighbours are its channels."""

    def __init__(self, width: int) -> None:
        super().__init__(1, width, (_TAPS, 7, 7), stride=(1, 2, 2), padding=(_TAPS // 2, 3, 3), bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight[:, 0], None, self.stride[1:], self.padding[1:])


class FrameNetwork(nn.Module):
    """A network that starts with a :class:`Stem`. Its ``forward`` maps stacks ``[N, 5, H, W]`` to ``[N, C]``."""

    def over_clips(self, frames: Tensor, mask: Tensor) -> Tensor:
        """Map normalised ``[B, T, H, W]`` to ``[B, T, C]``. Absent frames are skipped, and are zeros as neighbours."""
        padded = F.pad(zero_absent(frames, mask), (0, 0, 0, 0, _TAPS // 2, _TAPS // 2))
        stacks = padded.unfold(1, _TAPS, 1)  # [B, T, H, W, 5], so that the images come out channels-last
        present = mask.nonzero()
        size = _CPU_CHUNK if frames.is_cpu else _GPU_CHUNK
        if any(isinstance(module, nn.BatchNorm2d) and module.training for module in self.modules()):
            size = len(present)  # Batch statistics need all frames at once.
        parts = (stacks[part[:, 0], part[:, 1]].contiguous().permute(0, 3, 1, 2) for part in present.split(size))
        return unpack(torch.cat([self(part) for part in parts]), mask)
