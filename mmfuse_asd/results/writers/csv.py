"""A row for each face in each frame, in AVA's format for predictions."""

import csv
from pathlib import Path

from mmfuse_asd.files import spreadsheet_safe
from mmfuse_asd.results.result import Progress, Result


def write(result: Result, path: Path, progress: Progress) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer, video_id = csv.writer(file), spreadsheet_safe(result.video_id)
        for track in result.tracks:
            # The official metric tells rows apart by time and entity_id alone, so an id includes its video's.
            entity_id = spreadsheet_safe(track.id if result.given_tracks else f"{result.video_id}:{track.id}")
            for time, box, score in zip(track.times, track.boxes, track.speaking, strict=True):
                writer.writerow([video_id, float(time), *box.tolist(), "SPEAKING_AUDIBLE", entity_id, float(score)])
