"""Scoring clips of any length in overlapping windows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from mmfuse_asd.clips import Clip
from mmfuse_asd.model import ROAMASD, collate, to_device
from mmfuse_asd.preprocessing import Preprocessing

# Frames in one batch. Pixel encoders hold about a megabyte of activations for each.
BATCH_FRAMES = {"landmarks": 4000, "pixels": 600}


def score_clips(model: ROAMASD, clips: Sequence[Clip]) -> list[np.ndarray]:
    """Return the speaking probability in every frame of each clip.

    Windows lie on one grid in time. Clips that have the same audio in a window share one encoding of it.
    """
    rule = model.config.preprocessing
    places = [(index, window) for index, clip in enumerate(clips) for window in rule.windows(clip.times)]
    places.sort(key=lambda place: place[1].cell)
    windows = [cut_to_cell(clips[index].frames(window.frames), window.cell, rule) for index, window in places]
    scores: list[dict[int, np.ndarray]] = [{} for _ in clips]
    for (index, window), probabilities in zip(places, _predict(model, windows), strict=True):
        scores[index][window.cell] = probabilities
    return [_blend(clip.times, found, rule) for clip, found in zip(clips, scores, strict=True)]


@dataclass
class _Track:
    times: list[np.ndarray] = field(default_factory=list)
    #: The frames that a cell still to be scored may need.
    waiting: list[Clip] = field(default_factory=list)
    scores: dict[int, np.ndarray] = field(default_factory=dict)
    ended: bool = False


class StreamScorer:
    """Gives the scores of :func:`score_clips` to tracks that arrive in pieces, and holds one window of each.

    Args:
        model: In eval mode.
        attach_audio: Returns a clip with the sound between two times. The times never go back.
    """

    def __init__(self, model: ROAMASD, attach_audio: Callable[[Clip, float, float], Clip]) -> None:
        self._model, self._rule, self._attach_audio = model, model.config.preprocessing, attach_audio
        self._open: dict[str, _Track] = {}
        self._cell = 0
        #: For each finished track, the times of the model's frames and their scores.
        self.finished: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, name: str, piece: Clip) -> None:
        if len(piece):
            track = self._open.setdefault(name, _Track())
            track.times.append(piece.times)
            track.waiting.append(piece)

    def end(self, name: str) -> None:
        self._open[name].ended = True

    def advance(self, until: float) -> None:
        """Score the cells that end by this time, up to which every frame has been added."""
        while waiting := {name: track for name, track in self._open.items() if track.waiting}:
            first = min(track.waiting[0].times[0] for track in waiting.values())
            self._cell = max(self._cell, self._rule.cells(first - self._rule.window, first)[0])
            if self._rule.cell_span(self._cell)[1] > until:
                break
            self._score_cell(waiting)
            self._cell += 1
        for name in [name for name, track in self._open.items() if track.ended and not track.waiting]:
            track = self._open.pop(name)
            times = np.concatenate(track.times)
            self.finished[name] = times, _blend(times, track.scores, self._rule)

    def _score_cell(self, tracks: Mapping[str, _Track]) -> None:
        cell, rule = self._cell, self._rule
        sound = self._attach_audio(Clip(times=np.empty(0)), *rule.cell_span(cell))
        windows = {}
        for name, track in tracks.items():
            clip = Clip.join(track.waiting)
            rest = clip.frames(clip.times >= rule.cell_span(cell + 1)[0])
            track.waiting = [rest] if len(rest) else []
            cells = rule.cells(track.times[0][0], track.times[-1][-1])
            frames = rule.frames_in(cell, clip.times)
            if frames.start < frames.stop and (cell in cells if track.ended else cell >= cells[0]):
                heard = replace(
                    clip.frames(frames), audio=sound.audio, audio_seen=sound.audio_seen, audio_start=sound.audio_start
                )
                windows[name] = cut_to_cell(heard, cell, rule)
        for name, probabilities in zip(windows, _predict(self._model, list(windows.values())), strict=True):
            tracks[name].scores[cell] = probabilities


def cut_to_cell(clip: Clip, cell: int, rule: Preprocessing) -> Clip:
    """Return the frames of one window with the audio that the model hears for them."""
    start, end = rule.cell_span(cell)
    if rule.audio_span == "track":
        start, end = clip.span[0], min(end, clip.span[1])
    return clip.with_audio_between(start, end)


def _blend(times: np.ndarray, scores: Mapping[int, np.ndarray], rule: Preprocessing) -> np.ndarray:
    blended = np.zeros(len(times))
    for cell, frames, weights in rule.windows(times):
        blended[frames] += weights * scores[cell]
    return blended.clip(0, 1)


@torch.inference_mode()
def _predict(model: ROAMASD, windows: Sequence[Clip]) -> list[np.ndarray]:
    limit = BATCH_FRAMES["pixels" if model.config.preprocessing.needs_crops else "landmarks"]
    results = []
    for group in _batches(windows, limit, keep_together=Clip.has_audio_of):
        # The audio of a group is encoded once, however many batches its faces fill.
        unseen = [replace(clip, face=None, mouth=None, landmarks=None) for clip in group]
        sound = to_device(collate(unseen, model.config, share_audio=True), model.device)
        audio = model.encode_audio(sound.get("waveform"), sound.get("audio_start", 0.0), sound.get("audio_mask"))
        done = 0
        for clips in _batches(group, limit, keep_together=lambda *_: False):
            video = collate([replace(clip, audio=None) for clip in clips], model.config)
            index = sound["audio_index"][done : done + len(clips)] if audio else None
            rows = model.predict(**video, encoded=audio, audio_index=index).cpu().numpy()
            results += [row[: len(clip)] for row, clip in zip(rows, clips, strict=True)]
            done += len(clips)
    return results


def _batches(clips: Sequence[Clip], limit: int, keep_together: Callable[[Clip, Clip], bool]) -> Iterator[list[Clip]]:
    """Yield runs of clips with at most ``limit`` frames once padded, as far as ``keep_together`` allows."""
    batch: list[Clip] = []
    for clip in clips:
        full = (len(batch) + 1) * max(map(len, [clip, *batch])) > limit or len(batch) >= 16
        if batch and full and not keep_together(batch[-1], clip):
            yield batch
            batch = []
        batch.append(clip)
    if batch:
        yield batch
