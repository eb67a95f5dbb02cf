"""Tile sizes. They depend on the card, the dtype and the head dim, and never on a length."""

from typing import NamedTuple

import torch

from mmfuse.backends.triton.machine import card


class Tiles(NamedTuple):
    """A program owns ``rows`` tokens and loops over the other side ``columns`` at a time."""

    rows: int
    columns: int
    warps: int
    stages: int
    registers: int | None = None  # for each thread; fewer let more programs share a multiprocessor


class Tiling(NamedTuple):
    forward: Tiles
    queries: Tiles  # the gradient of q, and the forward pass under a window
    keys: Tiles  # the gradients of k and v


# By bytes per element and padded head dim. None spills registers under Triton 3.6 or 3.9: check changes with
# benchmarks/compile_kernels.py. `python -m benchmarks.gpu` times others on a GPU and rewrites a row.
TABLES = {
    "hopper": {
        (2, 32): Tiling(Tiles(128, 64, 8, 3, 128), Tiles(64, 64, 4, 3, 168), Tiles(64, 64, 4, 3)),
        (2, 64): Tiling(Tiles(128, 64, 8, 3, 128), Tiles(64, 64, 4, 3, 168), Tiles(64, 64, 4, 3)),
        (2, 128): Tiling(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 8, 3)),
        (4, 32): Tiling(Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 3)),
        (4, 64): Tiling(Tiles(128, 32, 8, 2), Tiles(64, 16, 4, 2), Tiles(16, 32, 4, 2)),
        (4, 128): Tiling(Tiles(16, 32, 4, 2), Tiles(16, 32, 4, 2), Tiles(16, 32, 8, 2)),
    },
    # These fit the smallest shared memory, 99 KB.
    "other": {
        (2, 32): Tiling(Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3, 255)),
        (2, 64): Tiling(Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
        (2, 128): Tiling(Tiles(128, 32, 8, 3), Tiles(64, 32, 8, 3), Tiles(64, 32, 8, 3)),
        (4, 32): Tiling(Tiles(64, 32, 4, 3), Tiles(64, 16, 4, 3), Tiles(64, 16, 4, 3)),
        (4, 64): Tiling(Tiles(64, 16, 4, 2), Tiles(32, 16, 4, 2), Tiles(32, 32, 8, 2)),
        (4, 128): Tiling(Tiles(16, 32, 4, 2), Tiles(16, 16, 4, 2), Tiles(16, 16, 8, 2)),
    },
}


def padded_dim(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


def table_name(capability: int) -> str:
    return "hopper" if capability == 90 else "other"


def choose_tiling(x: torch.Tensor) -> Tiling:
    table = TABLES[table_name(card(x.device))]
    return table[x.element_size(), max(32, padded_dim(int(x.shape[3])))]


def make_room(tiling: Tiling, *, window: bool, cross: bool, shared_heads: bool, learn_slopes: bool) -> Tiling:
    """Adapt a row of the table to the features that take more registers than a plain call."""
    forward, queries, keys = tiling
    if window:
        forward = _narrower(queries) if cross else queries  # whose fewer rows also waste less at a window's edges
        keys = _narrower(keys) if shared_heads else keys
    return Tiling(forward, queries._replace(registers=255) if learn_slopes else queries, keys)


def _narrower(tiles: Tiles) -> Tiles:
    return tiles._replace(columns=max(16, tiles.columns // 2))
