"""The sound of a file, on the player's clock."""

import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from mmfuse_asd.errors import InputError
from mmfuse_asd.media.container import decode, open_media, seek
from mmfuse_asd.media.sound import Mixer, Run, Sound, SoundBuffer, length
from mmfuse_asd.preprocessing import SAMPLE_RATE

# Timestamps are rounded, so a smaller step between frames is neither a gap nor an overlap.
JITTER = 0.02


class Audio:
    """The audio stream that FFmpeg ranks best. A file may have none.

    Attributes:
        spans: The start and end, in seconds, of each unbroken stretch that :meth:`sound` has given.
        damage: The times at which sound could not be decoded.
        silent: Whether every sample of those stretches was zero.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spans: list[list[float]] = []
        self.damage: list[float] = []
        self.silent = True

    def sound(self, start: float = 0.0) -> Generator[Sound, None, None]:
        """Yield mono blocks at 16 kHz. Those well before ``start`` may be skipped."""
        reached, mix, last_run = -SAMPLE_RATE, Mixer(), None
        with closing(self.channels(SAMPLE_RATE, start=start)) as blocks:
            for run, block in blocks:
                if run is not last_run:
                    mix, last_run = Mixer(), run
                if not self.spans or block.first > reached:
                    self.spans.append([block.first / SAMPLE_RATE, 0.0])
                reached = max(reached, block.stop)
                self.spans[-1][1] = reached / SAMPLE_RATE
                mono = mix(block.samples, SAMPLE_RATE)
                self.silent = self.silent and not mono.any()
                yield Sound(block.first, mono)

    def channels(
        self, rate: int, layout: str | None = None, start: float = 0.0
    ) -> Generator[tuple[Run, Sound], None, None]:
        """Yield blocks ``[S, channels]`` of up to a second, each with the unbroken run that it belongs to."""
        with open_media(self.path) as container:
            stream = container.streams.best("audio")
            if stream is None:
                return
            if stream.codec_context is None:
                self.damage.append(0.0)
                return
            seek(container, start)
            run = None
            for time, frame in decode(container, {stream: length}, self.damage):
                if run is None or not run.continues(time, frame, JITTER):
                    if run:
                        yield from ((run, block) for block in run.take(None))
                    run = Run(time, frame, rate, layout, block=rate)
                yield from ((run, block) for block in run.take(frame))
            if run:
                yield from ((run, block) for block in run.take(None))


class SoundReader:
    """Gives parts of a file's sound in rising time, and holds little else. Close it."""

    def __init__(self, path: Path) -> None:
        self._blocks, self._buffer = Audio(path).sound(), SoundBuffer()

    def read(self, start: float, end: float) -> np.ndarray:
        """Return float32 mono at 16 kHz, with zeros where the file has no sound."""
        while self._buffer.reached < end * SAMPLE_RATE and (block := next(self._blocks, None)):
            self._buffer.add([block])
            self._buffer.forget(start - 5)
        samples, _ = self._buffer.read(start, end)
        return np.pad(samples, (0, round(end * SAMPLE_RATE) - round(start * SAMPLE_RATE) - len(samples)))

    def close(self) -> None:
        self._blocks.close()


def read_audio(path: str | os.PathLike[str]) -> np.ndarray:
    """Return all the sound of an audio or video file as float32 mono at 16 kHz, with zeros in any gap."""
    samples, seen = SoundBuffer(Audio(Path(path)).sound()).read(0.0, 1e9)
    if not seen.any():
        raise InputError(f"{path}: the file has no sound that can be decoded")
    return samples
