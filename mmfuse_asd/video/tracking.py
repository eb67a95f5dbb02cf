"""Following faces from picture to picture.

FaceMesh is cheaper than the detector and is needed in every frame anyway, so it does the following. The detector runs
now and then to find new faces, which are then followed backwards to their first frame, and where FaceMesh fails.
"""

import math
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mmfuse_asd.media.background import side_by_side
from mmfuse_asd.media.picture import Picture
from mmfuse_asd.preprocessing import Preprocessing
from mmfuse_asd.video.networks import (
    MIN_SCORE,
    Face,
    confirm,
    detect,
    fit_mesh,
    holds_centre,
    networks,
    overlap,
    same_place,
    scan,
    search,
)
from mmfuse_asd.video.tracks import EPSILON, MAX_GAP, Sightings, interpolate

# Seconds between scans of the whole picture, scans by tiles, and searches for a face that FaceMesh has lost.
SCAN_EVERY, TILES_EVERY, SEARCH_EVERY = 0.2, 1.0, 0.08
# A shorter track is a false alarm, unless the shot is no longer.
MIN_LENGTH = 0.2

Boxes = Mapping[str, tuple[np.ndarray, np.ndarray]]


class Frame(NamedTuple):
    time: float
    #: None if the model's frame rate has no use for it.
    picture: Picture | None
    candidates: Sequence[Face] = ()


class _Follower:
    """Follows one face in one direction of time."""

    def __init__(self, sightings: Sightings, time: float, face: Face) -> None:
        self.sightings = sightings
        self.face = face
        self.seen = self.searched = time

    def step(self, picture: Picture) -> Face | None:
        face = self._near(fit_mesh(picture, self.face))
        due = picture.starts_shot or picture.ends_shot or abs(picture.time - self.searched) >= SEARCH_EVERY - EPSILON
        if face is None and due:
            self.searched = picture.time
            face = self._near(search(picture, self.face.box))
        return face

    def _near(self, face: Face | None) -> Face | None:
        return face if face and overlap(face.box, self.face.box) > 0.25 else None


def scanned(frames: Iterable[Frame]) -> Generator[Frame, None, None]:
    """Add the detector's candidates to the frames that are due a scan. This needs no tracks, so it can run ahead."""
    last_scan = last_tiles = -math.inf
    for frame in frames:
        if picture := frame.picture:
            since_tiles = math.inf if picture.starts_shot else picture.time - last_tiles + EPSILON
            tiled = since_tiles >= (SCAN_EVERY if picture.ends_shot else TILES_EVERY)
            if tiled or picture.ends_shot or picture.time - last_scan + EPSILON >= SCAN_EVERY:
                frame = frame._replace(candidates=scan(picture, tiled=tiled))
                last_scan, last_tiles = picture.time, picture.time if tiled else last_tiles
        yield frame


class FaceFinder:
    """Finds faces and tracks them through short misses, never across a cut.

    Attributes:
        tracks: The tracks that the caller has not yet removed. They may still grow backwards by ``TILES_EVERY``.
    """

    def __init__(self) -> None:
        networks()  # Before any thread needs them.
        self.tracks: list[Sightings] = []
        self._followers: list[_Follower] = []
        self._recent: deque[Picture] = deque()
        self._shot_start = 0.0

    def step(self, picture: Picture, candidates: Sequence[Face]) -> None:
        if picture.starts_shot:
            self._shot_start = picture.time
        self._recent.append(picture)
        while len(self._recent) > 2 and self._recent[0].time < picture.time - TILES_EVERY - EPSILON:
            self._recent.popleft()
        for follower in list(self._followers):
            # A screen recording may show one picture for a long time. That is not a miss.
            if picture.time - follower.seen > MAX_GAP + EPSILON and follower.seen < self._recent[-2].time:
                self._end(follower)
        # Those seen last choose first, so that a lost track cannot take over its neighbour's face.
        self._followers.sort(key=lambda follower: -follower.seen)
        taken: list[Face] = []
        for follower, face in side_by_side(lambda follower: follower.step(picture), self._followers):
            if face and all(overlap(face.box, other.box) < 0.5 for other in taken):
                follower.face, follower.seen = face, picture.time
                follower.sightings.add(picture.time, face)
                taken.append(face)
        for found in candidates:
            if not self._is_followed(found) and (face := confirm(picture, found)) and not self._is_followed(face):
                self._start(picture.time, face)
        if picture.ends_shot:
            for follower in list(self._followers):
                self._end(follower)
            self._recent.clear()

    def _end(self, follower: _Follower) -> None:
        self._followers.remove(follower)
        track = follower.sightings
        track.ended = True
        shot = self._recent[-1].time - self._shot_start
        if track.name is None and track.times[-1] - track.times[0] < min(MIN_LENGTH, shot) - EPSILON:
            self.tracks.remove(track)

    def _is_followed(self, face: Face) -> bool:
        since = self._recent[-1].time - SEARCH_EVERY - EPSILON
        return any(same_place(face.box, f.face.box) for f in self._followers if f.seen >= since)

    def _start(self, time: float, face: Face) -> None:
        """Follow a new face back to where it appeared, or to where another track lost it."""
        track, history = Sightings(), [(time, face)]
        backwards = _Follower(track, time, face)
        for picture in list(self._recent)[-2::-1]:
            if backwards.seen - picture.time > SCAN_EVERY + EPSILON:
                break
            earlier = backwards.step(picture)
            owner = self._owner(picture.time, earlier or backwards.face)
            if owner:
                resumed = [f for f in self._followers if f.sightings is owner and f.seen < backwards.seen]
                if resumed:
                    track = owner
                    self._followers.remove(resumed[0])
                break
            if earlier:
                backwards.face, backwards.seen = earlier, picture.time
                history.append((picture.time, earlier))
        if not track.times:
            self.tracks.append(track)
        for sighting in reversed(history):
            track.add(*sighting)
        self._followers.append(_Follower(track, time, face))

    def _owner(self, time: float, face: Face) -> Sightings | None:
        for track in self.tracks:
            if time in track.times and overlap(track.faces[track.times.index(time)].box, face.box) > 0.3:
                return track
        return None


class BoxFollower:
    """Fits FaceMesh within given boxes, in the same way as ``FaceFinder``, so that both give the same landmarks."""

    def __init__(self, boxes: Boxes, margin: float, preprocessing: Preprocessing) -> None:
        """``margin`` is how many seconds a picture may lie outside a track and still belong to it."""
        self.tracks: list[Sightings] = []
        self._boxes, self._margin = boxes, margin
        self._mesh = "mouth" in preprocessing.inputs or "landmarks" in preprocessing.inputs
        if self._mesh:
            networks()
        self._waiting = deque(sorted(boxes, key=lambda name: boxes[name][0][0]))
        self._searched: dict[str, float] = {}

    def step(self, picture: Picture) -> None:
        while self._waiting and self._boxes[self._waiting[0]][0][0] - self._margin <= picture.time:
            self.tracks.append(Sightings(self._waiting.popleft()))
        side_by_side(lambda track: self._follow(track, picture), [track for track in self.tracks if not track.ended])

    def _follow(self, track: Sightings, picture: Picture) -> None:
        name = str(track.name)
        times, boxes = self._boxes[name]
        (box,), (covered,) = interpolate(times, boxes, np.array([picture.time]))
        row = np.searchsorted(times, picture.time - self._margin)
        if row < len(times) and (covered or times[row] <= picture.time + self._margin):
            given = Face(box * np.tile(picture.size, 2), 0.0, 1.0)
            face = self._fit(picture, name, given, track.faces[-1] if track.faces else given)
            track.add(picture.time, given._replace(points=face.points) if face else given)
        track.ended = row == len(times) or picture.ends_shot

    def _fit(self, picture: Picture, name: str, given: Face, last: Face) -> Face | None:
        if not self._mesh:
            return None

        def inside(face: Face | None) -> Face | None:
            return face if face and holds_centre(given.box, face.box) and overlap(given.box, face.box) > 0.02 else None

        if last.points is not None and (face := inside(fit_mesh(picture, Face.from_points(last.points)))):
            return face
        # A given box may be loose or the head tilted, so the detector makes the better first guess.
        if picture.time - self._searched.get(name, -math.inf) >= SEARCH_EVERY - EPSILON:
            self._searched[name] = picture.time
            found = filter(inside, detect(picture, given.box, 2, MIN_SCORE))
            given_or_found = max(found, key=lambda face: overlap(face.box, given.box), default=given)
            return inside(fit_mesh(picture, given_or_found))
        return inside(fit_mesh(picture, given))
