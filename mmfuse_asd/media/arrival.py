"""A container read as it arrives, such as from a pipe: one pass, with no seeking and no look at its end."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from mmfuse_asd.errors import InputError
from mmfuse_asd.media.container import decode
from mmfuse_asd.media.picture import Picture
from mmfuse_asd.media.sound import length, samples_of
from mmfuse_asd.media.video import Converter, frame_rate, video_stream

# Containers store sound up to a second after its pictures. It has stalled if it is later than this, or by more frames.
MAX_WAIT, MAX_WAITING = 1.5, 200


class Chunk(NamedTuple):
    """Sound as it was decoded: float32 ``[S, channels]``."""

    samples: np.ndarray
    time: float
    rate: int


def arrivals(container: InputContainer, name: object) -> Iterator[Picture | Chunk]:
    """Yield pictures and sound with the container's own stamps. A picture follows the sound that goes with it."""
    video, audio = video_stream(container, name), container.streams.best("audio")
    lengths: dict[Any, Callable[[Any], float]] = {video: lambda _: 1 / frame_rate(video)}
    heard = -np.inf
    if audio is not None and audio.codec_context is not None:
        lengths[audio], heard = length, 0.0
    waiting: deque[Picture] = deque()
    convert, to_floats, sound_format = None, av.AudioResampler("flt"), None
    for time, frame in decode(container, lengths, deque(maxlen=0)):
        if isinstance(frame, av.AudioFrame):
            if sound_format != (sound_format := (frame.format.name, frame.layout.name, frame.sample_rate)):
                to_floats = av.AudioResampler("flt")
            heard, frame.pts = time + length(frame), None
            yield from (Chunk(samples_of(part), time, part.sample_rate) for part in to_floats.resample(frame))
        else:
            if convert is None or convert.coded != (frame.width, frame.height):
                convert = Converter(frame, video, name)
            waiting.append(convert(time, frame))
        while waiting and not (heard < waiting[0].time <= waiting[-1].time < heard + MAX_WAIT):
            yield waiting.popleft()
        if len(waiting) > MAX_WAITING:
            yield waiting.popleft()
    if convert is None:
        raise InputError(f"{name}: no frame of the video can be decoded")
    yield from waiting
