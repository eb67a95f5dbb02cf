"""Video in, speakers out."""

import math
import os
import statistics
from collections import Counter, defaultdict
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch

from mmfuse_asd.clips import Clip
from mmfuse_asd.errors import InputError
from mmfuse_asd.media.recording import NOTABLE
from mmfuse_asd.model import ROAMASD
from mmfuse_asd.pipeline import Pipeline
from mmfuse_asd.results import Progress, Result, Track
from mmfuse_asd.scoring.agreement import MAX_OFFSET
from mmfuse_asd.scoring.scene import Scene
from mmfuse_asd.session import LiveSession, Scoring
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
        raw: bool = False,
        progress: Progress | None = None,
    ) -> Result:
        """Detect the speakers in a local video file.

        Args:
            video: The file.
            tracks: Boxes to use instead of finding faces: an AVA-style CSV file, in which ``video_id`` is the
                video's stem or the end of its path, or ``{id: (times [N], boxes [N, 4])}`` in seconds and fractions
                of the picture.
            raw: Give the model's own scores, as ``evaluate`` does: no offset is corrected, faces do not compete, and
                nothing is smoothed.
            progress: Called now and then with the seconds done, and the length that the file states or None.

        Raises:
            InputError: The video or the boxes cannot be used.
        """
        path, video_id = Path(video), ""
        if isinstance(tracks, str | os.PathLike):
            from mmfuse_asd.data.given import GivenTracks  # pandas is slow to import

            video_id, tracks = GivenTracks(tracks).of(path)
        scoring, findings = Scoring(self.model, raw=raw), _Findings()
        reader = FaceReader(path, scoring.preprocessing, tracks)
        pipeline = Pipeline([*reader.stages, *scoring.stages(live=False)])
        with closing(pipeline.run(reader.recording.moments(reader.reach + MAX_OFFSET))) as scenes:
            for scene in scenes:
                findings.add(scene)
                if progress:
                    progress(scene.stretch.until, reader.recording.video.stated_duration)
        given, duration = tracks is not None, round(reader.duration, 6)
        found = findings.tracks(given=given)
        if tracks and not found:
            raise InputError(f"{path}: none of the given boxes lies within the video's {duration:.1f} s")
        notes, shots = reader.notes() + findings.notes(), list(pairwise([*findings.cuts, duration]))
        return Result(path.name, duration, notes, found, given, path.absolute(), video_id, findings.offset, shots)

    def live(self, delay: float = 0.4, *, raw: bool = False) -> LiveSession:
        """Start a session that takes frames and sound as they come. Close it, or use it in a ``with`` block.

        Args:
            delay: Seconds of look-ahead, 0 or more. The more, the closer the answers are to those for a file.
            raw: As for a file.
        """
        return LiveSession(Scoring(self.model, raw=raw), delay)


class _Findings:
    """Gathers the scenes of one video."""

    def __init__(self) -> None:
        self.cuts: list[float] = []
        self._parts: dict[str, list[Track]] = defaultdict(list)
        self._sync: dict[str, float] = {}
        self._frames: Counter[str] = Counter()
        self._hidden: Counter[str] = Counter()
        # For how many stretches each offset has held.
        self._offsets: Counter[float] = Counter()

    def add(self, scene: Scene) -> None:
        stretch = scene.stretch
        for part in scene.tracks:
            self._parts[part.id].append(part)
        for piece in stretch.pieces:
            self._frames[piece.id] += len(piece.clip)
            self._hidden[piece.id] += _frames_without_mouth(piece.clip)
        self.cuts += stretch.cuts
        self._sync.update(stretch.sync)
        if stretch.offset is not None:
            self._offsets[stretch.offset] += 1

    @property
    def offset(self) -> float | None:
        """The median over time."""
        return statistics.median_low(self._offsets.elements()) if self._offsets else None

    def tracks(self, *, given: bool) -> list[Track]:
        """Return whole tracks, rounded to the digits that mean something. Given boxes stay as they are."""
        tracks = [Track.join(parts) for parts in self._parts.values()]
        for track in tracks:
            track.boxes = track.boxes if given else track.boxes.round(5)
            track.speaking = np.array([float(f"{score:.8g}") for score in track.speaking])
            track.sync = self._sync.get(track.id)
        return tracks

    def notes(self) -> list[str]:
        notes = [
            f"no view of the mouth in {math.ceil(100 * count / self._frames[name])}% of track {name}"
            for name, count in self._hidden.items()
            if count
        ]
        low, high = min(self._offsets, default=0.0), max(self._offsets, default=0.0)
        if high - low >= NOTABLE:
            return [f"the sound's offset varies from {low:+.2f} to {high:+.2f} s, which was corrected for", *notes]
        if self.offset and abs(self.offset) >= NOTABLE:
            relation = "trails" if self.offset > 0 else "leads"
            return [f"the sound {relation} the picture by {abs(self.offset):.2f} s, which was corrected for", *notes]
        return notes


def _frames_without_mouth(clip: Clip) -> int:
    seen = clip.mouth_seen if clip.landmarks_seen is None else clip.landmarks_seen
    return 0 if seen is None else int((~seen).sum())
