"""Following faces from picture to picture.

FaceMesh is cheaper than the detector and is needed in every frame anyway, so it does the following. The detector runs
now and then to find new faces, which are then followed backwards to their first frame, and where FaceMesh fails.
"""

import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from mmfuse_asd.preprocessing import Preprocessing
from mmfuse_asd.video.networks import (
    MIN_SCORE,
    Face,
    confirm,
    detect,
    fit_mesh,
    holds_centre,
    overlap,
    same_place,
    scan,
    search,
)
from mmfuse_asd.video.picture import Picture
from mmfuse_asd.video.tracks import EPSILON, MAX_GAP, Sightings, interpolate

# Seconds between scans of the whole picture, scans by tiles, and searches for a face that FaceMesh has lost.
SCAN_EVERY, TILES_EVERY, SEARCH_EVERY = 0.2, 1.0, 0.08
# A shorter track is a false alarm, unless the shot is no longer.
MIN_LENGTH = 0.2

Boxes = Mapping[str, tuple[np.ndarray, np.ndarray]]


class _Follower:
    """Follows one face in one direction of time."""

    def __init__(self, sightings: Sightings, time: float, face: Face) -> None:
        self.sightings = sightings
        self.face = face
        self.seen = self.searched = time

    def step(self, picture: Picture) -> Face | None:
        face = self._near(fit_mesh(picture, self.face))
        if face is None and abs(picture.time - self.searched) >= SEARCH_EVERY - EPSILON:
            self.searched = picture.time
            face = self._near(search(picture, self.face.box))
        return face

    def _near(self, face: Face | None) -> Face | None:
        return face if face and overlap(face.box, self.face.box) > 0.25 else None


class FaceFinder:
    """Finds faces and tracks them through short misses, never across a cut.

    Attributes:
        tracks: The tracks that the caller has not yet removed. They may still grow backwards by ``TILES_EVERY``.
    """

    def __init__(self) -> None:
        self.tracks: list[Sightings] = []
        self._followers: list[_Follower] = []
        self._recent: deque[Picture] = deque()
        self._scanned = self._tiled = self._shot_start = -math.inf

    def step(self, picture: Picture) -> None:
        if picture.starts_shot:
            self.finish()
        if not self._recent:
            self._shot_start = picture.time
        self._recent.append(picture)
        while self._recent[0].time < picture.time - TILES_EVERY - EPSILON:
            self._recent.popleft()
        taken: list[Face] = []
        # Those seen last choose first, so that a lost track cannot take over its neighbour's face.
        for follower in sorted(self._followers, key=lambda follower: -follower.seen):
            if picture.time - follower.seen > MAX_GAP + EPSILON and len(self._recent) > 1:
                self._end(follower)
            elif (face := follower.step(picture)) and all(overlap(face.box, other.box) < 0.5 for other in taken):
                follower.face, follower.seen = face, picture.time
                follower.sightings.add(picture.time, face)
                taken.append(face)
        tiled = picture.time - self._tiled >= TILES_EVERY - EPSILON
        if tiled or picture.time - self._scanned >= SCAN_EVERY - EPSILON:
            self._scan(picture, tiled)

    def finish(self) -> None:
        """End the shot."""
        if self._recent and self._recent[-1].time > self._tiled:
            self._scan(self._recent[-1], self._recent[-1].time - self._tiled > SCAN_EVERY)
        for follower in list(self._followers):
            self._end(follower)
        self._recent.clear()
        self._scanned = self._tiled = -math.inf

    def _end(self, follower: _Follower) -> None:
        self._followers.remove(follower)
        track = follower.sightings
        track.ended = True
        shot = self._recent[-1].time - self._shot_start
        if track.name is None and track.times[-1] - track.times[0] < min(MIN_LENGTH, shot) - EPSILON:
            self.tracks.remove(track)

    def _scan(self, picture: Picture, tiled: bool) -> None:
        self._scanned = picture.time
        if tiled:
            self._tiled = picture.time
        for found in scan(picture, tiled=tiled):
            if not self._is_followed(found) and (face := confirm(picture, found)) and not self._is_followed(face):
                self._start(picture.time, face)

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
        self._waiting = deque(sorted(boxes, key=lambda name: boxes[name][0][0]))
        self._searched: dict[str, float] = {}

    def step(self, picture: Picture) -> None:
        while self._waiting and self._boxes[self._waiting[0]][0][0] - self._margin <= picture.time:
            self.tracks.append(Sightings(self._waiting.popleft()))
        for track in self.tracks:
            name = str(track.name)
            times, boxes = self._boxes[name]
            track.ended = picture.time > times[-1] + self._margin
            (box,), (covered,) = interpolate(times, boxes, np.array([picture.time]))
            row = np.searchsorted(times, picture.time - self._margin)
            if not track.ended and (covered or times[min(row, len(times) - 1)] <= picture.time + self._margin):
                given = Face(box * np.tile(picture.size, 2), 0.0, 1.0)
                face = self._fit(picture, name, given, track.faces[-1] if track.faces else given)
                track.add(picture.time, given._replace(points=face.points) if face else given)

    def finish(self) -> None:
        for track in self.tracks:
            track.ended = True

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
