"""From a video file to the clips of its faces, in one pass and in bounded memory."""

import math
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, count, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmfuse_asd.clips import Clip, frame_length
from mmfuse_asd.errors import InputError
from mmfuse_asd.media.audio import Audio
from mmfuse_asd.media.background import run_ahead
from mmfuse_asd.media.picture import Picture
from mmfuse_asd.media.video import Video
from mmfuse_asd.preprocessing import Preprocessing
from mmfuse_asd.video.cuts import mark_cuts
from mmfuse_asd.video.tracking import Boxes, BoxFollower, FaceFinder, Frame, scanned
from mmfuse_asd.video.tracks import EPSILON, MAX_GAP, SMOOTHING, FaceTrack, Resampler, Sightings

# A frame is settled once no later one can change its crops. That is done for half a second at a time.
DELAY, STRIDE = MAX_GAP + SMOOTHING + 0.1, 0.5
# Streams rarely start and end together, so a shorter lack is not worth a note.
NOTABLE = 0.2
MAX_SPANS_NOTED = 5
# Lips move with 4 to 5 syllables a second, which fewer frames than this cannot follow.
MIN_RATE = 8


class Stretch(NamedTuple):
    """What was learnt about the faces since the last stretch."""

    #: Every frame up to this time has now been reported.
    until: float
    pieces: list[FaceTrack]
    #: The ids of the tracks that will get no more pieces.
    ended: list[str]


class FaceReader:
    """Reads the faces of one video.

    Args:
        path: A local video file.
        preprocessing: What to extract.
        boxes: For each track id, rising times ``[N]`` and boxes ``[N, 4]`` in fractions of the upright picture.
            Without them, faces are found and tracked.
    """

    def __init__(self, path: str | os.PathLike[str], preprocessing: Preprocessing, boxes: Boxes | None = None) -> None:
        self.video = Video(Path(path))
        self._preprocessing = preprocessing
        self._start, self._stop = 0.0, math.inf
        self._boxes = None
        if boxes is not None:
            self._boxes = {str(name): _checked(name, *track) for name, track in boxes.items()}
            first = min((times[0] for times, _ in self._boxes.values()), default=0.0)
            self._start = max(0.0, preprocessing.cell_span(preprocessing.cells(first, first)[0])[0])
            self._stop = max((times[-1] for times, _ in self._boxes.values()), default=0.0) + MAX_GAP
        self.audio = Audio(self.video.path, self._start)
        self._blanks: list[list[float]] = []
        self._names = map(str, count())
        self._resamplers: dict[str, Resampler] = {}
        self._rows_read: dict[str, int] = {}

    @property
    def duration(self) -> float:
        """The length of the video in seconds, once it has been read."""
        partly_read = not 0 < self.video.end <= self._stop
        return (self.video.stated_duration or self.video.end) if partly_read else self.video.end

    def tracks(self) -> Iterator[FaceTrack]:
        """Yield each whole track, with its audio, when it ends."""
        open_tracks: dict[str, list[FaceTrack]] = {}
        with closing(self.audio), closing(self.stretches()) as stretches:
            for until, pieces, ended in stretches:
                for piece in pieces:
                    open_tracks.setdefault(piece.id, []).append(piece)
                for name in ended:
                    yield self._whole(open_tracks.pop(name))
                earliest = min((parts[0].clip.times[0] for parts in open_tracks.values()), default=until)
                self.audio.forget(earliest - self._preprocessing.window - 1)
            self.audio.forget(min(self.video.end, self._stop))

    def stretches(self) -> Generator[Stretch, None, None]:
        """Yield the tracks in pieces, without audio, as the video is read."""
        tracker: FaceFinder | BoxFollower
        if self._boxes is None:
            tracker = FaceFinder()
        else:
            # Annotations round their timestamps, and those of a faster video may fall between analysed frames.
            margin = 0.85 / min(self.video.rate, self._preprocessing.frame_rate or math.inf)
            tracker = BoxFollower(self._boxes, margin, self._preprocessing)
        held: list[Picture] = []
        times: list[float] = []
        with ExitStack() as stack:
            frames = stack.enter_context(closing(run_ahead(self._frames(), 6)))
            if self._boxes is None:
                frames = stack.enter_context(closing(run_ahead(scanned(frames), 24)))
            for time, picture, candidates in frames:
                times.append(time)
                if picture is None:
                    continue
                if isinstance(tracker, FaceFinder):
                    tracker.step(picture, candidates)
                else:
                    tracker.step(picture)
                held.append(picture)
                if time - held[0].time >= DELAY + STRIDE:
                    ready = [picture for picture in held if picture.time <= time - DELAY]
                    settled = times.index(ready[-1].time) + 1
                    yield self._settle(tracker.tracks, ready, times[:settled])
                    del held[: len(ready)], times[:settled]
        if held:
            yield self._settle(tracker.tracks, held, times)

    def notes(self) -> list[str]:
        """Return, once the video has been read, what it lacked."""
        video, audio, end = self.video, self.audio, min(self.video.end, self._stop - MAX_GAP)
        with closing(audio):
            audio.forget(end)
        notes = []
        if not audio.spans:
            notes.append("no audio")
        else:
            edges = [self._start, *chain.from_iterable(audio.spans), math.inf]
            gaps = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if min(b, end) - a >= NOTABLE]
            notes += _describe("no audio", gaps)
            if audio.silent:
                notes.append("the audio is silent")
        if video.start >= NOTABLE:
            notes += _describe("no picture", [(0.0, video.start)])
        if video.stated_duration and video.stated_duration - self.duration >= NOTABLE:
            notes.append(f"no picture from {video.end:.1f} s on, though the file states {video.stated_duration:.1f} s")
        if self.duration < 1:
            notes.append(f"the video lasts only {self.duration:.1f} s, so its scores rest on little context")
        if video.rate < MIN_RATE:
            notes.append(f"the frame rate is only {video.rate:.3g} a second, so speech may be missed")
        blanks = [(first, last + 1 / video.rate) for first, last in self._blanks]
        notes += _describe("the picture is blank", blanks)
        for name, damage in (("video", video.damage), ("audio", audio.damage)):
            if damage:
                notes.append(f"the {name} is damaged in {len(damage)} place(s), first at {damage[0]:.1f} s")
        for name, (times, _) in (self._boxes or {}).items():
            if lost := len(times) - self._rows_read.get(name, 0):
                notes.append(f"{lost} of the {len(times)} boxes of track {name} lie outside the video")
            if len(times) > 1 and frame_length(times) > MAX_GAP + EPSILON:
                notes.append(f"the boxes of track {name} are over 1 s apart, so the frames between them were not used")
        return notes

    def _frames(self) -> Generator[Frame, None, None]:
        rate = self._preprocessing.frame_rate
        with closing(self.video.pictures(self._start)) as decoded:
            pictures: Iterator[Picture] = takewhile(lambda picture: picture.time <= self._stop, decoded)
            if self._boxes is None:
                pictures = mark_cuts(pictures, self._blanks)
            tick = None
            for picture, following in pairwise(chain(pictures, [None])):
                assert picture is not None
                # A frame is the nearest to each tick between the points halfway to its neighbours.
                last_tick, tick = tick, None
                picture.ends_shot = following is None or following.starts_shot
                if rate and following and not picture.ends_shot:
                    tick = math.floor(((picture.time + following.time) / 2 - self.video.start) * rate + EPSILON)
                yield Frame(picture.time, None if tick is not None and tick == last_tick else picture)

    def _settle(self, tracks: list[Sightings], pictures: Sequence[Picture], frame_times: list[float]) -> Stretch:
        until = pictures[-1].time
        stretch = Stretch(until, [], [])
        for track in sorted(tracks, key=lambda track: (track.times[:1], [face.box[0] for face in track.faces[:1]])):
            done = track.ended and (not track.times or track.times[-1] <= until)
            if self._boxes is None:
                mine = [picture for picture in pictures if track.times[0] <= picture.time <= track.times[-1]]
            else:
                mine = [picture for picture in pictures if picture.time in track.times]
            if mine:
                name = track.name = next(self._names) if track.name is None else track.name
                if self._boxes is None:
                    times = np.array([time for time in frame_times if track.times[0] <= time <= track.times[-1]])
                    boxes = np.clip(track.boxes(times) / np.tile(mine[0].size, 2), 0, 1)
                else:
                    times, boxes = self._given_rows(name, mine[-1].time)
                resample = self._resamplers.setdefault(
                    name, Resampler(self._preprocessing.frame_rate, self.video.start)
                )
                clip = resample(track.clip(mine, self._preprocessing))
                stretch.pieces.append(FaceTrack(name, times, boxes, clip))
            track.forget(until)
            if done:
                tracks.remove(track)
                if self._resamplers.pop(str(track.name), None) is not None:
                    stretch.ended.append(str(track.name))
        return stretch

    def _given_rows(self, name: str, last: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows not yet reported, up to just past the frame at ``last``."""
        assert self._boxes is not None
        times, boxes = self._boxes[name]
        slack = NOTABLE + 1 / self.video.rate
        low = int(np.searchsorted(times, self.video.start - slack))
        rows = slice(low + self._rows_read.get(name, 0), int(np.searchsorted(times, last + slack, "right")))
        self._rows_read[name] = max(0, rows.stop - low)
        return times[rows], boxes[rows]

    def _whole(self, pieces: list[FaceTrack]) -> FaceTrack:
        clip = Clip.join([piece.clip for piece in pieces])
        cells = self._preprocessing.cells(clip.times[0], clip.times[-1])
        start, end = self._preprocessing.cell_span(cells[0])[0], self._preprocessing.cell_span(cells[-1])[1]
        if self._preprocessing.audio_span == "track":
            start, end = clip.span
        times, boxes = np.concatenate([p.times for p in pieces]), np.concatenate([p.boxes for p in pieces])
        return FaceTrack(pieces[0].id, times, boxes, self.audio.attach(clip, start, end))


def _checked(name: str, times: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    times, boxes = np.asarray(times, float), np.asarray(boxes, float)
    if times.ndim != 1 or not len(times) or boxes.shape != (len(times), 4):
        raise InputError(
            f"track {name} has times {list(times.shape)} and boxes {list(boxes.shape)}; give [N] and [N, 4]"
        )
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise InputError(f"the times of track {name} must be finite and rising")
    if not ((abs(boxes - 0.5) <= 1.5).all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
        raise InputError(f"the boxes of track {name} must be left, top, right, bottom in fractions of the picture")
    return times, boxes


def _describe(what: str, spans: Sequence[tuple[float, float]]) -> list[str]:
    notes = [f"{what} from {a:.1f} s on" if b == math.inf else f"{what} from {a:.1f} to {b:.1f} s" for a, b in spans]
    if len(notes) > MAX_SPANS_NOTED:
        notes[MAX_SPANS_NOTED:] = [f"{what} in {len(notes) - MAX_SPANS_NOTED} more place(s)"]
    return notes


def read_tracks(
    path: str | os.PathLike[str], preprocessing: Preprocessing, boxes: Boxes | None = None
) -> Iterator[FaceTrack]:
    """Yield each face of a video as a whole track with its audio. The arguments are those of :class:`FaceReader`."""
    return FaceReader(path, preprocessing, boxes).tracks()


def clip_from_images(frames: Iterable[tuple[float, np.ndarray, np.ndarray]], preprocessing: Preprocessing) -> Clip:
    """Return the clip, without audio, of one face in still images, which are all held in memory.

    Args:
        frames: In rising time: the time, a uint8 RGB image, and the face's box in fractions of that image.
        preprocessing: What to extract.
    """
    pictures, boxes = zip(*((Picture.from_rgb(rgb, time), box) for time, rgb, box in frames), strict=True)
    times = np.array([picture.time for picture in pictures])
    follower = BoxFollower({"": (times, np.array(boxes, float))}, 0.0, preprocessing)
    for picture in pictures:
        follower.step(picture)
    return Resampler(preprocessing.frame_rate, times[0])(follower.tracks[0].clip(pictures, preprocessing))
