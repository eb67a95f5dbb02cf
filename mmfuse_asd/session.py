"""Pictures and sound in, settled frames out."""

import math
from collections import deque
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple, Self

import numpy as np

from mmfuse_asd.errors import InputError
from mmfuse_asd.media.feed import Feed, checked_picture
from mmfuse_asd.media.picture import Picture
from mmfuse_asd.model import ROAMASD
from mmfuse_asd.pipeline import Pipeline, Stage
from mmfuse_asd.scoring.grid import GridScorer
from mmfuse_asd.scoring.scene import Scene
from mmfuse_asd.scoring.trailing import TrailingScorer
from mmfuse_asd.video.cropping import face_stages
from mmfuse_asd.video.finder import FaceFinder
from mmfuse_asd.video.tracks import EPSILON

# Pictures are held for as long as the look-ahead, and more of it than this changes next to nothing.
MAX_DELAY = 3.0


def speaker_pipeline(model: ROAMASD, faces: Sequence[Stage], *, live: bool) -> Pipeline:
    """Return the pipeline from moments to scenes, given :func:`face_stages`. Files and live sessions both run it."""
    return Pipeline([*faces, TrailingScorer(model) if live else GridScorer(model)])


class LiveFace(NamedTuple):
    """One face in one frame."""

    #: ``"0"``, ``"1"`` and so on in order of appearance. It lasts until a cut, or until the face is lost for a second.
    id: str
    #: x1, y1, x2, y2 as fractions of the picture.
    box: tuple[float, float, float, float]
    #: The probability that it is speaking.
    speaking: float


class LiveFrame(NamedTuple):
    """The answer for one frame."""

    #: As it was pushed.
    time: float
    faces: list[LiveFace]


class LiveSession:
    """Tells who is speaking in frames as they come. :meth:`SpeakerDetector.live` makes one.

    Every frame is answered once, in the order pushed, and at the latest by the first frame that is ``delay`` seconds
    newer. Use a session from one thread at a time; any number of sessions may share a detector.
    """

    def __init__(self, model: ROAMASD, delay: float) -> None:
        if not isinstance(delay, Real) or not 0 <= delay < math.inf:
            raise InputError(f"delay is {delay!r}; give the seconds of look-ahead, 0 or more")
        rule = model.config.preprocessing
        self._delay: float = min(float(delay), MAX_DELAY, rule.window / 2)
        faces = face_stages(FaceFinder(), rule, delay=self._delay)
        self._open: tuple[Feed, Pipeline] | None = Feed(), speaker_pipeline(model, faces, live=True)
        # The frames not yet answered, each with its time on the pipeline's clock.
        self._pending: deque[tuple[float, LiveFrame]] = deque()

    def push_audio(self, samples: np.ndarray, time: float, *, rate: int) -> None:
        """Add sound. A frame is judged by the sound that has been pushed when it is answered.

        Args:
            samples: ``[S]`` or ``[S, channels]``, as float from -1 to 1 or as int16, of any length.
            time: Of the first sample, in seconds on the clock of the frames.
            rate: Samples a second.

        Raises:
            InputError: An argument cannot be used. The session goes on without this sound.
        """
        feed, _ = self._parts()
        feed.add_sound(samples, time, rate)

    def push_frame(self, rgb: np.ndarray, time: float) -> list[LiveFrame]:
        """Add a frame, and return the frames that are now settled.

        Args:
            rgb: uint8 ``[height, width, 3]``. It is copied, so its memory may be used again.
            time: When it was taken, in seconds from any origin.

        Raises:
            InputError: An argument cannot be used. The session goes on without this frame.
        """
        return self.push_picture(checked_picture(rgb, time))

    def push_picture(self, picture: Picture) -> list[LiveFrame]:
        """As :meth:`push_frame`, for a decoded picture."""
        feed, pipeline = self._parts()
        moment = feed.moment(picture)
        self._pending.append((moment.picture.time, LiveFrame(picture.time, [])))
        self._fill(pipeline.push(moment))
        if feed.camera.doubted:  # If it was a stall, the frames before it are overdue.
            return self.flush()
        return self._release(moment.picture.time - self._delay + EPSILON)

    def flush(self) -> list[LiveFrame]:
        """Return all frames not yet answered, with the look-ahead that they have. The session may go on."""
        _, pipeline = self._parts()
        self._fill(pipeline.flush())
        return self._release(math.inf)

    def close(self) -> None:
        """End the session's threads and free its memory. Frames not yet answered are dropped."""
        if self._open:
            self._open[1].close()
        self._open = None
        self._pending.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _parts(self) -> tuple[Feed, Pipeline]:
        if self._open is None:
            raise RuntimeError("the session is closed; start another with detector.live()")
        return self._open

    def _fill(self, scenes: list[Scene]) -> None:
        frames = dict(self._pending)
        for track in (track for scene in scenes for track in scene.tracks):
            for time, box, speaking in zip(track.times, track.boxes.tolist(), track.speaking.tolist(), strict=True):
                frames[time].faces.append(LiveFace(track.id, tuple(box), speaking))

    def _release(self, until: float) -> list[LiveFrame]:
        frames = []
        while self._pending and self._pending[0][0] <= until:
            frames.append(self._pending.popleft()[1])
            frames[-1].faces.sort(key=lambda face: int(face.id))
        return frames
