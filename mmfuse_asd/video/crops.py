"""From the sightings of one face to its landmarks and crops in every picture."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmfuse_asd.clips import Clip
from mmfuse_asd.media.picture import Picture, box_view
from mmfuse_asd.preprocessing import LANDMARK_POINTS, MOUTH_SIZE, Preprocessing
from mmfuse_asd.video.tracks import EPSILON, Sightings, interpolate

# Auto-AVSR averages its landmarks over 6 frames on each side, at 25 fps.
SMOOTHING = 0.24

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


def crop(track: Sightings, pictures: Sequence[Picture], preprocessing: Preprocessing) -> Clip:
    """Return what the model needs of this face in these pictures."""
    times = np.array([picture.time for picture in pictures])
    clip = Clip(times=times)
    if "face" in preprocessing.inputs:
        boxes, side = track.boxes(times), preprocessing.face_size
        boxes += (boxes - np.roll(boxes, 2, axis=1)) * (preprocessing.box_scale - 1) / 2
        crops = [picture.grey(box_view(box, side, side), side) for picture, box in zip(pictures, boxes, strict=True)]
        clip = replace(clip, face=np.array(crops, np.uint8).reshape(-1, side, side))
    meshes = {time: face.points for time, face in zip(track.times, track.faces, strict=True) if face.points is not None}
    mesh_times, points = np.array(list(meshes)), np.array(list(meshes.values()), np.float32).reshape(-1, 468, 3)
    if "landmarks" in preprocessing.inputs:
        landmarks, seen = _fill(mesh_times, points[:, _KEPT], times)
        clip = replace(clip, landmarks=landmarks, landmarks_seen=seen)
    if "mouth" in preprocessing.inputs:
        mouths, seen = _mouths(np.union1d(track.times, times), mesh_times, _AVERAGE_PARTS @ points, pictures)
        clip = replace(clip, mouth=mouths, mouth_seen=seen)
    return clip


def _fill(known: np.ndarray, values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate over short failures. At the ends of a track there is nothing to interpolate towards."""
    if not len(known):
        return np.zeros((len(times), *values.shape[1:]), values.dtype), np.zeros(len(times), bool)
    filled, seen = interpolate(known, values, times)
    filled[~seen] = 0
    return filled, seen


def _mouths(
    times: np.ndarray, known: np.ndarray, parts: np.ndarray, pictures: Sequence[Picture]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the crops and which are seen. The parts, found at the ``known`` times, are smoothed over all ``times``."""
    filled, seen = _fill(known, parts, times)
    places = filled[..., 0] + 1j * filled[..., 1].astype(float)
    crops = np.zeros((len(pictures), MOUTH_SIZE, MOUTH_SIZE), np.uint8)
    rows = np.searchsorted(times, [picture.time for picture in pictures])
    for mouth, picture, row in zip(crops, pictures, rows, strict=True):
        if seen[row]:
            radius = min(SMOOTHING, picture.time - times[0], times[-1] - picture.time) + EPSILON
            smooth = places[seen & (abs(times - picture.time) <= radius)].mean(0)
            mouth[:] = picture.grey(mouth_view(smooth - smooth.mean() + places[row].mean()), MOUTH_SIZE)
    return crops, seen[rows]


def mouth_view(places: np.ndarray) -> np.ndarray:
    """Return the view about the mouth that best lays eyes, nose and mouth, given as x + iy, on the mean face."""
    centred = places - places.mean()
    step = np.vdot(centred, centred) / np.vdot(centred, _MEAN_FACE - _MEAN_FACE.mean())
    corner = places[3] - step * (1 + 1j) * MOUTH_SIZE / 2
    return np.array([[step.real, -step.imag, corner.real], [step.imag, step.real, corner.imag]])
