"""What the scoring stages give: all faces' probabilities over one stretch of time."""

from typing import NamedTuple

import numpy as np

from mmfuse_asd.results import Track
from mmfuse_asd.video.cropping import Stretch


class Scores(NamedTuple):
    """One face's probabilities or log-odds at rising times."""

    times: np.ndarray
    values: np.ndarray


class Scene(NamedTuple):
    """The scores since the last scene. A stage that judges faces together takes scenes and returns them."""

    #: Every frame up to this time has now been scored.
    until: float
    #: The new part of each track, on the source's own frames.
    tracks: list[Track]
    #: What the scorer was last given: crops and sound that may lie some way ahead.
    stretch: Stretch
    #: In a live session, how each track's scores go on to the newest frame. Later scenes give these for good.
    previews: dict[str, Scores]


def scored_rows(name: str, times: np.ndarray, boxes: np.ndarray, known: np.ndarray, scores: np.ndarray) -> Track:
    """Return rows with the scores that the model gave at the ``known`` times. Without any, there is no speech."""
    return Track(name, times, boxes, np.interp(times, known, scores) if len(known) else np.zeros(len(times)))
