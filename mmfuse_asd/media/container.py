"""Opening local media files, and decoding their streams on the player's clock."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from mmfuse_asd.errors import InputError

VIDEO_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".dv", ".f4v", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg"),
    *(".mpg", ".mts", ".mxf", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
)
# A clock that runs back by more than this was restarted, as where recordings are joined end to end.
RESTART = 0.5
# PyAV 18 refuses a file whose tags are not UTF-8, unless told otherwise. PyAV 19 accepts it, and has no such keyword.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if hasattr(InputContainer, "metadata_errors") else {}


def video_ids(path: Path) -> list[str]:
    """Return the ids that fit a video, from the shortest: each end of its path, without and with the extension."""
    parts = path.absolute().as_posix().split("/")
    ends = ("/".join(parts[-count:]) for count in range(1, len(parts) + 1))
    return list(dict.fromkeys(name for end in ends for name in (end.removesuffix(path.suffix), end)))


def open_media(path: Path) -> InputContainer:
    """Open a local file. Neither its name nor its contents can make FFmpeg use the network."""
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "no such file (only local files are opened)"
        raise InputError(f"{path}: {cause}")
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty")
    try:
        return av.open(f"file:{path.absolute()}", container_options={"protocol_whitelist": "file"}, **_ANY_TAGS)
    except av.FFmpegError as error:
        raise InputError(
            f"{path}: not a media file, damaged, or a playlist of remote files ({error.strerror})"
        ) from error


def origin(container: InputContainer) -> float:
    """Return the timestamp, in seconds, that a player shows as zero."""
    return (container.start_time or 0) / av.time_base


def seek(container: InputContainer, time: float) -> None:
    """Skip what lies well before ``time``. Some formats land late, so this aims early."""
    if time > 20 and container.start_time is not None and not _may_restart(container):
        container.seek(round((origin(container) + time - 10) * av.time_base))


def decode(
    container: InputContainer, stream: Any, length: Callable[[Any], float], damage: list[float]
) -> Iterator[tuple[float, Any]]:
    """Yield each frame that can be decoded with its time, and add the times of the others to ``damage``.

    Args:
        container: An open file.
        stream: One of its streams.
        length: Gives a frame's duration in seconds, which places the next frame if that has no usable timestamp.
        damage: Grows as the stream is read.
    """
    start, tick, expected = origin(container), float(stream.time_base), 0.0
    timestamp = _Timestamps()
    for frame in _frames(container, stream):
        if frame is None or frame.is_corrupt:
            damage.append(expected)
        if frame is not None:
            stamp = timestamp(frame)
            time = expected if stamp is None else stamp * tick - start
            expected = time + length(frame)
            yield time, frame


class _Timestamps:
    """Gives each frame its presentation stamp, or its decoding stamp if those have run backwards less often.

    FFmpeg's own tools choose so, because AVI, for one, stores no presentation stamps. Few PyAV releases pass it on.
    """

    def __init__(self) -> None:
        self._last_pts = self._last_dts = -math.inf
        self._pts_faults = self._dts_faults = 0

    def __call__(self, frame: Any) -> int | None:
        pts, dts = frame.pts, frame.dts
        if pts is None and dts is None:
            return None
        self._pts_faults += pts is not None and pts <= self._last_pts
        self._dts_faults += dts is not None and dts <= self._last_dts
        self._last_pts = pts = dts if pts is None else pts
        self._last_dts = dts = pts if dts is None else dts
        return pts if self._pts_faults <= self._dts_faults else dts


def _frames(container: InputContainer, stream: Any) -> Iterator[Any]:
    """Yield decoded frames, and None wherever some were lost."""
    try:
        for packet in _joined(container, stream) if _may_restart(container) else container.demux(stream):
            try:
                yield from packet.decode()
            except av.FFmpegError:
                yield None
    except av.FFmpegError:
        yield from stream.decode(None)
        yield None


def _may_restart(container: InputContainer) -> bool:
    return av.format.Flags.ts_discont in av.format.Flags(container.format.flags)


def _joined(container: InputContainer, stream: Any) -> Iterator[av.Packet]:
    """Yield a stream's packets on a clock that never restarts. All streams get one shift, so that they stay in step."""
    shifts, end = [0.0], -math.inf
    places: dict[int, tuple[int, float]] = {}
    for packet in container.demux([*container.streams.video, *container.streams.audio]):
        # MPEG-TS stamps one audio frame in several. FFmpeg guesses the rest from the file's first sample rate.
        guessed = packet.pos is None and packet.stream.type == "audio" and container.format.name == "mpegts"
        if packet.dts is not None and packet.time_base:
            tick = float(packet.time_base)
            part, last = places.get(packet.stream.index, (len(shifts) - 1, -math.inf))
            time = packet.dts * tick
            part += time < last - RESTART
            if part == len(shifts):
                shifts.append(end - time)
            places[packet.stream.index] = part, last if guessed else time
            end = max(end, time + (packet.duration or 0) * tick + shifts[part])
            packet.dts += round(shifts[part] / tick)
            if packet.pts is not None:
                packet.pts += round(shifts[part] / tick)
        if packet.stream.index == stream.index:
            if guessed:
                packet.pts = packet.dts = None
            yield packet
