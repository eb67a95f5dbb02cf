"""From annotations and videos to a store, through the preprocessing that detection uses."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import cv2

from mmfuse_asd.data.annotations import VideoLabels, read_annotations
from mmfuse_asd.data.media import Media, MediaFinder
from mmfuse_asd.data.store import StoredVideo
from mmfuse_asd.data.writer import VideoWriter, start_store
from mmfuse_asd.errors import InputError
from mmfuse_asd.preprocessing import Preprocessing
from mmfuse_asd.video.model_files import MESH, model_bytes


@dataclass
class Report:
    """What became of each video in one call of :func:`prepare`.

    Attributes:
        prepared: The videos that were decoded.
        kept: Those that were already in the store. Their labels are brought up to date.
        failed: For each video that could not be used, the reason.
        notes: For each usable video that lacks something, such as audio, what that is.
    """

    prepared: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class _Job:
    writer: VideoWriter
    labels: VideoLabels
    #: What to decode, or None if the store has it.
    media: Media | None = None

    def source(self, media: Media) -> str:
        return f"{self.labels.boxes_digest()}:{media.stamp()}"

    def plan(self, finder: MediaFinder) -> None:
        media = finder.find(self.writer.video_id)
        stored = self.writer.stored().record.get("source", "")
        # A prepared video stays usable after its file is deleted.
        if media is None and not stored.startswith(f"{self.labels.boxes_digest()}:"):
            raise InputError("no video of this name was found")
        if media is not None and stored != self.source(media):
            self.media = media

    def run(self) -> str:
        writer, digest, notes = self.writer, self.labels.digest(), self.writer.status().get("notes", [])
        try:
            if self.media is not None:
                source = self.source(self.media)
                writer.write_media(self.media.tracks(writer.preprocessing, self.labels.boxes), source)
                notes = self.media.notes + _mouth_notes(writer.stored())
            if writer.status() != {"annotations": digest, "problem": None, "notes": notes}:
                tracks = writer.stored().tracks()
                writer.write_labels(tracks, self.labels.label(tracks))
                writer.finish(digest, None, notes)
        except InputError as error:
            writer.finish(digest, str(error), notes)
        return writer.video_id


def prepare(
    annotations: str | Path,
    videos: str | Path,
    out: str | Path,
    preprocessing: Preprocessing,
    *,
    workers: int = 1,
    rank: int = 0,
    world_size: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Prepare a labelled data set for training and evaluation. A second call does only what is left to do.

    Args:
        annotations: AVA-style CSV, span CSV or ASW's JSON: a file, a folder, or the list of one of ASW's splits.
        videos: A folder with the videos at any depth, or TalkNet's ``clips_videos/<split>``.
        out: The store.
        preprocessing: ``config.preprocessing`` of the model that will read the store.
        workers: The number of processes. With more than one, a script needs its ``__main__`` guard.
        rank, world_size: Prepare only this share of the videos. The store opens once every share is done.
        progress: Called with the number of videos done and the total.
    """
    if workers < 1 or not 0 <= rank < world_size:
        raise InputError(f"need workers >= 1 and 0 <= rank < world_size, not {workers}, {rank} and {world_size}")
    labels, store = read_annotations(annotations), Path(out)
    finder = MediaFinder(Path(videos), labels)
    start_store(store, preprocessing, {video_id: video.digest() for video_id, video in labels.items()})
    jobs = {
        name: _Job(VideoWriter(store, name, preprocessing), labels[name]) for name in sorted(labels)[rank::world_size]
    }
    for done, _ in enumerate(_run(list(jobs.values()), finder, workers), 1):
        if progress:
            progress(done, len(jobs))
    report = Report()
    for video_id, job in jobs.items():
        status = job.writer.status()
        if status["problem"]:
            report.failed[video_id] = status["problem"]
            continue
        (report.prepared if job.media else report.kept).append(video_id)
        if status["notes"]:
            report.notes[video_id] = status["notes"]
    return report


def _run(jobs: list[_Job], finder: MediaFinder, workers: int) -> Iterator[str]:
    """Do the jobs, yielding as each ends."""
    for job in jobs:
        try:
            job.plan(finder)
        except InputError as error:
            job.writer.finish(job.labels.digest(), str(error))
            yield job.writer.video_id
        else:
            if job.media is None:
                yield job.run()
    decoding = [job for job in jobs if job.media]
    if any(job.labels.boxes is None or {"mouth", "landmarks"} & {*job.writer.preprocessing.inputs} for job in decoding):
        model_bytes(MESH)  # Fetched once, and a failure is not blamed on each video in turn.
    if (workers := min(workers, len(decoding))) <= 1:
        yield from map(_Job.run, decoding)
        return
    context = multiprocessing.get_context("spawn")
    lifeline, holder = context.Pipe(duplex=False)
    # The pipe closes first, so that an interrupted run does not wait for the videos in hand.
    with ProcessPoolExecutor(workers, context, _start_worker, (lifeline,)) as pool, lifeline, holder:
        try:
            yield from (future.result() for future in as_completed([pool.submit(job.run) for job in decoding]))
        except BrokenProcessPool as error:
            raise InputError("a worker was killed, probably for lack of memory; rerun with fewer workers") from error


def _mouth_notes(video: StoredVideo) -> list[str]:
    """Boxes that seldom hold a mouth may belong to another cut of the video."""
    seen = [video.frames[name].mean() for name in video.preprocessing.inputs if name != "face"]
    return [f"no view of a mouth in {1 - seen[0]:.0%} of the frames"] if seen and seen[0] < 0.5 else []


def _start_worker(lifeline: Connection) -> None:
    """Leave the other cores to the other workers, and exit when the parent lets go or is killed."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(1)
    threading.Thread(target=watch, daemon=True).start()
