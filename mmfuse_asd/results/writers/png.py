"""A picture of who spoke when, with a face for each track."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage

from mmfuse_asd.media.picture import square_view
from mmfuse_asd.media.video import Video
from mmfuse_asd.results.result import Progress, Result
from mmfuse_asd.results.track import HOLE, Track

DPI, WIDTH, ROW, THUMBNAIL = 100, 1400, 60, 52  # pixels
MAX_ROWS, MAX_LABEL = 500, 24


def write(result: Result, path: Path, progress: Progress) -> None:
    """Draw a row for each track: grey where the face is seen, green where it speaks, and its probability."""
    source, tracks = result.video_file(), result.longest_speakers(MAX_ROWS)
    title = result.video.encode(errors="replace").decode()
    if len(tracks) < len(result.tracks):
        title += f" (the {len(tracks)} of {len(result.tracks)} tracks that speak longest)"
    labels = [track.id if len(track.id) <= MAX_LABEL else f"...{track.id[3 - MAX_LABEL :]}" for track in tracks]
    rows, left = max(1, len(tracks)), THUMBNAIL + 35 + 10 * max(map(len, labels), default=0)
    height = rows * ROW + 90
    figure = Figure((WIDTH / DPI, height / DPI), DPI)
    axes = figure.add_axes((left / WIDTH, 50 / height, 1 - (left + 20) / WIDTH, rows * ROW / height))
    axes.set(xlim=(0, max(result.duration, 0.1)), ylim=(rows, 0), xlabel="seconds")
    axes.set_title(title if tracks else f"{title}: no faces", parse_math=False)
    axes.set_yticks(np.arange(len(tracks)) + 0.5, labels, parse_math=False)
    axes.tick_params(axis="y", length=0, pad=(THUMBNAIL + 16) * 72 / DPI)
    for row, (track, face) in enumerate(zip(tracks, _thumbnails(tracks, source), strict=True)):
        for part in np.split(np.arange(len(track.times)), np.flatnonzero(np.diff(track.times) > HOLE) + 1):
            start, end = track.times[part[0]], track.ends[part[-1]]
            axes.broken_barh([(start, end - start)], (row + 0.1, 0.8), color="#e4e4e4")
            axes.plot(track.times[part], row + 0.9 - 0.8 * track.speaking[part], color="#222222", linewidth=0.7)
        axes.broken_barh([(start, end - start) for start, end in track.turns], (row + 0.1, 0.8), facecolor="#5cc878")
        place = {"xycoords": ("axes fraction", "data"), "box_alignment": (1.15, 0.5), "frameon": False}
        axes.add_artist(AnnotationBbox(OffsetImage(face, zoom=72 / DPI), (0, row + 0.5), **place))  # type: ignore[arg-type]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # Matplotlib draws a box in its place.
        figure.savefig(path, format="png", dpi=DPI)


def _thumbnails(tracks: Sequence[Track], source: Path) -> list[np.ndarray]:
    """Return each face from up to a second into its track, when it has usually come into full view."""
    rows = [min(len(track.times) // 2, int(np.searchsorted(track.times, track.times[0] + 1))) for track in tracks]
    waiting = sorted(range(len(tracks)), key=lambda index: -tracks[index].times[rows[index]])
    faces = [np.zeros((THUMBNAIL, THUMBNAIL, 3), np.uint8) for _ in tracks]
    with closing(Video(source).pictures(min((track.times[0] for track in tracks), default=0))) as pictures:
        for picture in pictures:
            while waiting and tracks[waiting[-1]].times[rows[waiting[-1]]] <= picture.time + 0.02:
                index = waiting.pop()
                box = tracks[index].boxes[rows[index]] * np.tile(picture.size, 2)
                faces[index] = picture.rgb(square_view(box, 1.3, THUMBNAIL), THUMBNAIL, THUMBNAIL)
            if not waiting:
                break
    return faces
