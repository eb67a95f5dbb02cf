"""Following the offset between sound and picture through a recording."""

from collections import deque
from typing import NamedTuple

import numpy as np

from mmfuse_asd.scoring.agreement import LAGS, RATE

# The chances, in one second, that the lag moves by a step, that it jumps, and that talk in view starts or stops.
DRIFT, JUMP, SWITCH = 0.02, 1e-4, 0.1
# The chance that the lag is forgotten while nobody talks, or that talk starts while it is unknown.
LAPSE = 0.003
# A lag is taken up once, in some second, a face talks at that lag with this probability.
SURE = 0.9
# Seconds of evidence that are weighed together.
MEMORY = 30

# The states: each lag while nobody in view talks, each lag while somebody does, and last an unknown lag.
_COUNT = len(LAGS)
_QUIET, _TALK = slice(_COUNT), slice(_COUNT, -1)
_NEAR_ZERO = np.exp(-((LAGS / 0.1) ** 2) / 2)
_PRIOR = 0.5 * _NEAR_ZERO / _NEAR_ZERO.sum() + 0.5 / _COUNT
_FIRST = np.r_[0.4 * _PRIOR, 0.5 * _PRIOR, 0.1]


def _transitions() -> np.ndarray:
    drift = np.eye(_COUNT, k=1) + np.eye(_COUNT, k=-1) - 2 * np.eye(_COUNT)
    lag = (1 - JUMP) * np.eye(_COUNT) + DRIFT * drift + JUMP * _PRIOR
    moves = np.pad(np.kron([[1 - SWITCH - LAPSE, SWITCH], [SWITCH, 1 - SWITCH]], lag), (0, 1))
    moves[_QUIET, -1], moves[-1, _TALK], moves[-1, -1] = LAPSE, LAPSE * _PRIOR, 1 - LAPSE
    return moves


_MOVES = _transitions()


class _Second(NamedTuple):
    time: float
    #: For each state: this second's likelihood, and the belief after it.
    likelihood: np.ndarray
    belief: np.ndarray


class OffsetFollower:
    """A hidden Markov model of the lag, and of whether anybody in view is talking.

    Another person's voice fits best at some lag too. But "nobody talks" explains it better, so the lag is not taken up.
    """

    def __init__(self) -> None:
        self._seconds: deque[_Second] = deque(maxlen=MEMORY)
        self._offset: float | None = None
        self._smoothed: np.ndarray | None = None

    def add(self, time: float, log_ratios: np.ndarray) -> None:
        """Take ``[faces, lags]`` from :func:`agreement`, for the second that starts at this time."""
        likelihood = np.ones(len(_FIRST))
        likelihood[_TALK] = np.exp(log_ratios).mean(0)
        belief = likelihood * (self._seconds[-1].belief @ _MOVES if self._seconds else _FIRST)
        self._seconds.append(_Second(time, likelihood, belief / belief.sum()))
        self._smoothed = None

    def offset_at(self, time: float) -> float | None:
        """Return the offset, given all that has been added. Ask in rising time: without evidence, the last holds."""
        if not self._seconds:
            return None
        if self._smoothed is None:
            self._smoothed = self._smooth()
        quiet, talk = self._smoothed[:, _QUIET], self._smoothed[:, _TALK]
        now = min(sum(second.time + 1 <= time for second in self._seconds), len(self._seconds) - 1)
        best = 1 + int((quiet[now] + talk[now])[1:-1].argmax())
        talking = talk[:, best - 1 : best + 2].sum(1)
        # The first offset serves from the start. A later one waits for the talk that shows it.
        if talking.max() >= SURE and (self._offset is None or talking[now : now + 2].max() > 0.5):
            offset = self._refined(best, talking * np.exp(-abs(np.arange(len(talking)) - now) / 6))
            # Each change cuts the sound, so a small one is not worth it.
            if self._offset is None or abs(offset - self._offset) > 0.4 / RATE:
                self._offset = offset
        return self._offset

    def _refined(self, best: int, weights: np.ndarray) -> float:
        """Return the lag at the top of a parabola through the weighted evidence for a step and its neighbours."""
        evidence = np.log([second.likelihood[_TALK][best - 1 : best + 2] for second in self._seconds])
        before, top, after = weights @ evidence
        between = np.clip((after - before) / max(2 * (2 * top - before - after), 1e-9), -1, 1)
        return round(1000 * (LAGS[best] + between / RATE)) / 1000

    def _smooth(self) -> np.ndarray:
        """Return ``[seconds, states]``: each second's belief, given the later ones too."""
        later, beliefs = np.ones(len(_FIRST)), []
        for second in reversed(self._seconds):
            belief = second.belief * later
            beliefs.append(belief / belief.sum())
            later = _MOVES @ (later * second.likelihood)
            later /= later.max()
        return np.array(beliefs[::-1])
