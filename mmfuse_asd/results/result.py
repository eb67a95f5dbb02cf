"""Who spoke when in one video."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from mmfuse_asd.errors import InputError
from mmfuse_asd.files import atomic
from mmfuse_asd.results.track import Track
from mmfuse_asd.results.writers import FORMATS

FORMAT = 2
# The summary lists only so many turns and tracks.
SUMMARY_TURNS, SUMMARY_TRACKS = 5, 10

Progress = Callable[[float, float | None], object]


@dataclass(repr=False)
class Result:
    """The speakers of one video.

    Attributes:
        video: The video's file name.
        duration: The time in seconds at which its last frame ends.
        notes: What the video lacked, in words.
        tracks: Its faces in order of appearance. There may be none.
        given_tracks: Whether the boxes were given rather than found.
        source: Where the video is, for the MP4 and the PNG. It is not saved.
        video_id: What the CSV and the RTTM call the video. By default its stem.
        offset: The seconds by which the sound trails the picture, or None without evidence. It has been corrected for.
        shots: The start and end of each shot. With given boxes, cuts are not looked for and there are none.
    """

    video: str
    duration: float
    notes: list[str]
    tracks: list[Track]
    given_tracks: bool = False
    source: Path | None = field(default=None, compare=False)
    video_id: str = ""
    offset: float | None = None
    shots: list[tuple[float, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.video_id = self.video_id or Path(self.video).stem
        for track in self.tracks:
            track.video_end = self.duration

    def __repr__(self) -> str:
        return f"Result({self.video!r}, duration={self.duration}, {len(self.tracks)} tracks, notes={self.notes})"

    def longest_speakers(self, count: int) -> list[Track]:
        """Return the tracks that speak longest, in order of appearance."""
        ranked = sorted(range(len(self.tracks)), key=lambda index: -self.tracks[index].speaking_time)
        return [self.tracks[index] for index in sorted(ranked[:count])]

    def summary(self) -> str:
        """Return a few lines on who spoke when."""
        faces = f"{len(self.tracks)} face track{'s' * (len(self.tracks) != 1)}" if self.tracks else "no faces"
        lines = [f"{self.video}: {self.duration:.1f} s, {faces}"]
        longest = self.longest_speakers(SUMMARY_TRACKS)
        for track in longest:
            turns = [f"{start:.2f}-{end:.2f}" for start, end in track.turns]
            more = len(turns) - SUMMARY_TURNS
            listed = ", ".join(turns[:SUMMARY_TURNS]) + (f" and {more} more" if more > 0 else "")
            speech = f"speaks for {track.speaking_time:.1f} s: {listed}" if turns else "does not speak"
            lines.append(f"  track {track.id} (seen {track.times[0]:.1f}-{track.ends[-1]:.1f} s) {speech}")
        if len(self.tracks) > len(longest):
            lines.append(f"  and {len(self.tracks) - len(longest)} more that speak no longer")
        lines += [f"  note: {note}" for note in self.notes[:SUMMARY_TRACKS]]
        if len(self.notes) > SUMMARY_TRACKS:
            lines.append(f"  and {len(self.notes) - SUMMARY_TRACKS} more notes")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of the JSON file."""
        return self.header() | {"tracks": [track.to_dict() for track in self.tracks]}

    def header(self) -> dict[str, Any]:
        """Return the same without the tracks."""
        names = ("video", "video_id", "duration", "notes", "given_tracks", "offset")
        shots = [list(shot) for shot in self.shots]
        return {"format": FORMAT, **{name: getattr(self, name) for name in names}, "shots": shots}

    def save(self, path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Write a ``.json``, ``.csv``, ``.rttm``, ``.mp4`` or ``.png`` file, whole or not at all.

        Only the MP4 takes long. While it is written, ``progress`` is called with the seconds done and the duration.
        """
        path = Path(path)
        kind = path.suffix.lower().removeprefix(".")
        if kind not in FORMATS:
            raise InputError(f"{path}: the name must end in one of {', '.join(f'.{name}' for name in FORMATS)}")
        if self.source and self.source.exists() and path.exists() and path.samefile(self.source):
            raise InputError(f"{path} is the video itself; choose another name")
        with atomic(path) as partial:
            import_module(f"mmfuse_asd.results.writers.{kind}").write(self, partial, progress or (lambda *_: None))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, video: str | os.PathLike[str] | None = None) -> "Result":
        """Read a JSON file. ``video`` says where the video is, if not beside it; only the MP4 and the PNG need it."""
        try:
            record = json.loads(Path(path).read_bytes())
            # Format 2 only adds fields, which are empty in a file that lacks them.
            if 1 <= (number := int(record["format"])) <= FORMAT:
                name = str(record["video"])
                return cls(
                    video=name,
                    duration=_number(record["duration"], "the duration"),
                    notes=[str(note) for note in record["notes"]],
                    tracks=[_track(track) for track in record["tracks"]],
                    given_tracks=bool(record.get("given_tracks")),
                    source=(Path(video) if video else Path(path).parent / Path(name).name).absolute(),
                    video_id=str(record.get("video_id", "")),
                    offset=_optional(record, "offset"),
                    shots=[(_number(a, "a shot"), _number(b, "a shot")) for a, b in record.get("shots", [])],
                )
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is not a result of detect: {cause}") from error
        raise InputError(f"{path} has format {number}, and this release reads 1 to {FORMAT}; upgrade mmfuse")

    def video_file(self) -> Path:
        """Return where the video is, for a format that shows its pictures."""
        if self.source is None or not self.source.is_file():
            raise InputError(f"{self.source or self.video} is needed for pictures; pass video= to Result.load")
        return self.source


def _track(record: dict[str, Any]) -> Track:
    times, boxes, speaking = (np.array(record[name], float) for name in ("times", "boxes", "speaking"))
    if times.ndim != 1 or not len(times) or speaking.shape != times.shape or boxes.shape != (len(times), 4):
        raise ValueError(f"track {record['id']} needs one box and one probability for each time")
    if not all(np.isfinite(values).all() for values in (times, boxes, speaking)) or (np.diff(times) <= 0).any():
        raise ValueError(f"track {record['id']} needs finite numbers and rising times")
    return Track(str(record["id"]), times, boxes, speaking, sync=_optional(record, "sync"))


def _optional(record: dict[str, Any], name: str) -> float | None:
    return None if record.get(name) is None else _number(record[name], name)


def _number(value: Any, name: str) -> float:
    if not np.isfinite(number := float(value)):
        raise ValueError(f"{name} must be finite")
    return number
