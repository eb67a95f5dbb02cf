"""Finding where one shot ends and the next begins."""

from collections import deque

import cv2
import numpy as np

from mmfuse_asd.media.picture import Moment
from mmfuse_asd.pipeline import Stage

THUMBNAIL = (96, 54)
# A picture starts a shot if it changes by this many levels, and by this many times as much as its neighbours do.
MIN_CHANGE, MIN_RATIO = 16, 3
NEIGHBOURS = 2


class Cuts(Stage[Moment, Moment]):
    """Sets each picture's ``starts_shot``.

    Args:
        look_ahead: Whether to wait for the neighbours that follow a picture, or to go by those before it alone.
        blanks: Gets the first and last time of each run of blank pictures.
    """

    def __init__(self, *, look_ahead: bool, blanks: list[list[float]] | None = None) -> None:
        self._following = NEIGHBOURS if look_ahead else 0
        self._changes = deque([0.0] * NEIGHBOURS, maxlen=NEIGHBOURS + 1 + self._following)
        self._waiting: deque[Moment] = deque()
        self._last: tuple[tuple[int, int], np.ndarray] | None = None
        self._blanks, self._was_blank = blanks, False

    def push(self, item: Moment) -> list[Moment]:
        picture = item.picture
        thumbnail = cv2.cvtColor(picture.yuv(picture.whole(*THUMBNAIL), *THUMBNAIL), cv2.COLOR_YUV2BGR_I420)
        self._note_blank(picture.time, thumbnail)
        # In the dark, hue and saturation are mostly noise. So hue is left out, and black is lifted to grey.
        look = cv2.cvtColor(cv2.add(thumbnail, (32, 32, 32, 0)), cv2.COLOR_BGR2HSV)
        if self._last is None or self._last[0] != picture.size:
            picture.starts_shot, change = True, 0.0
        else:
            _, saturation, brightness, _ = cv2.mean(cv2.absdiff(look, self._last[1]))
            change = (saturation + brightness) / 2
        self._last = picture.size, look
        self._waiting.append(item)
        return self._judge(change)

    def flush(self) -> list[Moment]:
        return [moment for _ in range(self._following) for moment in self._judge(0.0)]

    def _judge(self, change: float) -> list[Moment]:
        """Add the newest change, and return the picture whose neighbours are then known."""
        self._changes.append(change)
        if len(self._changes) != self._changes.maxlen:
            return []
        own = self._changes[NEIGHBOURS]
        usual = (sum(self._changes) - own) / (len(self._changes) - 1)
        moment = self._waiting.popleft()
        moment.picture.starts_shot |= own >= max(MIN_CHANGE, MIN_RATIO * usual)
        return [moment]

    def _note_blank(self, time: float, thumbnail: np.ndarray) -> None:
        if self._blanks is None:
            return
        blank = bool(cv2.meanStdDev(thumbnail[1:-1, 1:-1])[1].max() < 1)
        if blank and not self._was_blank:
            self._blanks.append([time, time])
        if blank:
            self._blanks[-1][1] = time
        self._was_blank = blank
