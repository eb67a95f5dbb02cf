"""What the scoring stages give: all faces' probabilities over one stretch of time."""

from typing import NamedTuple

import numpy as np

from mmfuse_asd.results import Track
from mmfuse_asd.video.cropping import Stretch


class Scene(NamedTuple):
    """The scores since the last scene. A stage that judges faces together takes scenes and returns them."""

    #: Every frame up to this time has now been scored.
    until: float
    #: The new part of each track, on the source's own frames.
    tracks: list[Track]
    #: What the scorer was last given: crops and sound that may lie some way ahead.
    stretch: Stretch


def scored_rows(name: str, times: np.ndarray, boxes: np.ndarray, known: np.ndarray, scores: np.ndarray) -> Track:
    """Return rows with the scores that the model gave at the ``known`` times. Without any, there is no speech."""
    return Track(name, times, boxes, np.interp(times, known, scores) if len(known) else np.zeros(len(times)))
