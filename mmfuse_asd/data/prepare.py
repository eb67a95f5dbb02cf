"""From annotations and videos to a store, through the preprocessing that detection uses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mmfuse_asd.data.annotations import read_annotations
from mmfuse_asd.data.jobs import Job, run_jobs
from mmfuse_asd.data.sources import MediaFinder
from mmfuse_asd.data.writer import VideoWriter, start_store
from mmfuse_asd.errors import InputError
from mmfuse_asd.preprocessing import Preprocessing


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
    if workers < 1:
        raise InputError(f"workers is {workers}; give 1 or more")
    if not 0 <= rank < world_size:
        raise InputError(f"there is no share {rank} of {world_size}; shares are counted from 0")
    labels, store = read_annotations(annotations), Path(out)
    finder = MediaFinder(Path(videos), labels)
    start_store(store, preprocessing, {video_id: video.digest() for video_id, video in labels.items()})
    jobs = {
        name: Job(VideoWriter(store, name, preprocessing), labels[name]) for name in sorted(labels)[rank::world_size]
    }
    for done, _ in enumerate(run_jobs(list(jobs.values()), finder, workers), 1):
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
