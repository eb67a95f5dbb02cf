"""SubRip subtitles, each with its speaker's name in front."""

from pathlib import Path

from mmfuse_asd.results.result import Progress, Result


def write(result: Result, path: Path, progress: Progress) -> None:
    result.words().write(path, result.people, result.offset or 0.0, _line)


def _line(name: str | None, text: str) -> str:
    return f"{name}: {text}" if name else text
