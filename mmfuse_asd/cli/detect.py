"""``mmfuse-asd detect``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def detect(
    videos: Annotated[list[Path], Argument(metavar="VIDEO", help="Local video files, or folders of them.")],
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for the outputs, which are named after the videos.")
    ] = Path(),
    formats: Annotated[
        list[str] | None, Option("--format", metavar="LIST", help="Any of json,csv,rttm,mp4,png.  [default: json]")
    ] = None,
    model: Annotated[str, Option(metavar="M", help="small, a saved model's folder, or its Hub id.")] = "small",
    tracks: Annotated[Path | None, Option(metavar="AVA.csv", help="Use these boxes instead of finding faces.")] = None,
    device: Annotated[str | None, Option(help="Where the model runs.  [default: CUDA if there is one]")] = None,
    raw: Annotated[bool, Option("--raw", help="Give the model's own scores: no offset, rivals or smoothing.")] = False,
    force: Annotated[bool, Option("--force", help="Do finished videos again.")] = False,
) -> None:
    """Find the faces in videos, and when each one is speaking.

    A rerun skips what is finished for the same video and settings. Under torchrun the ranks share the videos.
    """
    from mmfuse_asd.cli.detect_run import run

    if not run(videos, out, ",".join(formats or ["json"]), model, tracks, device, raw, force):
        raise Exit(1)
