"""The video again, with a green box on each speaking face and a red one on the others."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from mmfuse_asd.media.audio import Audio
from mmfuse_asd.media.background import run_ahead
from mmfuse_asd.media.picture import split_planes
from mmfuse_asd.media.video import Video
from mmfuse_asd.results.track import THRESHOLD, Track

GREEN, RED = (128, 66, 49), (90, 98, 221)  # as Y, U, V
MAX_SIDE, SAMPLE_RATE = 1920, 48_000
TICK = Fraction(1, 90_000)
# Given boxes carry rounded timestamps, which may lie just after their frames.
ROUNDING = 0.006


def write_overlay(tracks: Sequence[Track], source: Path, path: Path, progress: Callable[[float], object]) -> None:
    """Write H.264 on the source's own timestamps, with the sound in mono AAC."""
    video = Video(source)
    waiting = deque(sorted(((track, track.ends) for track in tracks), key=lambda item: item[0].times[0]))
    shown = []
    with (
        av.open(f"file:{path}", "w", format="mp4", options={"movflags": "faststart"}) as output,
        closing(Audio(source, rate=SAMPLE_RATE)) as audio,
        closing(run_ahead(video.pictures(), 4)) as pictures,
    ):
        stream = output.add_stream("libx264", Fraction(video.rate).limit_denominator(1001), {"preset": "veryfast"})
        stream.time_base = stream.codec_context.time_base = TICK
        stream.codec_context.thread_type = "AUTO"
        audio.forget(0)
        sound = output.add_stream("aac", SAMPLE_RATE, layout="mono") if audio.spans else None
        heard = 0

        def add_sound(until: float) -> None:
            nonlocal heard
            while sound and heard < until:
                samples, _ = audio.read(heard, heard + 1)
                if len(samples):
                    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
                    frame.sample_rate, frame.pts = SAMPLE_RATE, heard * SAMPLE_RATE
                    output.mux(sound.encode(frame))
                heard += 1
                audio.forget(heard)

        for picture in pictures:
            shrink = min(1, MAX_SIDE / max(picture.size))
            width, height = (max(2, round(side * shrink / 2) * 2) for side in picture.size)
            if not stream.codec_context.is_open:
                stream.codec_context.width, stream.codec_context.height = width, height
            image, time = picture.yuv(picture.whole(width, height), width, height), picture.time + ROUNDING
            while waiting and waiting[0][0].times[0] <= time:
                shown.append(waiting.popleft())
            shown = [(track, ends) for track, ends in shown if time < ends[-1]]
            for track, ends in shown:
                row = np.searchsorted(track.times, time, "right") - 1
                if time < ends[row]:
                    _draw(image, track.boxes[row], track.id, GREEN if track.speaking[row] >= THRESHOLD else RED)
            frame = av.VideoFrame.from_numpy_buffer(image, "yuv420p")
            frame.pts, frame.time_base = round(picture.time / TICK), TICK
            output.mux(stream.encode(frame))
            add_sound(picture.time)
            progress(picture.time)
        add_sound(max(video.end, video.stated_duration or 0))
        output.mux(stream.encode())
        if sound:
            output.mux(sound.encode())


def _draw(image: np.ndarray, box: np.ndarray, label: str, colour: tuple[int, int, int]) -> None:
    planes = split_planes(image)
    height, width = planes[1].shape
    x1, y1, x2, y2 = (box.clip(0, 1) * [width, height, width, height]).round().astype(int).tolist()
    line = max(1, round(max(width, height) / 320))
    font = cv2.FONT_HERSHEY_SIMPLEX, 0.15 + 0.2 * line
    (text_width, text_height), _ = cv2.getTextSize(label, *font, 1)
    tag_height = text_height // 2 + 4
    bottom = max(y1, tag_height)
    for plane, value, k in zip(planes, colour, (2, 1, 1), strict=True):
        cv2.rectangle(plane, (k * x1, k * y1), (k * x2, k * y2), (value,), k * line)
        cv2.rectangle(
            plane, (k * x1, k * (bottom - tag_height)), (k * (x1 + text_width // 2 + 4), k * bottom), (value,), -1
        )
    cv2.putText(planes[0], label, (2 * x1 + 4, 2 * bottom - 4), *font, (235,), 1, cv2.LINE_AA)
