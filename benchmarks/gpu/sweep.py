"""Search for the fastest tiles of each kernel, and write them into the source."""

import itertools
import re
import time
from pathlib import Path

from mmfuse.backends.triton.tiles import Tiles, Tiling

GAIN = 1.02  # what new tiles must win by, so that noise does not change the table


def candidates(current: Tiles) -> list[Tiles]:
    """Return other tiles, those most like the current ones first, as time may run out."""
    shapes = [(16, 4), (32, 4), (32, 8)] if current.rows < 64 else [(64, 4), (128, 4), (128, 8)]
    widths = [width for width in (16, 32, 64, 128) if current.columns / 2 <= width <= current.columns * 2]
    found = []
    for (rows, warps), columns, stages in itertools.product(shapes, widths, (2, 3, 4)):
        cap = 128 if warps == 8 else 168  # two and three programs on a multiprocessor
        found += [Tiles(rows, columns, warps, stages, registers) for registers in (None, cap)]
    others = [tiles for tiles in found if tiles != current]
    return sorted(others, key=lambda tiles: sum(a != b for a, b in zip(tiles, current, strict=True)))


def tune(tiling: Tiling, trials, deadline: float) -> tuple[Tiling, list[str]]:
    """Improve one kernel after the other with :class:`Trials`. Return the result, and a line on each kernel."""
    lines = []
    for index, kernel in enumerate(Tiling._fields):
        now = time.monotonic()
        share = (deadline - now) / (len(Tiling._fields) - index)
        options = [tiling._replace(**{kernel: tiles}) for tiles in candidates(getattr(tiling, kernel))]
        backward = kernel != "forward"
        before = trials.duration(tiling, backward)
        durations = {option: trials.duration(option, backward) for option in trials.sound(options, now + share * 0.6)}

        # Only now are the winners compiled with every feature on, which takes several times as long.
        faster = sorted((option for option in durations if durations[option] * GAIN < before), key=durations.get)
        proven = trials.sound(faster, now + share, thorough=True)
        tiling = next((option for option in proven if not trials.errors(option)), tiling)
        gain = before / durations.get(tiling, before)
        lines.append(
            f"- {kernel}: timed {len(durations)} of {len(options)} other tiles; the rest spill, do not fit or came too "
            f"late. {_source(getattr(tiling, kernel))} makes its pass {gain:.2f}x as fast as before."
        )
    return tiling, lines


def write_row(path: Path, table: str, row: tuple[int, int], tiling: Tiling) -> None:
    """Replace one row of one table in tiles.py."""
    head, title, rest = path.read_text().partition(f'"{table}": {{')
    line = f"{row}: Tiling({', '.join(map(_source, tiling))}),"
    rest, found = re.subn(rf"{re.escape(str(row))}: Tiling.*", line, rest, count=1)
    if not found:
        raise ValueError(f"{path} has no row {row} in a table {table!r}")
    draft = path.with_suffix(".draft")
    draft.write_text(head + title + rest)
    draft.replace(path)


def _source(tiles: Tiles) -> str:
    return f"Tiles({', '.join(str(value) for value in tiles if value is not None)})"
