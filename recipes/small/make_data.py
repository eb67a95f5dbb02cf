"""Write the videos and labels that `small` is trained and validated on.

    python recipes/small/make_data.py DATA OUT

Speech is labelled by GRID's word times where they exist, and elsewhere by Silero VAD.
"""

import argparse
import csv
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from footage import RATE, SAMPLES_PER_FRAME, degrade, read_frames, write_video
from silero_vad import get_speech_timestamps_sequence, load_silero_vad

from mmfuse_asd.preprocessing import SAMPLE_RATE
from mmfuse_asd.training.augment import mix
from mmfuse_asd.video import read_audio

HELD_OUT = {"h02", "h06", "h10", "h14", "h18", "h24", "h29", "h30", "h35", "s23", "s24", "s25", "s27", "s30", "s33"}
DEGRADED_COPIES = 3
# As in AVA, a breath within a sentence is still speaking.
LONGEST_PAUSE_MS = 400


@dataclass
class Recording:
    name: str
    path: Path
    audio: np.ndarray
    speech: list[tuple[float, float]]

    @property
    def corpus(self) -> str:
        return self.name.split("/")[0]

    @property
    def speaker(self) -> str:
        return self.name.split("/")[1]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def recordings(data: Path) -> Iterator[Recording]:
    """Yield each recording with its sound brought into sync."""
    vad = load_silero_vad(sequence=True)
    lags = {row["clip"]: float(row["audio_lag_frames"]) for row in read_rows(Path(__file__).with_name("lags.csv"))}
    words = defaultdict(list)
    for row in read_rows(data / "grid" / "words.csv"):
        words[f"grid/{row['clip']}"] += [float(row["start"]), float(row["end"])]
    paths = sorted([*data.glob("grid/*/*.mp4"), *data.glob("hdtf/*/*.mp4")])
    # More of this one speaker adds time and nothing else.
    spare = {path for path in paths[::2] if path.parent.name == "s1"}
    for path in (path for path in paths if path not in spare):
        name = path.relative_to(data).with_suffix("").as_posix()
        lag = round(lags.get(name, 0) * SAMPLES_PER_FRAME)
        audio = np.pad(read_audio(path), (max(-lag, 0), SAMPLES_PER_FRAME + max(lag, 0)))[max(lag, 0) :]
        if name in words:
            speech = [(min(words[name]), max(words[name]))]
        else:
            found = get_speech_timestamps_sequence(audio, vad, min_silence_duration_ms=LONGEST_PAUSE_MS)
            speech = [(span["start"] / SAMPLE_RATE, span["end"] / SAMPLE_RATE) for span in found]
        yield Recording(name, path, audio, speech)


class Sets:
    """Collects videos and their labels into named sets."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.rows: dict[str, list[tuple]] = defaultdict(list)

    def add(
        self, set_name: str, name: str, copy: int, frames: list, audio: np.ndarray, speech: Sequence[tuple] = ()
    ) -> None:
        """Copy 0 keeps its picture; each other copy is degraded in its own way."""
        video_id = f"{name}-{copy}"
        rng = np.random.default_rng(zlib.crc32(video_id.encode()))
        path = self.out / "videos" / f"{video_id}.mp4"
        frames, crf = (degrade(frames, rng), int(rng.integers(20, 33))) if copy else (frames, 16)
        # Drawn apart from the picture's quality, or poor sound would seem to belong to a poor picture.
        write_video(path, frames, audio, crf=crf, bit_rate=int(rng.integers(12_000, 48_000)))
        self.rows[set_name] += [(video_id, "", "", "NOT_SPEAKING"), *((video_id, *s, "SPEAKING") for s in speech)]

    def write_labels(self) -> None:
        for name, rows in self.rows.items():
            with (self.out / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("video_id", "start", "end", "label"), *rows])


def add_validation(sets: Sets, held_out: list[Recording]) -> None:
    """Build both tests from unseen speakers: own voice, another's voice, both at once, and a listener."""
    rng, crosstalk = np.random.default_rng(0), np.random.default_rng(1)
    for own in held_out:
        frames = lit_frames(own.path)
        others = [other for other in held_out if other.speaker != own.speaker and other.corpus == own.corpus]
        talkers = [other for other in held_out if other.speaker != own.speaker and other.corpus == "hdtf"]
        for copy in range(1 + DEGRADED_COPIES):
            late = int(rng.uniform(-2, 2) * SAMPLES_PER_FRAME)
            speech = [(max(start + late / SAMPLE_RATE, 0), end + late / SAMPLE_RATE) for start, end in own.speech]
            sets.add("validation", f"own/{own.name}", copy, frames, np.roll(own.audio, late), speech)
            sets.add("validation", f"other/{own.name}", copy, frames, others[rng.integers(len(others))].audio)
            if own.corpus == "hdtf" and copy < 2:
                rival = np.resize(others[crosstalk.integers(len(others))].audio, len(own.audio))
                audio = mix(own.audio, rival, crosstalk.uniform(-6, 3))
                sets.add("validation", f"crosstalk/{own.name}", copy, frames, audio / np.abs(audio).max(), own.speech)
            # Neither corpus has listeners. GRID's are the frames after the sentence, to and fro; HDTF's are stills.
            quiet = frames[min(round(own.speech[-1][1] * RATE) + 2, len(frames) - 2) :]
            quiet = quiet + quiet[::-1] if own.corpus == "grid" else [frames[rng.integers(len(frames))]]
            listener = [quiet[index % len(quiet)] for index in range(len(frames))]
            sets.add("validation", f"listener/{own.name}", copy, listener, talkers[rng.integers(len(talkers))].audio)


def lit_frames(path: Path) -> list[np.ndarray]:
    """A few HDTF clips end in black frames."""
    frames = read_frames(path)
    while frames[-1].mean() < 2:
        frames.pop()
    return frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds grid/ and hdtf/")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    sets, held_out = Sets(arguments.out), []
    for index, recording in enumerate(recordings(arguments.data)):
        if recording.speaker in HELD_OUT:
            held_out.append(recording)
            continue
        frames = lit_frames(recording.path)
        set_name = "s1" if recording.speaker == "s1" else recording.corpus
        for copy in [index % 2] if set_name == "s1" else range(1 + DEGRADED_COPIES):
            sets.add(set_name, recording.name, copy, frames, recording.audio, recording.speech)
    add_validation(sets, held_out)
    sets.write_labels()


if __name__ == "__main__":
    main()
