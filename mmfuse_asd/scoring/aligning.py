"""Bringing the sound into step with the picture, before a model hears it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from mmfuse_asd.clips import Clip
from mmfuse_asd.media.sound import Sound, SoundBuffer
from mmfuse_asd.model import ROAMASD
from mmfuse_asd.pipeline import Stage
from mmfuse_asd.preprocessing import SAMPLE_RATE
from mmfuse_asd.scoring.agreement import LAGS, MAX_OFFSET, agreement
from mmfuse_asd.scoring.offset import OffsetFollower
from mmfuse_asd.video.cropping import Stretch
from mmfuse_asd.video.tracks import EPSILON, Resampler

# In a file: the seconds of evidence that a frame waits for, and the seconds that are compared at once.
LOOK_AHEAD, FILE_BATCH = 10.0, 6
# Seconds that the encoders see on each side of what is compared, and the furthest that they hear from it.
MARGIN = 0.48
REACH = float(LAGS[-1]) + MARGIN
# A face's own lag may lie this far from the shared offset, as where cameras differ. Its sync is the best of these.
SLACK = -0.07, 0.0, 0.07


class Aligning(Stage[Stretch, Stretch]):
    """Sets each stretch's ``offset`` and ``sync``. :class:`AlignedSound` then applies the offset.

    Args:
        model: One with ``synchrony``.
        live: Whether to go by the past alone, and hold nothing back.
        crops: Whether the clips' crops are the ones that this model takes. If not, it goes by the landmarks.
    """

    def __init__(self, model: ROAMASD, *, live: bool, crops: bool) -> None:
        self._model, self._live, self._crops = model, live, crops
        self._batch = 1 if live else FILE_BATCH
        self._follower = OffsetFollower()
        self._held: deque[Stretch] = deque()
        self._sound, self._unsent = SoundBuffer(), list[Sound]()
        # The frames that are still needed, and the time up to which they have been compared.
        self._clips: dict[str, list[Clip]] = {}
        self._compared = -math.inf
        # Live, comparisons run in the background, and count from the next stretch on however fast they are.
        self._thread = ThreadPoolExecutor(1)
        self._started: list[tuple[float, list[str], Callable[[], np.ndarray]]] = []
        # Each face's agreement in the seconds whose offset is not yet settled.
        self._seconds: deque[tuple[float, dict[str, np.ndarray]]] = deque()
        self._fits: dict[str, list[_Fit]] = {}

    def push(self, item: Stretch) -> Iterator[Stretch]:
        self._collect()
        self._held.append(item)
        self._sound.add(item.sound)
        self._unsent += item.sound
        for piece in item.pieces:
            self._fits.setdefault(piece.id, [_Fit() for _ in SLACK])
            if len(clip := piece.clip if self._crops else replace(piece.clip, face=None, mouth=None)):
                self._clips.setdefault(piece.id, []).append(clip)
        if self._live:  # The scorer goes first, or it would fight the comparison for the GIL.
            yield from self._release(math.inf)
        complete = min(item.until - MARGIN, item.newest - REACH)
        while (start := self._next_start()) + self._batch <= complete:
            self._compare(start)
        settled = min(start, complete)
        self._sound.forget(settled - REACH - 1)
        yield from self._release(settled - LOOK_AHEAD)

    def flush(self) -> list[Stretch]:
        while not self._live and (start := self._next_start()) < math.inf:
            self._compare(start)
        return self._release(math.inf)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _next_start(self) -> float:
        """Return the time of the first frame that has not been compared."""
        waiting = (
            clip.times[clip.times >= self._compared - EPSILON] for clips in self._clips.values() for clip in clips
        )
        return min((times[0] for times in waiting if len(times)), default=math.inf)

    def _compare(self, start: float) -> None:
        self._compared = end = start + self._batch
        joined = {name: Clip.join(clips) for name, clips in self._clips.items()}
        self._clips = {name: [rest] for name, clip in joined.items() if (rest := clip.between(end - MARGIN, math.inf))}
        samples, seen = self._sound.read(start - REACH, end + REACH)
        rate, clips = self._model.config.preprocessing.frame_rate, {}
        for name, clip in joined.items():
            if clip.between(start, end):
                resampled = Resampler(rate, start)(clip.between(start - MARGIN, end + MARGIN))
                clips[name] = resampled.with_audio(samples, seen, start - REACH)
        work = partial(agreement, self._model, list(clips.values()), start, self._batch)
        self._started.append((start, list(clips), self._thread.submit(work).result if self._live else work))
        if not self._live:
            self._collect()

    def _collect(self) -> None:
        for start, names, result in self._started:
            for second, faces in enumerate(result().swapaxes(0, 1)):
                if known := {name: face for name, face in zip(names, faces, strict=True) if face.any()}:
                    self._follower.add(start + second, np.array(list(known.values())))
                    self._seconds.append((start + second, known))
        self._started = []

    def _release(self, until: float) -> list[Stretch]:
        released = []
        while self._held and self._held[0].until <= until:
            stretch = self._held.popleft()
            offset = self._follower.offset_at(stretch.until)
            # All the sound so far goes along, since a scorer may now need it sooner.
            released.append(stretch._replace(sound=self._unsent, offset=offset, sync=self._sync(stretch, offset)))
            self._unsent = []
        return released

    def _sync(self, stretch: Stretch, offset: float | None) -> dict[str, float]:
        while self._seconds and self._seconds[0][0] <= stretch.until + EPSILON:
            for name, ratios in self._seconds.popleft()[1].items():
                for fit, slack in zip(self._fits.get(name, ()), SLACK, strict=False):
                    fit.add(float(np.interp((offset or 0.0) + slack, LAGS, ratios)))
        compared = {name: fits for name, fits in self._fits.items() if fits[0].weight}
        sync = {name: round(max(fit.weighted / fit.weight for fit in fits), 3) for name, fits in compared.items()}
        for name in stretch.ended:
            del self._fits[name]
        return sync


@dataclass
class _Fit:
    """The mean, over a face's seconds, of the probability that the voice is its own.

    Each second is weighted by that probability itself, so that the time spent listening counts for little.
    """

    evidence: float = 0.0
    weighted: float = 0.0
    weight: float = 0.0

    def add(self, log_ratio: float) -> None:
        self.evidence = 0.6 * self.evidence + log_ratio  # One second alone can fit by chance.
        own = 1 / (1 + math.exp(4 - self.evidence))
        self.weighted += (own + 0.05) * own
        self.weight += own + 0.05


class AlignedSound:
    """The sound that comes with stretches, on the picture's clock.

    Attributes:
        in_step: Whether an offset is known.
    """

    def __init__(self) -> None:
        self.in_step = False
        self._buffer = SoundBuffer()
        # From which time on each offset holds.
        self._offsets = [(-math.inf, 0.0)]
        self._until = -math.inf

    def add(self, stretch: Stretch) -> None:
        self._buffer.add(stretch.sound)
        if (offset := stretch.offset or 0.0) != self._offsets[-1][1]:
            self._offsets.append((self._until, offset))
        self._until, self.in_step = stretch.until, stretch.offset is not None

    def read(self, start: float, end: float) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`SoundBuffer.read`."""
        samples, seen = np.zeros(0, np.float32), np.zeros(0, bool)
        for (since, offset), (until, _) in pairwise([*self._offsets, (math.inf, 0.0)]):
            low, high = max(since, start), min(until, end)
            if low < high:
                more, more_seen = self._buffer.read(low + offset, high + offset)
                place = round(low * SAMPLE_RATE) - round(start * SAMPLE_RATE)
                samples, seen = _appended(samples, place, more), _appended(seen, place, more_seen)
        return samples, seen

    def forget(self, before: float) -> None:
        self._buffer.forget(before - MAX_OFFSET - 0.1)
        while len(self._offsets) > 1 and self._offsets[1][0] <= before:
            del self._offsets[0]


def _appended(values: np.ndarray, place: int, more: np.ndarray) -> np.ndarray:
    return np.concatenate([values[:place], np.zeros(max(0, place - len(values)), values.dtype), more])
