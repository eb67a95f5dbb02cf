"""The diarization error rate, on a grid of 10 ms."""

import numpy as np
from scipy.optimize import linear_sum_assignment

STEP, COLLAR = 0.01, 0.25


def errors(truth, found):
    """Return the seconds of true speech, and those missed, invented and given to the wrong person.

    Both are lists with each person's turns. Only the time from the first to the last true turn counts, less a collar
    on each side of a true turn's edge.
    """
    edges = np.array([edge for turns in truth for turn in turns for edge in turn])
    times = np.arange(edges.min() + STEP / 2, edges.max(), STEP)
    times = times[abs(times[:, None] - edges).min(1) > COLLAR]
    true, said = (
        np.array([_active(turns, times) for turns in side]).reshape(-1, len(times)) for side in (truth, found)
    )
    shared = true @ said.T
    right = shared[linear_sum_assignment(shared, maximize=True)].sum()
    surplus = said.sum(0) - true.sum(0)
    wrong = np.minimum(said.sum(0), true.sum(0)).sum() - right
    return STEP * np.array([true.sum(), (-surplus).clip(0).sum(), surplus.clip(0).sum(), wrong])


def _active(turns, times):
    return sum(((start <= times) & (times < end) for start, end in turns), np.zeros(len(times))).clip(0, 1)
