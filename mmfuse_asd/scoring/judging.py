"""Judging the faces of a scene together: they compete for one voice, and their turns do not flicker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmfuse_asd.pipeline import Stage
from mmfuse_asd.results import Track
from mmfuse_asd.scoring.odds import log_odds, sigmoid
from mmfuse_asd.scoring.scene import Scene, Scores
from mmfuse_asd.video.tracks import EPSILON, interpolate

# No turn and no pause is shorter than this many seconds, unless the track's edge cuts it.
SHORTEST = 0.2


@dataclass(frozen=True)
class Rule:
    """How a scene is judged, in calibrated log-odds and seconds. ``recipes/small/scenes.py`` fits the constants."""

    #: Once the offset is known, the scorer adds this share of the agreement of lips and voice at that offset.
    agreement: float = 0.5
    #: Log-odds are squashed to this size, so that a sure silence does not eat into the turn beside it.
    limit: float = 4.0
    #: They are averaged twice over this far on each side.
    radius: float = 0.2
    #: A face loses this share of the distance by which it trails the best other face,
    behind: float = 1.0
    #: and gains this share of its lead over it.
    ahead: float = 0.2
    #: A face that is this sure of itself loses only half as much, so that people can talk at once.
    sure: float = 1.0

    @property
    def context(self) -> float:
        """How far a frame's result looks to each side."""
        return 2 * self.radius + 2 * SHORTEST + 0.1


def judge(faces: Sequence[Scores], rule: Rule = Rule()) -> list[np.ndarray]:
    """Return each face's probabilities, given those that the model gave to each alone."""
    smooth = [Scores(times, _smoothed(times, log_odds(speaking), rule)) for times, speaking in faces]
    results = []
    for face in smooth:
        times, own = face
        rival = _best_rival(face, smooth)
        lead = np.where(rival > -math.inf, own - rival, 0)
        share = np.where(lead > 0, rule.ahead, rule.behind * sigmoid(rule.sure - own))
        results.append(sigmoid(without_flicker(times, own + share * lead)))
    return results


def _best_rival(face: Scores, faces: Sequence[Scores]) -> np.ndarray:
    """Return the highest value of any other face at this one's times, or minus infinity where it is alone."""
    best = np.full(len(face.times), -math.inf)
    for other in faces:
        if other is not face and other.times[0] <= face.times[-1] and other.times[-1] >= face.times[0]:
            values, in_view = interpolate(*other, face.times)
            best = np.where(in_view, np.maximum(best, values), best)
    return best


def without_flicker(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Fill the dips, and then cut the peaks, that are narrower than ``SHORTEST``: a closing and an opening."""
    edges = np.stack(_around(times, SHORTEST / 2), 1).ravel()
    for pick in (np.maximum, np.minimum, np.minimum, np.maximum):
        values = pick.reduceat(np.append(values, 0), edges)[::2]
    return values


def _smoothed(times: np.ndarray, values: np.ndarray, rule: Rule) -> np.ndarray:
    first, stop = _around(times, rule.radius)
    values = rule.limit * np.tanh(values / rule.limit)
    for _ in range(2):
        sums = np.append(0, values.cumsum())
        values = (sums[stop] - sums[first]) / (stop - first)
    return values


def _around(times: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the range of the frames within this many seconds of each."""
    return times.searchsorted(times - radius - EPSILON), times.searchsorted(times + radius + EPSILON)


class Judging(Stage[Scene, Scene]):
    """Applies :func:`judge` to scenes as they come. Live, the scorer's previews stand in for what follows."""

    def __init__(self, *, live: bool) -> None:
        self._context = Rule().context
        self._wait = 0.0 if live else self._context
        # The rows that wait or that others may need, and the time of the last row given out for each track.
        self._tracks: dict[str, Track] = {}
        self._given: dict[str, float] = {}

    def push(self, item: Scene) -> list[Scene]:
        for track in item.tracks:
            earlier = [self._tracks[track.id]] if track.id in self._tracks else []
            if len(track.times):
                self._tracks[track.id] = Track.join([*earlier, track])
        until, judged = item.until - self._wait, []
        faces = [_with_preview(track, item.previews.get(name)) for name, track in self._tracks.items()]
        for (name, track), speaking in zip(self._tracks.items(), judge(faces), strict=True):
            scored = replace(track, speaking=speaking[: len(track.times)])
            if len((new := scored.between(self._given.get(name, -math.inf), until)).times):
                judged.append(new)
                self._given[name] = new.times[-1]
        kept = (track.between(until - self._context, math.inf) for track in self._tracks.values())
        self._tracks = {track.id: track for track in kept if len(track.times)}
        self._given = {name: time for name, time in self._given.items() if name in self._tracks}
        return [Scene(until, judged, item.stretch, {})]


def _with_preview(track: Track, preview: Scores | None) -> Scores:
    if preview is None:
        return Scores(track.times, track.speaking)
    later = preview.times > track.times[-1] + EPSILON
    return Scores(np.append(track.times, preview.times[later]), np.append(track.speaking, preview.values[later]))
