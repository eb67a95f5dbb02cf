"""Everything in a result, which ``Result.load`` reads back."""

import json
from pathlib import Path

from mmfuse_asd.results.result import Progress, Result


def write(result: Result, path: Path, progress: Progress) -> None:
    with path.open("w", encoding="ascii") as file:
        # One track at a time, because Python's lists of floats take ten times the memory of the arrays.
        file.write(json.dumps(result.header())[:-1] + ', "tracks": [')
        for index, track in enumerate(result.tracks):
            file.write(",\n" if index else "\n")
            file.write(json.dumps(track.to_dict(), allow_nan=False))
        file.write("]}\n")
