"""Decide up to which time no more tokens need be waited for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

# A step of this many times the recent ones is suspect.
SURPRISE = 16


@dataclass
class Arrivals:
    """What has come of each stream, and what time it is. All times are on one clock."""

    max_delay: float
    in_order: bool
    #: A token that lies no further than this beyond all before it is always believed.
    leap: float
    #: By stream: no token at or before this is still to come.
    complete: dict[str, float]
    #: By stream: the times of the tokens that have come from beyond that.
    ahead: dict[str, list[float]] = field(default_factory=dict)
    #: By stream with a rate: the time between its tokens.
    steps: dict[str, float] = field(default_factory=dict)
    #: By stream: the latest time in its last chunk, as far as that is believed.
    latest: dict[str, float] = field(default_factory=dict)
    present: float = -math.inf
    trusted: float = -math.inf  # the latest time that has been believed
    previous: float = -math.inf  # the latest time in the previous chunks, believed or not
    pace: float | None = None  # how far time has lately moved on in one call

    def due(self, told: Mapping[str, float]) -> float:
        """The time up to which queries wait no longer. ``told`` is what the caller says is complete."""
        slowest = min(max(time, told.get(name, time)) for name, time in self.complete.items())
        return max(slowest, self.present - self.max_delay)

    def note(
        self, chunks: Mapping[str, list[float]], told: Mapping[str, float], now: float | None, zero: float
    ) -> None:
        """Take the times of new tokens. ``zero`` is the 0 of the caller's clock, at which a rate starts by default."""
        self._follow(chunks)
        if now is not None:
            self.present, self.trusted = now, max(self.trusted, now)
        for name, complete in self.complete.items():
            if not (self.in_order or name in self.steps):
                continue  # between any two tokens, another may be on its way
            given_up = max(self.present - self.max_delay, told.get(name, -math.inf))
            waiting = sorted([*self.ahead.get(name, ()), *chunks.get(name, ())])
            for time in waiting:
                if self.in_order:
                    follows = time <= (self.trusted if now is None else now)
                else:  # no other token of this rate fits before it
                    before = time - self.steps[name]
                    follows = before <= max(complete + self.steps[name] / 2, given_up) or before < zero <= time
                if not follows:
                    break
                complete = max(complete, time)
            self.complete[name], self.ahead[name] = complete, [time for time in waiting if time > complete]

    def _follow(self, chunks: Mapping[str, list[float]]) -> None:
        """Take the present from new tokens, but not from one that leaps ahead alone."""
        times = sorted(time for times in chunks.values() for time in times)
        if not times:
            return
        if self.trusted == -math.inf:
            self.trusted = times[0]
        # In a sparse feed, long steps are ordinary.
        pace, before = self.leap if self.pace is None else self.pace, self.trusted
        leap = max(self.leap, SURPRISE * pace)
        if min(self.previous, times[-1]) > self.trusted + leap:  # two calls in a row agree that time has leapt
            self.trusted = min(self.previous, times[-1])
        self.previous = times[-1]
        for time in times:
            if time <= self.trusted + leap:
                self.trusted = max(self.trusted, time)
        self.pace = max(self.trusted - before, pace / 2)
        # A stream's next chunk may take the present back, so that a time that was a little wrong does no lasting harm.
        for name, own in chunks.items():
            if own:
                self.latest[name] = max((time for time in own if time <= self.trusted), default=self.trusted)
        self.present = max(self.latest.values())
