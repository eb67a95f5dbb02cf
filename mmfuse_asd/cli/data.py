"""The commands ``prepare``, ``score``, ``evaluate`` and ``robustness``."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mmfuse_asd.cli.messages import print_error
from mmfuse_asd.errors import InputError

if TYPE_CHECKING:
    from mmfuse_asd.preprocessing import Preprocessing


def prepare(
    annotations: Annotated[Path, typer.Argument(help="AVA-style CSV, span CSV or ASW's JSON: a file or a folder.")],
    videos: Annotated[Path, typer.Option(help="The folder of videos, or TalkNet's clips_videos/<split>.")],
    out: Annotated[Path, typer.Option(help="The store to make or finish.")],
    model: Annotated[str, typer.Option(help="Whose input to prepare: paper, small, a model's folder or a Hub id.")],
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change a setting, such as face_size=112.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes.  [default: one for each core]")] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do share I of N, counted from 0.  [default: torchrun's rank]")
    ] = None,
) -> None:
    """Turn labelled videos into a store for train, evaluate and robustness. A rerun does only what is left."""
    from mmfuse_asd.data import prepare as preparing

    shard = shard or f"{os.environ.get('RANK', 0)}/{os.environ.get('WORLD_SIZE', 1)}"
    if not (share := re.fullmatch(r"(\d+)/(\d+)", shard)):
        raise InputError(f"--shard is {shard}; give a form like 0/4")
    workers = workers or max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    preprocessing = _preprocessing(model, settings or [])
    report = preparing.prepare(
        annotations, videos, out, preprocessing, workers=workers, rank=int(share[1]), world_size=int(share[2])
    )
    for video_id, notes in report.notes.items():
        print(f"{video_id}: {'; '.join(notes)}")
    for video_id, problem in report.failed.items():
        print_error(f"{video_id}: {problem}")
    print(f"{out}: {len(report.prepared)} prepared, {len(report.kept)} already there, {len(report.failed)} not usable")
    if report.failed:
        raise typer.Exit(1)


def _preprocessing(model: str, settings: list[str]) -> "Preprocessing":
    import yaml

    from mmfuse_asd.model.config import PRESETS, ModelConfig
    from mmfuse_asd.model.storage import find_model, read

    config = ModelConfig.preset(model) if model in PRESETS else read(find_model(model)).config
    for setting in settings:
        try:
            name, value = setting.split("=", 1)
            config = config.override(**{name: yaml.safe_load(value)})
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"cannot apply --set {setting} as NAME=VALUE: {error}") from error
    return config.preprocessing
