"""The sound of a file as 16 kHz mono on the player's clock. What the file lacks is marked missing, not silent."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

import av
import numpy as np

from mmfuse_asd.clips import Clip
from mmfuse_asd.errors import InputError
from mmfuse_asd.media.container import decode, open_media, seek
from mmfuse_asd.preprocessing import SAMPLE_RATE

# Timestamps are rounded, so a smaller step between frames is neither a gap nor an overlap.
JITTER = 0.02


class Audio:
    """Reads forward through a file's sound, and holds only what may still be asked for.

    Attributes:
        spans: The start and end, in seconds, of each unbroken stretch decoded so far.
        damage: The times at which sound could not be decoded.
        silent: Whether every sample so far was zero.
    """

    def __init__(self, path: Path, start: float = 0.0, rate: int = SAMPLE_RATE) -> None:
        self._rate = rate
        self.spans: list[list[float]] = []
        self.damage: list[float] = []
        self.silent = True
        self._blocks = self._decode(path, start)
        self._held: deque[tuple[int, np.ndarray]] = deque()
        self._reached = -rate

    def read(self, start: float, end: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples from ``start`` to ``end``, or to where the sound ends, and which of them the file has."""
        low, high = round(start * self._rate), round(end * self._rate)
        while self._reached < high and self._advance():
            pass
        high = max(low, min(high, self._reached))
        samples, seen = np.zeros(high - low, np.float32), np.zeros(high - low, bool)
        for first, block in self._held:
            a, b = max(first, low), min(first + len(block), high)
            if a < b:
                samples[a - low : b - low], seen[a - low : b - low] = block[a - first : b - first], True
        return samples, seen

    def attach(self, clip: Clip, start: float, end: float) -> Clip:
        """Return the clip with the sound that the file has from ``start`` to ``end``."""
        samples, seen = self.read(start, end)
        if not seen.any():
            return clip
        return replace(clip, audio=samples, audio_seen=seen, audio_start=round(start * self._rate) / self._rate)

    def forget(self, before: float) -> None:
        """Read on to this time, and drop the sound before it."""
        while self._held or self._advance():
            first, block = self._held[0]
            if first + len(block) > before * self._rate:
                return
            self._held.popleft()

    def close(self) -> None:
        self._blocks.close()

    def _advance(self) -> bool:
        if (item := next(self._blocks, None)) is None:
            return False
        first, block = item
        self._held.append(item)
        if not self.spans or first > self._reached:
            self.spans.append([first / self._rate, 0.0])
        self._reached = max(self._reached, first + len(block))
        self.spans[-1][1] = self._reached / self._rate
        self.silent = self.silent and not block.any()
        return True

    def _decode(self, path: Path, start: float) -> Generator[tuple[int, np.ndarray], None, None]:
        """Yield mono blocks of about a second, each with the index of its first sample."""
        with open_media(path) as container:
            stream = container.streams.best("audio")
            if stream is None:
                return
            if stream.codec_context is None:
                self.damage.append(0.0)
                return
            seek(container, start)
            run = None
            for time, frame in decode(container, stream, _length, self.damage):
                if run is None or not run.continues(time, frame):
                    if run:
                        yield from run.take(None)
                    run = _Run(time, frame, self._rate)
                yield from run.take(frame)
            if run:
                yield from run.take(None)


class _Run:
    """Resamples and mixes down an unbroken stretch of sound in one format."""

    def __init__(self, time: float, frame: av.AudioFrame, rate: int) -> None:
        self._format = _format(frame)
        self._expected = time
        self._position = round(time * rate)
        self._resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
        self._products = np.zeros((frame.layout.nb_channels,) * 2)

    def continues(self, time: float, frame: av.AudioFrame) -> bool:
        return abs(time - self._expected) <= JITTER and _format(frame) == self._format

    def take(self, frame: av.AudioFrame | None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the blocks that this frame completes. None ends the run."""
        if frame is not None:
            self._expected += _length(frame)
            frame.pts = None
        for block in self._resampler.resample(frame):
            channels = np.nan_to_num(block.to_ndarray().reshape(block.samples, -1), posinf=0, neginf=0)
            yield self._position, self._mix(channels)
            self._position += block.samples

    def _mix(self, channels: np.ndarray) -> np.ndarray:
        # A channel wired the wrong way round would cancel the others, so it is turned over.
        self._products = 0.9 * self._products + channels.T.astype(float) @ channels
        level = np.sqrt(self._products.diagonal())
        lead = np.argmax(level >= level.max() / 2)
        signs = np.where(self._products[lead] < -0.5 * level[lead] * level, -1, 1)
        return channels @ (signs / len(signs)).astype(np.float32)


def _length(frame: av.AudioFrame) -> float:
    return frame.samples / frame.sample_rate


def _format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def read_audio(path: str | os.PathLike[str]) -> np.ndarray:
    """Return all the sound of an audio or video file as float32 mono at 16 kHz, with zeros in any gap."""
    samples, seen = Audio(Path(path)).read(0.0, 1e9)
    if not seen.any():
        raise InputError(f"{path}: the file has no sound that can be decoded")
    return samples
