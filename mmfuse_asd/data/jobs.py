"""Preparing videos, each on its own. Workers import this module, so it does without pandas and torch."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing.connection import Connection

import av
import cv2

from mmfuse_asd.data.labels import VideoLabels
from mmfuse_asd.data.sources import Media, MediaFinder
from mmfuse_asd.data.store import StoredVideo
from mmfuse_asd.data.writer import VideoWriter
from mmfuse_asd.errors import InputError
from mmfuse_asd.video.model_files import MESH, model_bytes


@dataclass
class Job:
    """One video."""

    writer: VideoWriter
    labels: VideoLabels
    #: What to decode, or None if the store has it.
    media: Media | None = None

    def source(self, media: Media) -> str:
        return f"{self.labels.boxes_digest()}:{media.stamp()}"

    def plan(self, finder: MediaFinder) -> None:
        """Decide whether the video has to be decoded."""
        media = finder.find(self.writer.video_id)
        stored = self.writer.stored().record.get("source", "")
        # A prepared video stays usable after its file is deleted.
        if media is None and not stored.startswith(f"{self.labels.boxes_digest()}:"):
            raise InputError("no video of this name was found")
        if media is not None and stored != self.source(media):
            self.media = media

    def run(self) -> str:
        """Bring the store up to date, or record there why that is impossible, and return the video's id."""
        writer, digest, notes = self.writer, self.labels.digest(), self.writer.status().get("notes", [])
        try:
            if (media := self.media) is not None:
                arriving = media.tracks(writer.preprocessing, self.labels.boxes)
                writer.write_media(arriving, self.source(media), lambda: media.duration)
                notes = media.notes + _mouth_notes(writer.stored())
            if writer.status() != {"annotations": digest, "problem": None, "notes": notes}:
                stored = writer.stored()
                tracks = stored.tracks()
                writer.write_labels(tracks, self.labels.label(tracks, stored.record.get("duration")))
                writer.finish(digest, None, notes)
        except (InputError, av.FFmpegError) as error:  # Not OSError: a full disk is no fault of this video.
            writer.finish(digest, str(error), notes)
        return writer.video_id


def run_jobs(jobs: list[Job], finder: MediaFinder, workers: int) -> Iterator[str]:
    """Do the jobs, yielding as each ends."""
    for job in jobs:
        try:
            job.plan(finder)
        except (InputError, OSError) as error:
            job.writer.finish(job.labels.digest(), str(error))
            yield job.writer.video_id
        else:
            if job.media is None:
                yield job.run()
    decoding = [job for job in jobs if job.media]
    if any(job.labels.boxes is None or {"mouth", "landmarks"} & {*job.writer.preprocessing.inputs} for job in decoding):
        model_bytes(MESH)  # Fetched once, and a failure is not blamed on each video in turn.
    if (workers := min(workers, len(decoding))) <= 1:
        yield from map(Job.run, decoding)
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
