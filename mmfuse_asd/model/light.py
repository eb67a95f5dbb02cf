"""The light encoders of the ``small`` preset: convolutions over log-mel frames, lip geometry and facial motion."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmfuse_asd.model.config import ModelConfig
from mmfuse_asd.model.encoders import flow
from mmfuse_asd.model.encoders.base import Encoder
from mmfuse_asd.model.encoders.logmel import HOP, WINDOW, LogMel
from mmfuse_asd.model.layers import unpack, zero_absent
from mmfuse_asd.model.memo import Memo
from mmfuse_asd.preprocessing import LANDMARK_POINTS, RIGID_POINTS, Preprocessing

# FaceMesh's lip and jaw points: those on one side, their mirror images in the same order, and those on the midline.
_LEFT = (61, 146, 91, 181, 84, 185, 40, 39, 37, 78, 95, 88, 178, 87, 191, 80, 81, 82, 148, 176, 202)
_RIGHT = (291, 375, 321, 405, 314, 409, 270, 269, 267, 308, 324, 318, 402, 317, 415, 310, 311, 312, 377, 400, 422)
_MIDDLE = (17, 0, 14, 13, 18, 200, 199, 175, 152, 164)
# Tokens on each side over which a mean is taken out. It removes the voice, the room and the shape of the face.
_REACH = 25
# Frames whose flow is found at once: few enough for a CPU's cache, many enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 96, 4096


class LogMelEncoder(Encoder):
    """Audio features at 25 per second that do not depend on the recording's level.

    Args:
        width: The size of a feature vector.
        hidden, depth: The width and number of the residual convolutions over time.
        bins: Mel bands. So few blur the harmonics, and with them the pitch.
        dropout: Inside the residual convolutions.
        augment: In training mode, give each clip another room, microphone and vocal tract.
    """

    reads = "audio"
    hop = 4 * HOP

    def __init__(
        self,
        width: int = 48,
        hidden: int = 96,
        depth: int = 2,
        bins: int = 24,
        dropout: float = 0.0,
        augment: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.augment = width, augment
        self.mel = LogMel(bins)
        self.stem = nn.Sequential(nn.Conv2d(1, 16, (7, 5), (4, 1), (3, 2)), nn.MaxPool2d((1, 4)), nn.GELU())
        self.trunk = _Trunk(16 * (bins // 4), hidden, width, depth, dropout)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        tokens = mask[:, :: self.hop]
        spare = -inputs.shape[1] % self.hop
        heard = F.pad(mask, (0, spare))[:, ::HOP]
        power = self.mel.power(F.pad(inputs, (0, spare + WINDOW))).mT[:, : heard.shape[1]]  # [B, frames, bins]
        if self.training and self.augment:
            power = _other_recording(power)

        def local(x: Tensor) -> Tensor:
            total, count = (y.unflatten(1, (-1, 4)).sum(2) for y in (zero_absent(x, heard), heard[..., None].float()))
            mean = sum_around(total, _REACH, _REACH) / sum_around(count, _REACH, _REACH).clamp(min=1)
            return mean.repeat_interleave(4, 1)

        # A floor 30 dB under the sound nearby makes digital silence look like any quiet room.
        root = local(power).sqrt()
        level = (power + 1e-3 * root * root.square().mean(2, keepdim=True).sqrt() + 1e-20).log()
        level = zero_absent(level - local(level), heard) / 2
        x = self.stem(level[:, None].to(self.trunk.enter.weight.dtype))
        return self.trunk(x.transpose(1, 2).flatten(2), tokens)


class LandmarkEncoder(Encoder):
    """Features of how lips and jaw move, free of the head's position, size and pose.

    Args:
        width: The size of a feature vector.
        hidden, depth: The width and number of the residual convolutions over time.
        dropout: Inside the residual convolutions.
        augment: In training mode, give each clip another way of moving, and the jitter of a poor picture.
    """

    reads = "landmarks"

    def __init__(
        self, width: int = 48, hidden: int = 96, depth: int = 2, dropout: float = 0.0, augment: bool = False
    ) -> None:
        super().__init__()
        self.width, self.augment = width, augment
        self.trunk = _Trunk(3 * 2 * (len(_LEFT) + len(_MIDDLE)), hidden, width, depth, dropout)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            shape = zero_absent(_lip_shape(inputs.float()), mask)
            count = sum_around(mask[..., None].float(), _REACH, _REACH).clamp(min=1)
            motion = 60 * (shape - sum_around(shape, _REACH, _REACH) / count)  # Speech is then of order 1.
            if self.training and self.augment:
                motion = _other_face(zero_absent(motion, mask))
        # asinh tames the frames in which the mesh slips. Differences learn faster than three near-equal frames.
        last, now, following = _taps(motion.asinh(), mask).chunk(3, -1)
        x = torch.cat([now, 1.5 * (following - last), 1.5 * (following + last - 2 * now)], -1)
        return self.trunk(x.to(self.trunk.enter.weight.dtype), mask)


class MotionEncoder(Encoder):
    """Features of how the lower face moves in the picture. It needs no mesh, so it also sees a face in profile.

    It reads optical flow, since an hour of video has too few faces to learn their looks from.

    Args:
        width: The size of a feature vector.
        hidden, depth: The width and number of the residual convolutions over time.
        dropout: Inside the residual convolutions.
        augment: In training mode, mirror and shift each clip, and vary how far it moves.
    """

    reads = "face"

    def __init__(
        self, width: int = 48, hidden: int = 96, depth: int = 2, dropout: float = 0.0, augment: bool = False
    ) -> None:
        super().__init__()
        self.width, self.augment = width, augment
        self.flow = flow.Flow()
        self.stem = nn.Sequential(
            nn.Conv2d(flow.CHANNELS, 16, (4, 4), 2, 1), nn.ReLU(), nn.Conv2d(16, 32, (4, 3), (2, 1), (1, 0))
        )
        self.trunk = _Trunk(32 * flow.ROWS // 4, hidden, width, depth, dropout)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        memo = Memo.active() if inputs.is_cpu and not torch.is_grad_enabled() and not self.training else None
        x = self._remembered(inputs, mask, memo) if memo else self._per_frame(inputs, mask, mask)
        return self.trunk(unpack(x, mask), mask)

    def _per_frame(self, crops: Tensor, mask: Tensor, wanted: Tensor) -> Tensor:
        """Return a row for each wanted frame. It depends on that frame and the one before, and on nothing else."""
        with torch.autocast(crops.device.type, enabled=False):
            maps = self._maps(crops, mask)
            if self.training and self.augment:
                maps = _other_view(maps)
        maps = maps[wanted].clamp(-3, 3).to(self.trunk.enter.weight.dtype)  # Cuts and hands would drown the lips.
        # In a turned face the mouth may lie anywhere from left to right, but its height stays.
        return self.stem(maps.contiguous(memory_format=torch.channels_last)).relu().mean(3).flatten(1)

    def _remembered(self, crops: Tensor, mask: Tensor, memo: Memo) -> Tensor:
        frames, follows = crops[mask], _follows(mask)[mask]
        pixels = [frame.tobytes() for frame in frames.numpy()]
        keys = [(pixels[index - 1], pixels[index]) if pair else None for index, pair in enumerate(follows.tolist())]

        def compute(positions: list[int]) -> Tensor:
            pairs = torch.tensor(positions)[:, None] + torch.tensor([-1, 0])
            later = torch.tensor([False, True]).expand_as(pairs)
            return self._per_frame(frames[pairs], later | follows[positions, None], later)

        return memo.rows(keys, compute).to(self.trunk.enter.weight.dtype)

    def _maps(self, crops: Tensor, mask: Tensor) -> Tensor:
        """Return the flow that leads to each frame, or zeros where the frame before is absent."""
        frames, maps = crops.flatten(0, 1), []
        size = _CPU_CHUNK if crops.is_cpu else _GPU_CHUNK
        for start in range(0, len(frames), size):
            part = frames[max(start - 1, 0) : start + size].float()
            if part.shape[1:] != (flow.SIDE, flow.SIDE):
                part = F.interpolate(part[:, None], flow.SIDE, mode="bilinear", antialias=True)[:, 0]
            part = part - part.mean((1, 2), keepdim=True)
            part = part / (part.square().mean((1, 2), keepdim=True) + 16).sqrt()
            part = part if start else torch.cat([part[:1], part])
            maps.append(self.flow(part))
        return zero_absent(torch.cat(maps).unflatten(0, mask.shape), _follows(mask))


class _Trunk(nn.Module):
    """Residual convolutions of kernel 3. As linear layers over stacked frames they train faster on a CPU."""

    def __init__(self, inputs: int, hidden: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.enter = nn.Linear(inputs, hidden)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(depth))
        self.convs = nn.ModuleList(nn.Linear(3 * hidden, hidden) for _ in range(depth))
        self.dropout = nn.Dropout(dropout)
        self.leave = nn.Sequential(nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.enter(x)
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = x + conv(_taps(self.dropout(F.gelu(norm(x))), mask))
        return self.leave(x)


def sum_around(x: Tensor, past: int, future: int) -> Tensor:
    """Sum ``[B, T, C]`` over each frame, the ``past`` frames before it and the ``future`` ones after it."""
    return F.pad(x, (0, 0, past, future)).unfold(1, past + future + 1, 1).sum(-1)


def _follows(mask: Tensor) -> Tensor:
    """Return which frames are present and come right after another."""
    return mask & F.pad(mask, (1, 0))[:, :-1]


def _taps(x: Tensor, mask: Tensor) -> Tensor:
    x = F.pad(zero_absent(x, mask), (0, 0, 1, 1))
    return torch.cat([x[:, :-2], x[:, 1:-1], x[:, 2:]], -1)


def _lip_shape(points: Tensor) -> Tensor:
    """Map ``[B, T, K, 3]`` to lip and jaw positions in the head's own plane, in head widths, the two sides averaged."""

    def pick(*indices: int) -> Tensor:
        return points[:, :, [LANDMARK_POINTS.index(index) for index in indices]]

    across = pick(263, 362, 356, 454).mean(2) - pick(33, 133, 127, 234).mean(2)
    size = across.norm(dim=-1, keepdim=True).clamp(min=1e-6)
    across = across / size
    down = pick(4, 197, 234, 454).mean(2) - pick(10, 151).mean(2)
    down = F.normalize(down - (down * across).sum(-1, keepdim=True) * across, dim=-1)
    centred = pick(*_LEFT, *_RIGHT, *_MIDDLE) - pick(*RIGID_POINTS).mean(2, keepdim=True)
    flat = centred @ torch.stack([across, down], -1) / size[..., None]
    left, right, middle = flat.split([len(_LEFT), len(_RIGHT), len(_MIDDLE)], 2)
    return torch.cat([(left + right * right.new_tensor([-1, 1])) / 2, middle], 2).flatten(2)


def _other_recording(power: Tensor) -> Tensor:
    clips, frames, bins = power.shape
    decay, wet, hiss, stretch, shift, cutoff = torch.rand(6, clips, 1, 1, device=power.device)
    delays = torch.arange(32, device=power.device)
    room = (0.5 * wet**2 * (-delays / (1 + 9 * decay)).exp()).where(delays > 0, 1)
    room = room.flip(2).repeat_interleave(bins, 0)
    power = F.conv1d(F.pad(power.mT, (31, 0)).flatten(0, 1), room, groups=clips * bins).view(clips, bins, frames).mT
    level = power.mean(1, keepdim=True).sqrt()
    power = (
        power + level * level.mean(2, keepdim=True) * 10 ** (-0.7 - 3 * hiss) * (0.4 * torch.randn_like(power)).exp()
    )
    bands = torch.arange(bins, device=power.device)
    source = (bands * (0.85 + 0.3 * stretch) + (shift - 0.5) * bins / 12).clamp(0, bins - 1)
    power = power @ (1 - (source - bands[:, None]).abs()).clamp(min=0)
    tone = F.interpolate(torch.randn(clips, 1, 5, device=power.device), bins, mode="linear").exp()
    return power * tone.where(bands < bins * (0.7 + 1.5 * cutoff), 1e-7)  # One clip in five loses its top bands.


def _other_face(motion: Tensor) -> Tensor:
    clips, frames, width = motion.shape

    def normal(*shape: int) -> Tensor:
        return torch.randn(clips, *shape, device=motion.device)

    blend, jitter, drift = torch.rand(3, clips, 1, 1, device=motion.device)
    motion = motion * (0.3 * normal(1, 1) + 0.2 * normal(1, width)).exp()
    motion = motion + 0.5 * blend * motion @ normal(width, width) / width**0.5
    # A mesh errs in shapes that a mouth can make, so jitter is drawn from the batch's own frames.
    shapes = motion.flatten(0, 1)[torch.randint(clips * frames, (clips, frames), device=motion.device)]
    slow = F.interpolate(shapes[:, ::12].mT, frames, mode="linear").mT  # Smiles and turns of the head.
    return motion + 0.5 * jitter**3 * (normal(frames, width) + shapes * normal(frames, 1)) + drift**2 * slow


def _other_view(maps: Tensor) -> Tensor:
    clips, _, channels, rows, columns = maps.shape
    flip, up, aside = torch.rand(3, clips, 1, 1, device=maps.device)
    gain = (0.25 * torch.randn(clips, 1, 1, device=maps.device) + 0.15 * torch.randn_like(maps[:, 0, :, :1, 0])).exp()
    gain[:, :1] *= (flip - 0.5).sign()
    row = (torch.arange(rows, device=maps.device)[:, None] + 3 * up - 1.5).round().clamp(0, rows - 1)
    across = (torch.arange(columns, device=maps.device) - (columns - 1) / 2) * (flip - 0.5).sign()
    column = (across + (columns - 1) / 2 + 3 * aside - 1.5).round().clamp(0, columns - 1)
    index = (row * columns + column).long().view(clips, 1, 1, -1).expand(-1, maps.shape[1], channels, -1)
    return (maps.flatten(3).gather(3, index) * gain[:, None]).view_as(maps)


SMALL = ModelConfig(
    audio={"name": "logmel", "hidden": 128, "depth": 3, "augment": True},
    face={"name": "motion", "hidden": 96, "depth": 3, "augment": True},
    mouth={"name": "landmarks", "hidden": 128, "depth": 3, "augment": True},
    dim=48,
    depth=1,
    heads=2,
    ffn_dim=96,
    dropout=0.0,
    synchrony=True,
    face_synchrony=True,
    head_dim=32,
    head_heads=2,
    head_ffn_dim=64,
    modality_dropout={"audio": 0.1, "zeroed_audio": 0.05, "face": 0.05, "mouth": 0.2},
    preprocessing=Preprocessing(face_size=flow.SIDE, box_scale=1.1, frame_rate=25),
)
