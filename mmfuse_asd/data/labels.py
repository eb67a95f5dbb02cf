"""What the annotations say about one video: faces with their labels, or labels for spans of time."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmfuse_asd.data.store import UNLABELLED, StoredTrack
from mmfuse_asd.errors import InputError
from mmfuse_asd.video.given import Boxes


@dataclass(frozen=True)
class FaceLabels:
    """A video's faces, each with a box and a label in some of its frames."""

    boxes: Boxes
    labels: dict[str, np.ndarray]

    def boxes_digest(self) -> str:
        return _digest(json.dumps(list(self.boxes)), *(array for face in self.boxes.values() for array in face))

    def digest(self) -> str:
        return _digest(self.boxes_digest(), *(self.labels[name] for name in self.boxes))

    def label(self, tracks: Sequence[StoredTrack], duration: float | None = None) -> list[np.ndarray]:
        """Return the label of each row of each track. Rows outside the video were refused as it was read."""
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

    def label(self, tracks: Sequence[StoredTrack], duration: float | None = None) -> list[np.ndarray]:
        """Return the label of each row of each track. Where spans overlap, speaking wins."""
        faces = [(track.row_times, track.row_boxes) for track in tracks]
        labels = [np.full(len(times), UNLABELLED, np.int8) for times, _ in faces]
        for (start, end, label, x, y), line in zip(self.spans, self.lines, strict=True):
            # Otherwise times in frames or milliseconds would leave the speaker labelled as not speaking.
            if duration is not None and start > duration:
                raise InputError(
                    f"line {line} starts at {start:g} s, but the video ends at {duration:.1f} s; "
                    "give times in seconds, and the uncut video"
                )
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


def _holds(boxes: np.ndarray, x: float, y: float) -> np.ndarray:
    if np.isnan(x):
        return np.ones(len(boxes), bool)
    left, top, right, bottom = boxes.T
    return (left <= x) & (x <= right) & (top <= y) & (y <= bottom)


def _digest(text: str, *arrays: np.ndarray) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()[:16]
