"""Optical flow within a face crop, less the motion of the head and of its box. Nothing here is learnt."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: The side of the crops, and the rows, columns and channels of what is made of them.
SIDE, ROWS, COLUMNS, CHANNELS = 48, 16, 12, 4
_TOP = SIDE // 3  # Nothing above this row moves with speech.
# Gradients weaker than this, in a crop of unit contrast, are mostly noise.
_FAINT = 0.004


class Flow(nn.Module):
    """Lucas and Kanade's flow from the nose down, after the earlier crop has been laid on the later one."""

    def __init__(self) -> None:
        super().__init__()
        places = _places(SIDE // 2)
        # Not buffers: `module.bfloat16()` must not round them.
        self._tables: tuple[Tensor, ...] = (
            _windows(SIDE, SIDE // 2),
            places,
            torch.where(places[1] < 0.3, 1.0, 0.2) * (1 - places[0] ** 2),  # The jaw and the background count less.
            _places(SIDE)[:, _TOP * SIDE :].contiguous(),
            _windows(ROWS, ROWS, 1.5),
            _windows(SIDE, COLUMNS),
        )

    def forward(self, crops: Tensor) -> Tensor:
        """Map consecutive float32 ``[N + 1, 48, 48]`` of unit contrast to ``[N, 4, 16, 12]``.

        The channels are the flow to the right and down, the change of brightness, and the strength of level edges.
        """
        self._tables = tuple(table.to(crops.device) for table in self._tables)
        halve, _, _, lower_places, rows, columns = self._tables
        small = _pairs(crops) @ halve.T / 2
        shift = self._head_motion(small[:-1], small[1:])
        grid = (torch.eye(2, 3, device=crops.device) - shift) @ lower_places
        grid = grid.unflatten(2, (-1, SIDE)).permute(0, 2, 3, 1)
        before = F.grid_sample(crops[:-1, None], grid, padding_mode="border", align_corners=False)[:, 0]
        dx, dy, dt = _derivatives(before, crops[1:, _TOP:])
        products = (dx * dx, dx * dy, dy * dy, dx * dt, dy * dt, dt)
        xx, xy, yy, xt, yt, change = (torch.stack([_pairs(p) @ columns.T for p in products]).mT @ (rows.T / 2)).mT
        # What is left of the head's motion is the same everywhere.
        right, down = _solve(*(moment.mean((1, 2), keepdim=True) for moment in (xx, xy, yy, xt, yt)))
        right, down = _solve(xx, xy, yy, xt + xx * right + xy * down, yt + xy * right + yy * down)
        return torch.stack([5 * right, 5 * down, 12 * change, 3 * yy.sqrt()], 1)

    def _head_motion(self, before: Tensor, after: Tensor) -> Tensor:
        """Return ``[N, 2, 3]``: the affine displacement that best explains the change, in half sides."""
        _, places, weights, *_ = self._tables
        dx, dy, dt = (values.flatten(1)[:, None] for values in _derivatives(before, after))
        slopes = torch.cat([dx * places, dy * places], 1)
        weighted = slopes * weights
        normal = weighted @ slopes.mT + 0.1 * torch.eye(6, device=after.device)
        return -torch.linalg.solve_ex(normal, weighted @ dt.mT)[0].view(-1, 2, 3) * 2 / after.shape[2]


def _pairs(images: Tensor) -> Tensor:
    return images[:, ::2] + images[:, 1::2]


def _derivatives(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the change along x and y, which is zero on the rim, and from one crop to the other."""
    middle = (before + after) / 4
    dx, dy = F.pad(middle[:, :, 2:] - middle[:, :, :-2], (1, 1)), F.pad(middle[:, 2:] - middle[:, :-2], (0, 0, 1, 1))
    return dx, dy, after - before


def _solve(xx: Tensor, xy: Tensor, yy: Tensor, xt: Tensor, yt: Tensor) -> tuple[Tensor, Tensor]:
    xx, yy = xx + _FAINT, yy + _FAINT
    determinant = xx * yy - xy * xy
    return (xy * yt - yy * xt) / determinant, (xy * xt - xx * yt) / determinant


def _places(side: int) -> Tensor:
    """Return ``[3, side * side]``: each pixel's x and y from -1 to 1, and a one."""
    steps = (torch.arange(side) + 0.5) * 2 / side - 1
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1)


def _windows(pixels: int, cells: int, reach: float = 1) -> Tensor:
    """Return ``[cells, pixels]``: triangles that each add up to 1, and reach so many cells each way."""
    distance = (torch.arange(pixels) + 0.5) * cells / pixels - (torch.arange(cells)[:, None] + 0.5)
    return F.normalize((reach - distance.abs()).clamp(min=0), p=1, dim=1)
