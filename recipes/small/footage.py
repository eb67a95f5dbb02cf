"""Reading, degrading and writing the short videos that the recipe and its tests are made of."""

from collections.abc import Sequence
from pathlib import Path

import av
import cv2
import numpy as np

from mmfuse_asd.preprocessing import SAMPLE_RATE

RATE = 25
SAMPLES_PER_FRAME = SAMPLE_RATE // RATE


def read_frames(path: Path) -> list[np.ndarray]:
    """Return RGB pictures at 25 a second."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    times = np.array([frame.time for frame in frames])
    nearest = np.abs(np.arange(times[0], times[-1] + 0.01, 1 / RATE)[:, None] - times).argmin(1)
    return [frames[index].to_ndarray(format="rgb24") for index in nearest]


def degrade(frames: Sequence[np.ndarray], smallest: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Make square frames smaller, blurred, dim and grainy."""
    side = 2 * round(np.exp(rng.uniform(np.log(smallest), np.log(len(frames[0])))) / 2)
    tones = (rng.uniform(90, 255) * np.linspace(0, 1, 256) ** rng.uniform(0.7, 1.6)).astype(np.uint8)
    blur = rng.uniform(0.1, 0.9) + 0.3 * (len(frames[0]) / side - 1)
    grain = rng.normal(0, 4 * rng.random() ** 2, (2 * side, side, 1)).repeat(3, 2).round().astype(np.int16)
    small = (cv2.resize(cv2.GaussianBlur(frame, (0, 0), blur), (side, side)) for frame in frames)
    return [cv2.add(cv2.LUT(frame, tones), grain[rng.integers(side) :][:side], dtype=cv2.CV_8U) for frame in small]


def write_video(path: Path, frames: Sequence[np.ndarray], audio: np.ndarray, *, crf: int, bit_rate: int) -> None:
    """Write H.264 and AAC. The sound is looped or cut to the length of the picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", RATE, {"crf": str(crf), "preset": "superfast", "threads": "1"})
        video.codec_context.height, video.codec_context.width = frames[0].shape[:2]
        sound = container.add_stream("aac", SAMPLE_RATE, {"aac_coder": "fast"}, layout="mono", bit_rate=bit_rate)
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(video.encode())
        container.mux(sound.encode(audio_frame(np.resize(audio, len(frames) * SAMPLES_PER_FRAME))) + sound.encode())


def audio_frame(audio: np.ndarray) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
    frame.sample_rate, frame.pts = SAMPLE_RATE, 0
    return frame
