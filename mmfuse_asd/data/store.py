"""Reading a store of prepared face tracks. ``docs/formats/store.md`` describes its files."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmfuse_asd.clips import Clip
from mmfuse_asd.errors import InputError
from mmfuse_asd.preprocessing import LANDMARK_POINTS, MOUTH_SIZE, SAMPLE_RATE, Preprocessing

FORMAT = 1
UNLABELLED = -1
#: Audio is kept in blocks of this many samples, so that faces of one scene share theirs.
BLOCK = 4000


def frame_dtype(preprocessing: Preprocessing) -> np.dtype:
    """Return the record that ``frames.bin`` holds for each frame."""
    kinds = {
        "face": ("u1", (preprocessing.face_size,) * 2),
        "mouth": ("u1", (MOUTH_SIZE,) * 2),
        "landmarks": ("<f4", (len(LANDMARK_POINTS), 3)),
    }
    return np.dtype([(name, *kinds[name]) for name in preprocessing.inputs])


def nearest(known: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of the rising times ``known``, which is how rows and frames are paired."""
    return np.searchsorted((known[1:] + known[:-1]) / 2, times)


def video_folder(store: Path, video_id: str) -> Path:
    """Return a video's folder, whose name is legal and distinct on any file system."""
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", video_id)[-60:]
    return store / "videos" / f"{readable}-{hashlib.sha256(video_id.encode()).hexdigest()[:10]}"


def read_record(path: Path) -> dict[str, Any]:
    """Return one of a store's JSON files, or an empty record if it has not been written."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); delete its folder and run prepare again") from error


def read_header(folder: Path) -> dict[str, Any]:
    """Return the contents of ``store.json``."""
    header = read_record(folder / "store.json") if folder.is_dir() else {}
    if "format" not in header:
        raise InputError(f"{folder} is not a store; make one with `mmfuse-asd prepare`")
    if header["format"] != FORMAT:
        raise InputError(f"{folder} has store format {header['format']}; this release reads format {FORMAT}")
    return header


class StoredVideo:
    """The files of one video. The small arrays are read once; crops and audio are mapped for each read."""

    def __init__(self, folder: Path, preprocessing: Preprocessing) -> None:
        self.folder = folder
        self.preprocessing = preprocessing
        self.record = read_record(folder / "media" / "tracks.json")

    def tracks(self) -> list["StoredTrack"]:
        return [
            StoredTrack(self.record["video_id"], entry["id"], self, entry) for entry in self.record.get("tracks", [])
        ]

    @cached_property
    def frames(self) -> np.ndarray:
        return np.load(self.folder / "media" / "index.npy")

    @cached_property
    def labels(self) -> dict[str, np.ndarray]:
        with np.load(self.folder / "labels.npz") as arrays:
            return dict(arrays)

    def rows(self) -> np.ndarray:
        return np.load(self.folder / "media" / "rows.npy", mmap_mode="r")

    def mapped(self, name: str, dtype: np.dtype, count: int) -> np.ndarray:
        """Map the first ``count`` records of a file."""
        path = self.folder / "media" / name
        if path.stat().st_size < count * dtype.itemsize:
            raise InputError(f"{path} is cut short; delete {self.folder} and run prepare again")
        return np.asarray(np.memmap(path, dtype, "r", shape=count))


@dataclass(frozen=True, eq=False)
class StoredTrack:
    """One face. Its *frames* are what a model is given; its *rows* are what the annotations list and what is scored.

    ``len(track)`` is the number of frames, and reads nothing.
    """

    video_id: str
    entity_id: str
    _video: StoredVideo
    _entry: dict[str, Any]

    def __repr__(self) -> str:
        return f"StoredTrack({self.video_id!r}, {self.entity_id!r}, {len(self)} frames)"

    def __len__(self) -> int:
        first, stop = self._entry["frames"]
        return stop - first

    @property
    def times(self) -> np.ndarray:
        """float64 ``[T]``: each frame's time in seconds."""
        return self._video.frames["time"][slice(*self._entry["frames"])].copy()

    @property
    def labels(self) -> np.ndarray:
        """int8 ``[T]``: 1 for audibly speaking, 0 for not, -1 for unlabelled."""
        return self._video.labels["frames"][slice(*self._entry["frames"])].copy()

    @property
    def row_times(self) -> np.ndarray:
        """float64 ``[N]``: each row's time in seconds."""
        return np.array(self._video.rows()["time"][slice(*self._entry["rows"])])

    @property
    def row_boxes(self) -> np.ndarray:
        """float64 ``[N, 4]``: each row's box, as fractions of the picture."""
        return np.array(self._video.rows()["box"][slice(*self._entry["rows"])])

    @property
    def row_labels(self) -> np.ndarray:
        """int8 ``[N]``, with the values of :attr:`labels`."""
        return self._video.labels["rows"][slice(*self._entry["rows"])].copy()

    def clip(self, start: float = -math.inf, end: float = math.inf) -> tuple[Clip, np.ndarray]:
        """Read the frames and the audio from ``start`` up to ``end`` seconds, and those frames' labels.

        Without arguments that is the whole track, with the audio of every window that detection would give it.
        The arrays are the caller's to change.
        """
        video, (first, stop) = self._video, self._entry["frames"]
        frames = slice(*(first + np.searchsorted(video.frames["time"][first:stop], [start, end])))
        index = video.frames[frames]
        values = self._audio(start, end)
        if inputs := video.preprocessing.inputs:
            records = video.mapped("frames.bin", frame_dtype(video.preprocessing), stop)[frames]
            for name in inputs:
                values |= {name: records[name].copy(), f"{name}_seen": index[name].copy()}
        return Clip(times=index["time"].copy(), **values), video.labels["frames"][frames].copy()

    def _audio(self, start: float, end: float) -> dict[str, Any]:
        if (audio := self._entry["audio"]) is None:
            return {}
        span = (np.array([start, end]) - audio["start"]) * SAMPLE_RATE
        low, high = span.clip(0, audio["samples"]).round().astype(int).tolist()
        if low >= high:
            return {}
        first, stop = audio["lead"] + low, audio["lead"] + high
        blocks = audio["blocks"][first // BLOCK : math.ceil(stop / BLOCK)]
        stored = self._video.mapped("audio.bin", np.dtype((np.void, 4 * BLOCK)), max(blocks) + 1)
        samples = stored[blocks].view("<f4")[first % BLOCK :][: high - low]
        missing = np.isnan(samples)
        if missing.all():
            return {}
        samples[missing] = 0
        return {"audio": samples, "audio_seen": ~missing, "audio_start": audio["start"] + low / SAMPLE_RATE}


class Store:
    """Prepared face tracks with their labels: a sequence of :class:`StoredTrack`.

    It holds no open file, so it can be handed to data-loader workers.

    Args:
        folder: The output of ``mmfuse-asd prepare``. An unfinished one is an error.

    Attributes:
        tracks: Every track, by video and then in the order prepared.
        preprocessing: How the tracks were made.
        missing: For each annotated video that could not be used, the reason.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        header = read_header(self.folder)
        self.preprocessing = Preprocessing.from_dict(header["preprocessing"])
        self.tracks: list[StoredTrack] = []
        self.missing: dict[str, str] = {}
        unfinished = []
        for video_id, digest in header["videos"].items():
            place = video_folder(self.folder.resolve(), video_id)
            status = read_record(place / "status.json")
            if status.get("annotations") != digest:
                unfinished.append(video_id)
            elif status["problem"]:
                self.missing[video_id] = status["problem"]
            elif tracks := StoredVideo(place, self.preprocessing).tracks():
                self.tracks += tracks
            else:
                unfinished.append(video_id)
        if unfinished:
            raise InputError(
                f"{folder} is unfinished: {len(unfinished)} of {len(header['videos'])} videos are not prepared yet, "
                f"such as {unfinished[0]}; run the same prepare command again, for every shard"
            )

    def __len__(self) -> int:
        return len(self.tracks)

    def __getitem__(self, index: int) -> StoredTrack:
        return self.tracks[index]

    def __iter__(self) -> Iterator[StoredTrack]:
        return iter(self.tracks)

    def require(self, needed: Preprocessing) -> None:
        """Raise unless these tracks can feed a model whose preprocessing is ``needed``."""
        have = self.preprocessing
        # Windows matter because they decide how much audio is kept around a track.
        names = ["frame_rate", "window", "overlap", "audio_span"]
        names += ["face_size", "box_scale"] if "face" in needed.inputs else []
        differing = [name for name in names if getattr(have, name) != getattr(needed, name)]
        differing += [] if set(needed.inputs) <= set(have.inputs) else ["inputs"]
        if differing:
            details = "; ".join(f"{name} is {getattr(have, name)}, not {getattr(needed, name)}" for name in differing)
            raise InputError(f"{self.folder} was prepared for another model ({details}); run prepare with this --model")
