"""The face encoder: a 3D stem, a per-frame ResNet-18 and a V-TCN, at the sizes of TalkNet (Tao et al., 2021)."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from mmfuse_asd.model.encoders.base import Encoder
from mmfuse_asd.model.encoders.frames import FrameNetwork, Stem
from mmfuse_asd.model.layers import conv_over_time, norm_present, zero_absent

_MEAN, _STD = 0.4161, 0.1688
_norm = partial(nn.BatchNorm2d, eps=1e-3, momentum=0.01)


class FaceEncoder(Encoder):
    """Encodes grey face crops of any size. It is trained from scratch.

    Args:
        widths: The channels of the ResNet's stages.
        blocks: The number of V-TCN blocks.
    """

    reads = "face"

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512), blocks: int = 5) -> None:
        super().__init__()
        self.width = widths[-1]
        self.frontend = _Frontend(widths)
        self.blocks = nn.ModuleList(_TemporalBlock(self.width) for _ in range(blocks))

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        x = self.frontend.over_clips((inputs.to(self.frontend.stem.weight.dtype) / 255 - _MEAN) / _STD, mask)
        for block in self.blocks:
            x = x + block(x, mask)
        return x


class _Frontend(FrameNetwork):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem, self.norm = Stem(widths[0]), _norm(widths[0])
        self.stages = nn.Sequential(
            _Stage(widths[0], widths[0], stride=1), *(_Stage(a, b, stride=2) for a, b in pairwise(widths))
        )

    def forward(self, stacks: Tensor) -> Tensor:
        # ReLU commutes with the maximum, and after it has a quarter of the values to visit.
        return self.stages(F.max_pool2d(self.norm(self.stem(stacks)), 3, 2, 1).relu_()).mean((2, 3))


class _Stage(nn.Module):
    """Two residual units. Unlike torchvision's, their sums are carried on before the norm and ReLU."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            [nn.Conv2d(inputs, width, 3, stride, 1, bias=False)]
            + [nn.Conv2d(width, width, 3, 1, 1, bias=False) for _ in range(3)]
        )
        self.norms = nn.ModuleList(_norm(width) for _ in range(4))
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, width, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self._branch(0, x).add_(self.shortcut(x))
        x = self._branch(2, self.norms[1](x).relu_()).add_(x)
        return self.norms[3](x).relu_()

    def _branch(self, first: int, x: Tensor) -> Tensor:
        return self.convs[first + 1](self.norms[first](self.convs[first](x)).relu_())


class _TemporalBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.depthwise = nn.Conv1d(width, width, 3, padding=1, groups=width, bias=False)
        self.activation = nn.PReLU()
        self.global_norm = nn.LayerNorm(width, eps=1e-8)  # Holds the gain and offset; see _normalise_clip.
        self.pointwise = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = conv_over_time(self.depthwise, norm_present(self.norm, x.relu(), mask), mask)
        return self.pointwise(self._normalise_clip(self.activation(x), mask))

    def _normalise_clip(self, x: Tensor, mask: Tensor) -> Tensor:
        """Global layer norm: one mean and variance per clip, over its channels and present frames."""
        norm = self.global_norm
        count = mask.sum(1)[:, None, None] * x.shape[2]
        x = zero_absent(x, mask).to(norm.weight.dtype)
        x = zero_absent(x - x.sum((1, 2), keepdim=True) / count, mask)
        return x * (x.square().sum((1, 2), keepdim=True) / count + norm.eps).rsqrt() * norm.weight + norm.bias
