"""Stores made from arrays, for tests that need no video."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mmfuse_asd.clips import Clip
from mmfuse_asd.data.store import Store, frame_dtype
from mmfuse_asd.data.writer import VideoWriter, start_store
from mmfuse_asd.preprocessing import SAMPLE_RATE


def random_clip(preprocessing, frames, *, start=0.0, seed=0):
    """Return noise in every input, at 25 frames a second, with audio that spans the frames."""
    rng = np.random.default_rng(seed)
    record = frame_dtype(preprocessing)
    inputs = {
        name: rng.uniform(0, 255, (frames, *record[name].shape)).astype(record[name].base)
        for name in preprocessing.inputs
    }
    audio = rng.normal(0, 0.1, frames * SAMPLE_RATE // 25).astype(np.float32)
    return Clip(times=start + np.arange(frames) / 25, audio=audio, audio_start=start, **inputs)


def write_store(folder, preprocessing, videos):
    """Write ``{video_id: [(clip, labels), ...]}`` with one row per frame, and open the result."""
    start_store(Path(folder), preprocessing, dict.fromkeys(videos, "test"))
    for video_id, faces in videos.items():
        writer = VideoWriter(Path(folder), video_id, preprocessing)
        tracks = [
            SimpleNamespace(id=f"{video_id}:{n}", times=clip.times, boxes=[[0.2, 0.2, 0.6, 0.7]] * len(clip), clip=clip)
            for n, (clip, _) in enumerate(faces)
        ]
        writer.write_media(tracks, "test")
        writer.write_labels(writer.stored().tracks(), [np.asarray(labels) for _, labels in faces])
        writer.finish("test")
    return Store(folder)


def random_store(folder, preprocessing, lengths=(30, 55, 41, 26), seed=0):
    """Write one video for each length, with one face of noise and random labels."""
    rng = np.random.default_rng(seed)
    videos = {
        f"video{n}": [(random_clip(preprocessing, frames, seed=seed + n), rng.integers(0, 2, frames))]
        for n, frames in enumerate(lengths)
    }
    return write_store(folder, preprocessing, videos)
