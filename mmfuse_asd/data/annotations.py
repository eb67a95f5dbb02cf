"""What the annotations say about each video: faces with their labels, or labels for spans of time."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from mmfuse_asd.data.asw import is_asw, read_asw
from mmfuse_asd.data.ava import COLUMNS, ava_rows, checked_rows, tracks_of
from mmfuse_asd.data.store import StoredTrack
from mmfuse_asd.data.table import UNLABELLED, Table, files_in
from mmfuse_asd.errors import InputError

Boxes = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class FaceLabels:
    """A video's faces, each with a box and a label in some of its frames."""

    boxes: Boxes
    labels: dict[str, np.ndarray]

    def boxes_digest(self) -> str:
        return _digest(json.dumps(list(self.boxes)), *(array for face in self.boxes.values() for array in face))

    def digest(self) -> str:
        return _digest(self.boxes_digest(), *(self.labels[name] for name in self.boxes))

    def label(self, tracks: Sequence[StoredTrack]) -> list[np.ndarray]:
        """Return the label of each row of each track."""
        return [self.labels[track.entity_id] for track in tracks]


@dataclass(frozen=True)
class SpanLabels:
    """Labels for spans of a video whose faces are yet to be found."""

    #: ``[N, 5]``: start, end, label, and the x and y of a point in the face meant (NaN if none is given).
    spans: np.ndarray
    lines: np.ndarray
    boxes = None

    def boxes_digest(self) -> str:
        return "found"

    def digest(self) -> str:
        return _digest("spans", self.spans)

    def label(self, tracks: Sequence[StoredTrack]) -> list[np.ndarray]:
        """Return the label of each row of each track. Where spans overlap, speaking wins."""
        faces = [(track.row_times, track.row_boxes) for track in tracks]
        labels = [np.full(len(times), UNLABELLED, np.int8) for times, _ in faces]
        for (start, end, label, x, y), line in zip(self.spans, self.lines, strict=True):
            meant = [(start <= times) & (times < end) & _holds(boxes, x, y) for times, boxes in faces]
            moments = np.concatenate([times[rows] for (times, _), rows in zip(faces, meant, strict=True)])
            if label == 1 and len(np.unique(moments)) < len(moments):
                raise InputError(f"line {line} fits several faces; give an x and y inside the speaking one alone")
            # Otherwise a point that just misses the speaker would leave that face labelled as not speaking.
            if not len(moments) and not np.isnan(x) and any(((start <= t) & (t < end)).any() for t, _ in faces):
                raise InputError(f"line {line} points at no face (x = {x}, y = {y})")
            for face, rows in zip(labels, meant, strict=True):
                face[rows] = np.maximum(face[rows], label)
        if all((face == UNLABELLED).all() for face in labels):
            raise InputError("no face was found at the times and places that are labelled")
        return labels


VideoLabels = FaceLabels | SpanLabels


def read_annotations(path: str | Path) -> dict[str, VideoLabels]:
    """Read AVA-style CSV, span CSV or ASW's JSON, from a file or a folder, and return the labels of each video."""
    path = Path(path)
    if is_asw(path):
        return _by_face(read_asw(path))
    faces, spans = [], []
    for file in files_in(path, ".csv"):
        table = Table(file, COLUMNS)
        if "start" in table and "frame_timestamp" not in table:
            spans.append(_span_rows(table))
        else:
            faces.append(ava_rows(table))
    if faces and spans:
        raise InputError(f"{path} mixes files of boxes with files of spans; prepare each kind into its own store")
    if faces:
        return _by_face(checked_rows(faces, path))
    rows = pd.concat(spans)
    if rows.empty:
        raise InputError(f"{path} has no rows")
    return {
        str(video_id): SpanLabels(video.drop(columns="video_id").to_numpy(np.float64), video.index.to_numpy())
        for video_id, video in rows.groupby("video_id")
    }


def _by_face(rows: pd.DataFrame) -> dict[str, VideoLabels]:
    rows = rows.sort_values("frame_timestamp", kind="stable")
    return {
        str(video_id): FaceLabels(
            tracks_of(video), {str(name): face.to_numpy() for name, face in video.groupby("entity_id")["label"]}
        )
        for video_id, video in rows.groupby("video_id")
    }


def _span_rows(table: Table) -> pd.DataFrame:
    table.require("video_id", "start", "end", "label")
    start, end = table.numbers("start", empty=0), table.numbers("end", empty=np.inf)
    table.reject((start < 0) | (end <= start), "a span needs 0 <= start < end", "start", "end")
    x = y = np.full(len(start), np.nan)
    if "x" in table or "y" in table:
        table.require("x", "y")
        x, y = table.numbers("x", empty=np.nan), table.numbers("y", empty=np.nan)
        table.reject(np.isnan(x) != np.isnan(y), "give both x and y, or neither")
        outside = np.maximum(np.abs(x - 0.5), np.abs(y - 0.5)) > 0.5
        table.reject(outside, "the point seems to be in pixels; divide by the picture's width and height", "x", "y")
    columns = {"video_id": table.text("video_id"), "start": start, "end": end, "label": table.labels(), "x": x, "y": y}
    return pd.DataFrame(columns, index=table.cells.index)


def _holds(boxes: np.ndarray, x: float, y: float) -> np.ndarray:
    if np.isnan(x):
        return np.ones(len(boxes), bool)
    return ((boxes[:, :2] <= [x, y]) & (boxes[:, 2:] >= [x, y])).all(1)


def _digest(text: str, *arrays: np.ndarray) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()[:16]
