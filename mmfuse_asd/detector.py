"""Video in, speakers out."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Self

import numpy as np
import torch

from mmfuse_asd.clips import Clip
from mmfuse_asd.errors import InputError
from mmfuse_asd.media.background import run_ahead
from mmfuse_asd.media.container import video_ids
from mmfuse_asd.model import ROAMASD
from mmfuse_asd.results import Progress, Result
from mmfuse_asd.results.track import Track
from mmfuse_asd.scoring.windows import StreamScorer
from mmfuse_asd.video import FaceReader
from mmfuse_asd.video.tracking import Boxes
from mmfuse_asd.video.tracks import MAX_GAP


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
        path = Path(video)
        video_id, boxes = GivenTracks(tracks).of(path) if isinstance(tracks, str | os.PathLike) else ("", tracks)
        rule = self.model.config.preprocessing
        reader = FaceReader(path, rule, boxes)

        def attach_audio(clip: Clip, start: float, end: float) -> Clip:
            reader.audio.forget(start)
            return reader.audio.attach(clip, start, end)

        scorer = StreamScorer(self.model, attach_audio)
        rows: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        hidden: dict[str, int] = {}
        with closing(reader.audio):
            with closing(run_ahead(reader.stretches(), 4)) as stretches:
                for until, pieces, ended in stretches:
                    for piece in pieces:
                        rows.setdefault(piece.id, []).append((piece.times, piece.boxes))
                        scorer.add(piece.id, piece.clip)
                        hidden[piece.id] = hidden.get(piece.id, 0) + _frames_without_mouth(piece.clip)
                    for name in ended:
                        scorer.end(name)
                    # At the model's frame rate, a piece may begin a little before the last one ended.
                    scorer.advance(until - MAX_GAP)
                    if progress:
                        progress(until, reader.video.stated_duration)
            scorer.advance(math.inf)
            notes = reader.notes()

        found = []
        for name, parts in rows.items():
            times, places = map(np.concatenate, zip(*parts, strict=True))
            model_times, scores = scorer.finished[name]
            speaking = np.array([float(f"{score:.8g}") for score in np.interp(times, model_times, scores)])
            found.append(Track(name, times, places.round(5) if boxes is None else places, speaking))
            if hidden[name]:
                notes.append(f"no view of the mouth in {math.ceil(100 * hidden[name] / len(scores))}% of track {name}")
        if boxes and not found:
            raise InputError(f"{path}: none of the given boxes lies within the video's {reader.duration:.1f} s")
        return Result(path.name, round(reader.duration, 6), notes, found, boxes is not None, path.absolute(), video_id)


def _frames_without_mouth(clip: Clip) -> int:
    seen = clip.mouth_seen if clip.landmarks_seen is None else clip.landmarks_seen
    return 0 if seen is None else int((~seen).sum())


class GivenTracks:
    """The boxes in an AVA-style CSV file, or in a folder of them. Labels are not read.

    Args:
        path: The file or folder.
        videos: All the videos that will be asked about, so that no two of them get the same rows.
    """

    def __init__(self, path: str | os.PathLike[str], videos: Iterable[Path] = ()) -> None:
        from mmfuse_asd.data.ava import read_ava  # pandas is slow to import

        self._path = path
        groups = read_ava(Path(path), labels=False).groupby("video_id")
        self._videos = {str(name).replace("\\", "/"): (str(name), rows) for name, rows in groups}
        self._claims = defaultdict(list)
        for video in videos:
            self._claims[self._match(video)].append(video)

    def _match(self, video: Path) -> str | None:
        return next((name for name in reversed(video_ids(video)) if name in self._videos), None)

    def of(self, video: Path) -> tuple[str, Boxes]:
        """Return the longest ``video_id`` that fits this video, and its tracks."""
        from mmfuse_asd.data.ava import tracks_of

        if (name := self._match(video)) is None:
            others = ", ".join(map(repr, list(self._videos)[:3])) + (", ..." if len(self._videos) > 3 else "")
            raise InputError(f"{video}: {self._path} has no row with the video_id {video.stem!r}, only {others}")
        if rivals := [other for other in self._claims[name] if other != video]:
            raise InputError(f"{video}: the video_id {name!r} also fits {rivals[0]}; give it as a path in {self._path}")
        video_id, rows = self._videos[name]
        return video_id, tracks_of(rows)
