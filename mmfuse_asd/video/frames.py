"""The pictures of a video file, upright and on their true timestamps."""

import math
from collections.abc import Generator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorRange, VideoReformatter

from mmfuse_asd.errors import InputError
from mmfuse_asd.video.container import decode, open_media, origin, seek
from mmfuse_asd.video.picture import Picture

MAX_SIDE = 8192
# Larger pictures are shrunk to this longer side as they are decoded, which bounds the memory of held frames.
WORKING_SIDE = 1920
# FFmpeg offers to draw text files as video.
_TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")


class Video:
    """A video file that has passed the checks that need no decoding.

    Attributes:
        stated_duration: The length that the file claims, or None.
        start: The time of the first frame.
        end: The time at which the last frame decoded so far ends.
        damage: The times at which frames could not be decoded.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: list[float] = []
        self.end = 0.0
        with open_media(path) as container:
            stream = self._stream(container)
            self._check_size(stream.width, stream.height)
            self.rate = float(stream.guessed_rate or stream.average_rate or 25)
            self.start = 0.0
            if stream.start_time is not None and stream.time_base:
                self.start = float(stream.start_time * stream.time_base) - origin(container)
            self.stated_duration = container.duration / av.time_base if container.duration else None
            if self.stated_duration and "matroska" in container.format.name:  # It states its end, not its length.
                self.stated_duration -= origin(container)

    def pictures(self, start: float = 0.0) -> Generator[Picture, None, None]:
        """Yield the frames in rising time. Those well before ``start`` may be skipped."""
        reformatter, last, layout = VideoReformatter(), -math.inf, None
        with open_media(self.path) as container:
            stream = self._stream(container)
            stream.thread_type = "AUTO"
            seek(container, start)
            for time, frame in decode(container, stream, lambda _: 1 / self.rate, self.damage):
                self._check_size(frame.width, frame.height)
                # Two frames with one timestamp are both kept.
                time = last = max(round(time, 6), round(last + 1e-3, 6), 0.0)
                self.end = time + 1 / self.rate
                stored, size, to_stored = layout = layout or _layout(frame, float(stream.sample_aspect_ratio or 1))
                yield Picture(time, _planes(frame, stored, reformatter), size, to_stored)
        if layout is None and not start:
            raise InputError(f"{self.path}: no frame of the video can be decoded")

    def _stream(self, container: InputContainer) -> av.VideoStream:
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams:
            raise InputError(f"{self.path}: the file has no video stream")
        best = container.streams.best("video")
        stream = next((s for s in streams if s is best), streams[0])
        if stream.codec_context is None:
            raise InputError(f"{self.path}: FFmpeg has no decoder for this video's codec")
        if stream.codec_context.name in _TEXT_CODECS:
            raise InputError(f"{self.path}: this is text, not a video")
        return stream

    def _check_size(self, width: int, height: int) -> None:
        if max(width, height) > MAX_SIDE:
            raise InputError(f"{self.path}: the picture is {width} x {height}; the limit is {MAX_SIDE} on each side")


def _layout(frame: av.VideoFrame, pixel_aspect: float) -> tuple[tuple[int, int], tuple[int, int], np.ndarray]:
    """Return the size at which frames are held, their upright size, and the matrix from upright to held pixels."""
    shrink = min(1, WORKING_SIDE / max(frame.width, frame.height))
    stored = max(1, round(frame.width * shrink)), max(1, round(frame.height * shrink))
    turn = np.eye(2)
    if (display := frame.side_data.get(SideData.DISPLAYMATRIX)) is not None:
        matrix = np.frombuffer(bytes(display), np.int32).reshape(3, 3)[:2, :2].T.astype(float)
        straight = np.eye(2) if abs(matrix[0, 0]) >= abs(matrix[0, 1]) else 1 - np.eye(2)
        turn = np.where(matrix < 0, -straight, straight)
    shown = np.array([max(1, round(frame.width * pixel_aspect)), frame.height])
    to_upright = np.eye(3)
    to_upright[:2, :2] = turn * shown / stored
    to_upright[:2, 2] = -np.minimum(turn, 0) @ shown
    width, height = (abs(turn) @ shown).astype(int).tolist()
    return stored, (width, height), np.linalg.inv(to_upright)


def _planes(frame: av.VideoFrame, size: tuple[int, int], reformatter: VideoReformatter) -> list[np.ndarray]:
    if frame.format.name != "yuv420p" or frame.color_range == ColorRange.JPEG or (frame.width, frame.height) != size:
        frame = reformatter.reformat(
            frame, *size, "yuv420p", src_color_range=frame.color_range, dst_color_range=ColorRange.MPEG
        )
    return [np.frombuffer(p, np.uint8).reshape(-1, p.line_size)[: p.height, : p.width] for p in frame.planes]
