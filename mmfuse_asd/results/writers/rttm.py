"""A line for each turn, as diarization tools read them."""

import re
from pathlib import Path
from urllib.parse import quote

from mmfuse_asd.results.result import Progress, Result


def write(result: Result, path: Path, progress: Progress) -> None:
    recording = re.sub(r'[\s"]', "_", result.video_id)
    lines = []
    for start, end, name in sorted((*turn, person.id) for person in result.people for turn in person.turns):
        speaker = re.sub(r'[\s"%]', lambda match: quote(match[0]), name)
        lines.append(f"SPEAKER {recording} 1 {start:.3f} {end - start:.3f} <NA> <NA> {speaker} <NA> <NA>\n")
    path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
