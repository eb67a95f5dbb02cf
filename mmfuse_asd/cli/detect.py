"""``mmfuse-asd detect``."""

from pathlib import Path
from typing import Annotated

import typer


def detect(
    videos: Annotated[list[Path], typer.Argument(metavar="VIDEO...", help="Local video files, or folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write <video stem>.<format>.")] = Path(),
    formats: Annotated[list[str], typer.Option("--format", metavar="LIST", help="Any of json,csv,rttm,mp4,png.")] = [
        "json"
    ],  # noqa: B006
    model: Annotated[str, typer.Option(metavar="M", help="small, a saved model's folder, or its Hub id.")] = "small",
    tracks: Annotated[
        Path | None, typer.Option(metavar="AVA.csv", help="Use these boxes instead of finding faces.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Where the model runs. [default: CUDA if there is one]")] = None,
    force: Annotated[bool, typer.Option("--force", help="Do finished videos again.")] = False,
) -> None:
    """Find the faces in videos, and when each one is speaking.

    A rerun skips what is finished for the same video and settings. Under torchrun the ranks share the videos.
    """
    from mmfuse_asd.cli.detect_run import run

    if not run(videos, out, ",".join(formats), model, tracks, device, force):
        raise typer.Exit(1)
