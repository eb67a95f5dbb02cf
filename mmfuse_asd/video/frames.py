"""Choosing the pictures to look at, and scanning some of them for faces. Neither needs tracks, so both run ahead."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from mmfuse_asd.media.picture import Moment, Picture
from mmfuse_asd.media.sound import Sound
from mmfuse_asd.pipeline import Stage
from mmfuse_asd.video.networks import Face, scan
from mmfuse_asd.video.stillness import Lookout
from mmfuse_asd.video.tracks import EPSILON

# Seconds between scans of the whole picture, and between scans by tiles.
SCAN_EVERY, TILES_EVERY = 0.2, 1.0


class Frame(NamedTuple):
    """One frame of the source, on its way to the tracker."""

    time: float
    #: None if the model's frame rate has no use for it.
    picture: Picture | None
    sound: Sequence[Sound] = ()
    #: What a scan took for faces.
    candidates: Sequence[Face] = ()


class Thinning(Stage[Moment, Frame]):
    """Keeps the picture nearest to each tick of the model's rate, and those at the ends of a shot.

    Args:
        rate: Ticks a second, or None to keep every picture.
        start: The time of a tick.
        look_ahead: Whether to wait for the next picture. Without it, that is taken to come as soon as the last one
            did, and no picture is known to end a shot.
    """

    def __init__(self, rate: float | None, start: float, *, look_ahead: bool) -> None:
        self._rate, self._start, self._look_ahead = rate, start, look_ahead
        self._last: Moment | None = None
        self._tick: int | None = None

    def push(self, item: Moment) -> list[Frame]:
        last, self._last, time = self._last, item, item.picture.time
        if not self._look_ahead:
            return [self._frame(item, 2 * time - last.picture.time if last else time)]
        if last is None:
            return []
        last.picture.ends_shot = item.picture.starts_shot
        return [self._frame(last, time)]

    def flush(self) -> list[Frame]:
        if not self._look_ahead or self._last is None:
            return []
        self._last.picture.ends_shot = True
        return [self._frame(self._last, math.inf)]

    def _frame(self, moment: Moment, next_time: float) -> Frame:
        picture, last_tick, self._tick = moment.picture, self._tick, None
        if self._rate and not picture.ends_shot:
            # The last tick that is nearer to this picture than to the next.
            self._tick = math.floor(((picture.time + next_time) / 2 - self._start) * self._rate + EPSILON)
        needed = self._tick is None or self._tick != last_tick or picture.starts_shot
        return Frame(picture.time, picture if needed else None, moment.sound)


class Scanning(Stage[Frame, Frame]):
    """Adds the detector's candidates to the frames that are due a scan."""

    ahead = 32

    def __init__(self) -> None:
        self._last_scan = self._last_tiles = -math.inf
        self._lookout = Lookout()

    def push(self, item: Frame) -> list[Frame]:
        if (picture := item.picture) is None:
            return [item]
        if picture.starts_shot:
            self._lookout = Lookout()
        since_tiles = math.inf if picture.starts_shot else picture.time - self._last_tiles + EPSILON
        tiled = since_tiles >= (SCAN_EVERY if picture.ends_shot else TILES_EVERY)
        if not (tiled or picture.ends_shot or picture.time - self._last_scan + EPSILON >= SCAN_EVERY):
            return [item]
        self._last_scan = picture.time
        if tiled:
            self._last_tiles = picture.time
        return [item._replace(candidates=self._scan(picture, tiled))]

    def _scan(self, picture: Picture, tiled: bool) -> list[Face]:
        return scan(picture, tiled=tiled, look=self._lookout)


class BackgroundScanning(Scanning):
    """Scans in a thread, so that no live frame waits for it, and adds the candidates to a later frame.

    Which frame that is depends on the times alone, so the result does not depend on the machine's speed. The tracker
    looks closely at each candidate anyway, and follows a new face backwards.
    """

    def __init__(self) -> None:
        super().__init__()
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[list[Face]] | None = None
        self._due = 0.0

    def push(self, item: Frame) -> list[Frame]:
        if (picture := item.picture) is None:
            return [item]
        found = []
        if self._running and (picture.starts_shot or picture.time >= self._due):
            found, self._running = [] if picture.starts_shot else self._running.result(), None
        (frame,) = super().push(item)
        return [frame._replace(candidates=[*frame.candidates, *found])]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _scan(self, picture: Picture, tiled: bool) -> list[Face]:
        self._running = self._thread.submit(scan, picture, tiled=tiled, look=self._lookout)
        self._due = picture.time + (SCAN_EVERY - EPSILON if tiled else 0)
        # The larger faces of a new shot are wanted at once.
        return scan(picture, tiled=False) if picture.starts_shot else []
