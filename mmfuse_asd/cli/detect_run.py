"""The work of ``mmfuse-asd detect``: many videos, one model, and no failure that stops the rest."""

import errno
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import av
import cv2
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mmfuse_asd.cli.messages import print_error, printable
from mmfuse_asd.errors import InputError
from mmfuse_asd.outputs import Outputs, find_videos, shared_stems
from mmfuse_asd.results import FORMATS, Result
from mmfuse_asd.video.frames import Video
from mmfuse_asd.video.networks import networks
from mmfuse_asd.video.tracking import Boxes

if TYPE_CHECKING:
    from mmfuse_asd.detector import GivenTracks


def run(
    paths: Sequence[Path], out: Path, formats: str, model: str, tracks: Path | None, device: str | None, force: bool
) -> bool:
    """Do this rank's share of the videos, and return whether all of them succeeded."""
    kinds = list(dict.fromkeys(kind.strip().lower().removeprefix(".") for kind in formats.split(",") if kind.strip()))
    if not kinds or not set(kinds) <= set(FORMATS):
        raise InputError(f"--format is {formats!r}; give any of {','.join(FORMATS)}")
    nearest = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out is {out}, but {nearest} is not a folder that can be written to")
    videos, succeeded = [], True
    for path in paths:
        try:
            videos += find_videos([path])
        except InputError as error:
            print_error(error)
            succeeded = False
    videos = find_videos(videos)
    shared = shared_stems(videos)
    inputs = {path.resolve() for path in [*videos, *([tracks, *tracks.glob("*")] if tracks else [])]}
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    if launched:
        # Dealt by size, so that the ranks finish at about the same time.
        videos.sort(key=lambda video: (-video.stat().st_size if video.is_file() else 0, str(video)))
        videos = videos[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]

    session = _Session(model, tracks, device, inputs, quiet=launched)
    for number, video in enumerate(videos, 1):
        try:
            # Before the model is loaded, so that a file is refused at once.
            Video(video)
        except (InputError, OSError) as error:
            print_error(error)
            succeeded = False
            continue
        session.load()
        try:
            label = video.name if len(videos) == 1 else f"{number}/{len(videos)} {video.name}"
            session.process(video, out, kinds, label, shared_stem=video in shared, force=force)
        except (InputError, OSError, av.FFmpegError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"{video}: no space is left in {out}; finished outputs are kept") from error
            print_error(error if isinstance(error, InputError) else f"{video}: {error}")
            succeeded = False
    if launched:
        _wait_for_other_ranks()
    return succeeded


class _Session:
    """What the videos of one run share."""

    def __init__(self, model: str, tracks: Path | None, device: str | None, inputs: set[Path], *, quiet: bool) -> None:
        self._inputs = inputs
        self._model, self._tracks, self._device, self._quiet = model, tracks, device, quiet
        self._given: GivenTracks | None = None
        self._loaded = False

    def load(self) -> None:
        if self._loaded:
            return
        import torch

        from mmfuse_asd.detector import GivenTracks, SpeakerDetector

        if self._device is None and torch.cuda.is_available():
            self._device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
        self._given = GivenTracks(self._tracks) if self._tracks else None
        self._detector = SpeakerDetector.from_pretrained(self._model, device=self._device)
        # The stages already run side by side, and OpenCV's own threads only get in their way.
        cv2.setNumThreads(1)
        _load_networks_quietly()
        self._loaded = True

    def process(self, video: Path, out: Path, kinds: list[str], label: str, *, shared_stem: bool, force: bool) -> None:
        boxes = self._given.of(video) if self._given else None
        outputs = Outputs(video, out, self._settings(video, boxes), shared_stem=shared_stem, inputs=self._inputs)
        missing = [kind for kind in kinds if not outputs.is_finished(kind) or force]
        if not missing:
            print(printable(f"{video}: already done, see {', '.join(str(outputs.path(kind)) for kind in kinds)}"))
            return
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        hidden = self._quiet or not console.is_terminal
        with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, disable=hidden) as bar:
            task = bar.add_task(printable(label), total=None)
            if not force and outputs.is_finished("json"):
                result = Result.load(outputs.path("json"), video=video)
            else:
                result = self._detector(
                    video, tracks=boxes, progress=lambda done, total: bar.update(task, completed=done, total=total)
                )
            for kind in missing:
                bar.remove_task(task)
                task = bar.add_task(printable(f"{label}: writing {kind}"), total=None)
                if kept := outputs.write(result, kind):
                    print(printable(f"{outputs.path(kind)} had been changed, so it is kept as {kept}"))
        lines = [*result.summary().split("\n"), f"  wrote {', '.join(str(outputs.path(kind)) for kind in missing)}"]
        print("".join(printable(line) + "\n" for line in lines), end="", flush=True)

    def _settings(self, video: Path, boxes: Boxes | None) -> str:
        rows = boxes and {name: [values.tolist() for values in track] for name, track in boxes.items()}
        return json.dumps([version("mmfuse"), self._model_identity, video.name, rows], sort_keys=True)

    @cached_property
    def _model_identity(self) -> str:
        from safetensors.torch import save

        model = self._detector.model
        digest = hashlib.sha256(json.dumps(model.config.to_dict(), sort_keys=True).encode())
        digest.update(save({name: tensor.contiguous() for name, tensor in model.trained_state().items()}))
        return digest.hexdigest()


def _load_networks_quietly() -> None:
    """LiteRT announces its back end on the process's stderr, and has no setting against that."""
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as sink:
            os.dup2(sink.fileno(), 2)
        networks()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _wait_for_other_ranks() -> None:
    """torchrun kills every rank as soon as one exits with an error, so none may leave early."""
    from torch import distributed

    distributed.init_process_group("gloo", timeout=timedelta(days=7))
    distributed.barrier()
    distributed.destroy_process_group()
