"""WebVTT subtitles, each in a voice tag with its speaker's name."""

from html import escape
from pathlib import Path

from mmfuse_asd.results.result import Progress, Result
from mmfuse_asd.results.subtitles import STYLE


def write(result: Result, path: Path, progress: Progress) -> None:
    result.words().write(path, result.people, result.offset or 0.0, _line)


def _line(name: str | None, text: str) -> str:
    text = "".join(part if STYLE.fullmatch(part) else escape(part, quote=False) for part in STYLE.split(text))
    return f"<v {escape(name, quote=False)}>{text}</v>" if name else text
