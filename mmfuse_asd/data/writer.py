"""Writing a store. Each step is atomic, and a video counts only once its status is written."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mmfuse_asd.clips import Clip
from mmfuse_asd.data.store import (
    BLOCK,
    FORMAT,
    UNLABELLED,
    StoredTrack,
    StoredVideo,
    frame_dtype,
    nearest,
    read_header,
    read_record,
    video_folder,
)
from mmfuse_asd.errors import InputError
from mmfuse_asd.files import atomic
from mmfuse_asd.preprocessing import SAMPLE_RATE, Preprocessing
from mmfuse_asd.video import FaceTrack

_ROW = np.dtype([("time", "<f8"), ("box", "<f8", 4)])
_FRAMES_PER_WRITE = 256


def start_store(folder: Path, preprocessing: Preprocessing, videos: Mapping[str, str]) -> None:
    """Create a store, or take up an existing one, for these videos and the digests of their annotations."""
    # Looked at in this order because another rank may be creating the same store.
    if folder.exists() and any(not item.name.startswith(".") for item in folder.iterdir()):
        if not (folder / "store.json").exists():
            raise InputError(f"{folder} holds other files; prepare into a new or empty folder")
        header = read_header(folder)
        if Preprocessing.from_dict(header["preprocessing"]) != preprocessing:
            raise InputError(f"{folder} was prepared with other settings ({header['preprocessing']}); use a new folder")
        if videos.keys().isdisjoint(header["videos"]) and any(folder.glob("videos/*/media")):
            raise InputError(f"{folder} holds other videos, such as {next(iter(header['videos']))}; use a new folder")
    record = {"format": FORMAT, "preprocessing": preprocessing.to_dict(), "videos": dict(sorted(videos.items()))}
    _write_record(folder / "store.json", record)


class VideoWriter:
    """Writes one video of a store: its media, then its labels, then its status."""

    def __init__(self, store: Path, video_id: str, preprocessing: Preprocessing) -> None:
        self.folder = video_folder(store, video_id)
        self.video_id = video_id
        self.preprocessing = preprocessing
        for leftover in self.folder.glob(".partial-*"):  # From a run that was killed.
            shutil.rmtree(leftover)

    def stored(self) -> StoredVideo:
        """Return what has been written so far."""
        return StoredVideo(self.folder, self.preprocessing)

    def status(self) -> dict[str, Any]:
        """Return what :meth:`finish` wrote, or nothing if the video is not finished."""
        return read_record(self.folder / "status.json")

    def write_media(
        self, tracks: Iterable[FaceTrack], source: str, duration: Callable[[], float | None] = lambda: None
    ) -> None:
        """Write the tracks as they arrive.

        ``source`` identifies the video and the boxes that they came from. ``duration`` gives the video's length, which
        is known only after the last track.
        """
        index_dtype = np.dtype([("time", "<f8"), *((name, "?") for name in self.preprocessing.inputs)])
        index, rows, entries = [np.zeros(0, index_dtype)], [np.zeros(0, _ROW)], []
        frame_count = row_count = 0
        blocks: dict[bytes, int] = {}
        (self.folder / "status.json").unlink(missing_ok=True)
        with atomic(self.folder / "media") as media:
            media.mkdir()
            with (media / "frames.bin").open("wb") as frames, (media / "audio.bin").open("wb") as audio:
                for track in tracks:
                    index.append(self._write_frames(frames, track.clip, index_dtype))
                    rows.append(np.rec.fromarrays([track.times, track.boxes], dtype=_ROW))
                    entries.append(
                        {
                            "id": track.id,
                            "frames": [frame_count, frame_count := frame_count + len(track.clip)],
                            "rows": [row_count, row_count := row_count + len(track.times)],
                            "audio": _write_audio(audio, track.clip, blocks),
                        }
                    )
            np.save(media / "index.npy", np.concatenate(index))
            np.save(media / "rows.npy", np.concatenate(rows))
            record = {"video_id": self.video_id, "source": source, "duration": duration(), "tracks": entries}
            (media / "tracks.json").write_text(json.dumps(record))

    def _write_frames(self, file: BinaryIO, clip: Clip, index_dtype: np.dtype) -> np.ndarray:
        index = np.zeros(len(clip), index_dtype)
        index["time"] = clip.times
        present = [name for name in self.preprocessing.inputs if getattr(clip, name) is not None]
        for name in present:
            index[name] = getattr(clip, f"{name}_seen")
        for first in range(0, len(clip), _FRAMES_PER_WRITE):
            records = np.zeros(min(_FRAMES_PER_WRITE, len(clip) - first), frame_dtype(self.preprocessing))
            for name in present:
                records[name] = getattr(clip, name)[first : first + len(records)]
            file.write(records.tobytes())
        return index

    def write_labels(self, tracks: Sequence[StoredTrack], labels: Sequence[np.ndarray]) -> None:
        """Write the label of each row of each track, and from those the label of each frame."""
        frames = [_frame_labels(t.times, t.row_times, rows) for t, rows in zip(tracks, labels, strict=True)]
        (self.folder / "status.json").unlink(missing_ok=True)
        with atomic(self.folder / "labels.npz") as path:
            np.savez(path, rows=np.concatenate(labels).astype(np.int8), frames=np.concatenate(frames).astype(np.int8))

    def finish(self, annotations: str, problem: str | None = None, notes: Sequence[str] = ()) -> None:
        """Mark the video as done for the annotations with this digest, or as unusable because of ``problem``."""
        _write_record(self.folder / "status.json", {"annotations": annotations, "problem": problem, "notes": notes})


def _write_audio(file: BinaryIO, clip: Clip, known: dict[bytes, int]) -> dict[str, Any] | None:
    """Append the blocks of a clip's audio that are not in the file yet, and return the track's audio entry."""
    if clip.audio is None or clip.audio_seen is None:
        return None
    lead = round(clip.audio_start * SAMPLE_RATE) % BLOCK  # Blocks lie on the video's clock, not on the track's.
    samples = np.where(clip.audio_seen, clip.audio, np.nan).astype("<f4")
    padded = np.pad(samples, (lead, -(lead + len(samples)) % BLOCK), constant_values=np.nan)
    blocks = []
    for block in padded.reshape(-1, BLOCK):
        key = hashlib.sha256(block).digest()
        if key not in known:
            known[key] = len(known)
            file.write(block.tobytes())
        blocks.append(known[key])
    return {"start": float(clip.audio_start), "samples": len(samples), "lead": lead, "blocks": blocks}


def _frame_labels(times: np.ndarray, row_times: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give each frame the label of its nearest row, unless the frame lies in a gap between rows."""
    rows = nearest(row_times, times)
    # Over half a step, because AVA rounds its times to 0.01 s.
    reach = 0.75 * np.median(np.diff(row_times)) if len(row_times) > 1 else np.inf
    return np.where(np.abs(row_times[rows] - times) <= reach, labels[rows], UNLABELLED)


def _write_record(path: Path, record: dict[str, Any]) -> None:
    with atomic(path) as new:
        new.write_text(json.dumps(record, indent=1))
