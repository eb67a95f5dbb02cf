"""From the sightings of one face to its boxes, landmarks and crops in every frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmfuse_asd.clips import Clip
from mmfuse_asd.media.picture import Picture, box_view
from mmfuse_asd.preprocessing import LANDMARK_POINTS, MOUTH_SIZE, Preprocessing
from mmfuse_asd.video.networks import Face

# Shorter failures are interpolated; longer ones are missing observations.
MAX_GAP = 1.0
# Auto-AVSR averages its landmarks over 6 frames on each side, at 25 fps.
SMOOTHING = 0.24
EPSILON = 1e-4

# The eyes, the nose and the mouth: their FaceMesh points, and their places on Auto-AVSR's mean face.
_PARTS = (
    [33, 160, 158, 133, 153, 144],
    [362, 385, 387, 263, 373, 380],
    [98, 97, 2, 326, 327],
    [61, 40, 37, 0, 267, 270, 291, 321, 314, 17, 84, 91, 78, 81, 13, 311, 308, 402, 14, 178],
)
_MEAN_FACE = np.array([102.0739 + 94.2723j, 156.3613 + 93.5782j, 129.0037 + 135.9034j, 129.3134 + 157.8230j])
_AVERAGE_PARTS = np.stack([np.bincount(part, minlength=468) / len(part) for part in _PARTS]).astype(np.float32)
_KEPT = np.array(LANDMARK_POINTS)


@dataclass(eq=False)
class FaceTrack:
    """One face through time, or a stretch of that.

    Attributes:
        id: The given ``entity_id``, or else a number that counts faces in order of appearance.
        times: float64 ``[N]``: the times of the given boxes that lie in the video, or else of the video's own frames.
        boxes: ``[N, 4]``: x1, y1, x2, y2 as fractions of the upright picture.
        clip: The model's input, at the model's frame rate.
    """

    id: str
    times: np.ndarray
    boxes: np.ndarray
    clip: Clip


class Sightings:
    """Where one face was seen, at rising times. The oldest are forgotten once their frames are settled."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.times: list[float] = []
        self.faces: list[Face] = []
        self.ended = False

    def add(self, time: float, face: Face) -> None:
        self.times.append(time)
        self.faces.append(face)

    def forget(self, before: float) -> None:
        count = max(0, int(np.searchsorted(self.times, before - MAX_GAP - SMOOTHING)) - 1)
        del self.times[:count], self.faces[:count]

    def boxes(self, times: np.ndarray) -> np.ndarray:
        return interpolate(np.array(self.times), np.array([face.box for face in self.faces]), times)[0]

    def clip(self, pictures: Sequence[Picture], preprocessing: Preprocessing) -> Clip:
        """Return what the model needs of this face in these pictures."""
        times = np.array([picture.time for picture in pictures])
        clip = Clip(times=times)
        if "face" in preprocessing.inputs:
            boxes, side = self.boxes(times), preprocessing.face_size
            boxes += (boxes - np.roll(boxes, 2, axis=1)) * (preprocessing.box_scale - 1) / 2
            crops = [picture.grey(box_view(b, side, side), side) for picture, b in zip(pictures, boxes, strict=True)]
            clip = replace(clip, face=np.stack(crops))
        meshes = {
            time: face.points for time, face in zip(self.times, self.faces, strict=True) if face.points is not None
        }
        mesh_times, points = np.array(list(meshes)), np.array(list(meshes.values()), np.float32).reshape(-1, 468, 3)
        if "landmarks" in preprocessing.inputs:
            landmarks, seen = self._fill(mesh_times, points[:, _KEPT], times)
            clip = replace(clip, landmarks=landmarks, landmarks_seen=seen)
        if "mouth" in preprocessing.inputs:
            mouths, seen = self._mouths(mesh_times, _AVERAGE_PARTS @ points, pictures)
            clip = replace(clip, mouth=mouths, mouth_seen=seen)
        return clip

    def _fill(self, known: np.ndarray, values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Interpolate over short failures. At the ends of a track there is nothing to interpolate towards."""
        if not len(known):
            return np.zeros((len(times), *values.shape[1:]), values.dtype), np.zeros(len(times), bool)
        filled, seen = interpolate(known, values, times)
        filled[~seen] = 0
        return filled, seen

    def _mouths(self, known: np.ndarray, parts: np.ndarray, pictures: Sequence[Picture]) -> tuple[np.ndarray, ...]:
        times = np.array(self.times)
        times = np.union1d(times, [picture.time for picture in pictures])
        filled, seen = self._fill(known, parts, times)
        places = filled[..., 0] + 1j * filled[..., 1].astype(float)
        crops = np.zeros((len(pictures), MOUTH_SIZE, MOUTH_SIZE), np.uint8)
        rows = np.searchsorted(times, [picture.time for picture in pictures])
        for crop, picture, row in zip(crops, pictures, rows, strict=True):
            if seen[row]:
                radius = min(SMOOTHING, picture.time - times[0], times[-1] - picture.time) + EPSILON
                smooth = places[seen & (abs(times - picture.time) <= radius)].mean(0)
                crop[:] = picture.grey(mouth_view(smooth - smooth.mean() + places[row].mean()), MOUTH_SIZE)
        return crops, seen[rows]


def mouth_view(places: np.ndarray) -> np.ndarray:
    """Return the view about the mouth that best lays eyes, nose and mouth, given as x + iy, on the mean face."""
    centred = places - places.mean()
    step = np.vdot(centred, centred) / np.vdot(centred, _MEAN_FACE - _MEAN_FACE.mean())
    corner = places[3] - step * (1 + 1j) * MOUTH_SIZE / 2
    return np.array([[step.real, -step.imag, corner.real], [step.imag, step.real, corner.imag]])


def interpolate(known: np.ndarray, values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate rows linearly, holding the ends. Also return which times are known or lie in a short gap."""
    before, after, share = neighbours(known, times)
    share = share.reshape(-1, *[1] * (values.ndim - 1)).astype(values.dtype)
    inside = (known[before] - EPSILON <= times) & (times <= known[after] + EPSILON)
    short = known[after] - known[before] <= MAX_GAP + EPSILON
    return values[before] + share * (values[after] - values[before]), inside & short


def neighbours(known: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices on either side of each time, equal where it is known, and its share of the way between."""
    before = np.clip(np.searchsorted(known, times + EPSILON) - 1, 0, len(known) - 1)
    after = np.clip(np.searchsorted(known, times - EPSILON), before, len(known) - 1)
    span = known[after] - known[before]
    return before, after, np.divide(times - known[before], span, out=np.zeros(len(times)), where=span > 0)


class Resampler:
    """Brings the consecutive pieces of one clip to a frame rate, or leaves them as they are if that is None.

    Ticks count from ``start``, the time of the video's first frame, so a video at that rate passes unchanged.
    """

    def __init__(self, rate: float | None, start: float) -> None:
        self._rate, self._start = rate, start
        self._previous: Clip | None = None
        self._next_tick = 0

    def __call__(self, clip: Clip) -> Clip:
        if self._rate is None:
            return clip
        first, last = ((time - self._start + EPSILON) * self._rate for time in clip.times[[0, -1]])
        if self._previous is None:
            ticks = range(round(first), max(round(first), math.floor(last)) + 1)
        else:
            ticks, clip = range(self._next_tick, math.floor(last) + 1), Clip.join([self._previous, clip])
        self._previous, self._next_tick = clip.frames(np.array([-1])), max(ticks.start, ticks.stop)
        return _resample(clip, np.round(self._start + np.array(ticks) / self._rate, 6))


def _resample(clip: Clip, times: np.ndarray) -> Clip:
    """Return a clip at other times, less those in a long gap: the nearest crops, and interpolated landmarks."""
    before, after, _ = neighbours(clip.times, times)
    times = times[clip.times[after] - clip.times[before] <= MAX_GAP + EPSILON]
    before, after, share = neighbours(clip.times, times)
    result = replace(clip.frames(np.where(share <= 0.5, before, after)), times=times)
    if clip.landmarks is not None and clip.landmarks_seen is not None and result.landmarks is not None:
        both = clip.landmarks_seen[before] & clip.landmarks_seen[after]
        result.landmarks[both] = interpolate(clip.times, clip.landmarks, times[both])[0]
    return result
