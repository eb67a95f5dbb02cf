"""Video in, speakers out."""

import math
import os
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from typing import Self

import numpy as np
import torch

from mmfuse_asd.clips import Clip
from mmfuse_asd.errors import InputError
from mmfuse_asd.model import ROAMASD
from mmfuse_asd.results import Progress, Result, Track
from mmfuse_asd.session import LiveSession, speaker_pipeline
from mmfuse_asd.video import FaceReader
from mmfuse_asd.video.given import Boxes


class SpeakerDetector:
    """Finds the faces in a video and tells when each one is speaking.

    Args:
        model: A trained model. It is moved to ``device`` and put in eval mode.
        device: By default CUDA if there is one, or else the CPU. Faces are always found on the CPU.
    """

    def __init__(self, model: ROAMASD, *, device: str | torch.device | None = None) -> None:
        if isinstance(model, str | os.PathLike):
            raise TypeError(f"give a model, or load one with SpeakerDetector.from_pretrained({str(model)!r})")
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:  # A CPU build of torch asserts.
            cause = str(error).splitlines()[0].split(". ")[0]
            raise InputError(f"the device {str(device)!r} cannot be used: {cause}") from error
        self.model = model.to(device).eval()

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str] = "small", *, device: str | torch.device | None = None
    ) -> Self:
        """Load ``"small"``, a folder written by ``save_pretrained``, or the Hub id of one.

        On GPUs since Ampere, the encoders run in bfloat16.
        """
        detector = cls(ROAMASD.from_pretrained(source), device=device)
        if detector.model.device.type == "cuda" and torch.cuda.get_device_capability(detector.model.device) >= (8, 0):
            detector.model.use_bfloat16()
        return detector

    def __call__(
        self,
        video: str | os.PathLike[str],
        *,
        tracks: str | os.PathLike[str] | Boxes | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Detect the speakers in a local video file.

        Args:
            video: The file.
            tracks: Boxes to use instead of finding faces: an AVA-style CSV file, in which ``video_id`` is the
                video's stem or the end of its path, or ``{id: (times [N], boxes [N, 4])}`` in seconds and fractions
                of the picture.
            progress: Called now and then with the seconds done, and the length that the file states or None.

        Raises:
            InputError: The video or the boxes cannot be used.
        """
        path, video_id = Path(video), ""
        if isinstance(tracks, str | os.PathLike):
            from mmfuse_asd.data.given import GivenTracks  # pandas is slow to import

            video_id, tracks = GivenTracks(tracks).of(path)
        reader = FaceReader(path, self.model.config.preprocessing, tracks)
        pipeline = speaker_pipeline(self.model, reader.stages, live=False)
        parts: dict[str, list[Track]] = defaultdict(list)
        frames: Counter[str] = Counter()
        hidden: Counter[str] = Counter()
        with closing(pipeline.run(reader.recording.moments(reader.reach))) as scenes:
            for scene in scenes:
                for part in scene.tracks:
                    parts[part.id].append(part)
                for piece in scene.stretch.pieces:
                    frames[piece.id] += len(piece.clip)
                    hidden[piece.id] += _frames_without_mouth(piece.clip)
                if progress:
                    progress(scene.stretch.until, reader.recording.video.stated_duration)
        if tracks and not parts:
            raise InputError(f"{path}: none of the given boxes lies within the video's {reader.duration:.1f} s")
        given = tracks is not None
        found = [_joined(track, given=given) for track in parts.values()]
        notes = reader.notes() + [
            f"no view of the mouth in {math.ceil(100 * count / frames[name])}% of track {name}"
            for name, count in hidden.items()
            if count
        ]
        return Result(path.name, round(reader.duration, 6), notes, found, given, path.absolute(), video_id)

    def live(self, delay: float = 0.4) -> LiveSession:
        """Start a session that takes frames and sound as they come. Close it, or use it in a ``with`` block.

        Args:
            delay: Seconds of look-ahead, 0 or more. The more, the closer the answers are to those for a file.
        """
        return LiveSession(self.model, delay)


def _joined(parts: list[Track], *, given: bool) -> Track:
    """Return a whole track, rounded to the digits that mean something. Given boxes stay as they are."""
    times, boxes, scores = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("times", "boxes", "speaking")
    )
    speaking = np.array([float(f"{score:.8g}") for score in scores])
    return Track(parts[0].id, times, boxes if given else boxes.round(5), speaking)


def _frames_without_mouth(clip: Clip) -> int:
    seen = clip.mouth_seen if clip.landmarks_seen is None else clip.landmarks_seen
    return 0 if seen is None else int((~seen).sum())
