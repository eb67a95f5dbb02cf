"""Write the videos and labels that `small` is trained and validated on. Run lags.py first.

    python recipes/small/make_data.py DATA OUT

Speech is labelled by GRID's word times where they exist, and elsewhere by Silero VAD.
"""

import argparse
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import acting
import numpy as np
from footage import RATE, SAMPLES_PER_FRAME, degrade, read_frames, write_video
from recordings import Recording, read_rows, recordings, write_rows
from silero_vad import get_speech_timestamps_sequence, load_silero_vad

from mmfuse_asd.data.ava import COLUMNS
from mmfuse_asd.preprocessing import SAMPLE_RATE
from mmfuse_asd.training.augment import mix
from mmfuse_asd.video import read_audio

LOOKS = ("clean", "poor", "turned")
# As in AVA, a breath within a sentence is still speaking.
LONGEST_PAUSE_MS = 400
# Below this in lags.csv, a training clip shows someone else or is far out of sync.
LEAST_FIT = 0.03
LONGEST_VALIDATION = 6 * RATE


class Voice(NamedTuple):
    """A recording's sound, brought into sync, and the spans of its speech in seconds."""

    audio: np.ndarray
    speech: list[tuple[float, float]]


def voices(data: Path, lags: dict[Recording, float]) -> dict[Recording, Voice]:
    vad, words, found = load_silero_vad(sequence=True), defaultdict(list), {}
    for row in read_rows(data / "grid" / "words.csv"):
        words[f"grid/{row['clip']}"] += [float(row["start"]), float(row["end"])]
    for recording, frames in lags.items():
        lag = round(frames * SAMPLES_PER_FRAME)
        audio = np.pad(read_audio(recording.path), (max(-lag, 0), 4 * SAMPLES_PER_FRAME + max(lag, 0)))[max(lag, 0) :]
        if times := words.get(recording.name):
            speech = [(min(times), max(times))]
        else:
            spans = get_speech_timestamps_sequence(audio, vad, min_silence_duration_ms=LONGEST_PAUSE_MS)
            speech = [(span["start"] / SAMPLE_RATE, span["end"] / SAMPLE_RATE) for span in spans]
        found[recording] = Voice(audio, speech)
    return found


def copies(recording: Recording, index: int) -> list[tuple[str, str]]:
    """Return the voice and the look of each video to make. The more there is of a speaker, the fewer."""
    if recording.held_out:
        return [(voice, look) for voice in ("own", "other") for look in LOOKS]
    if recording.speaker in ("s1", "id00019"):
        return [("own", LOOKS[index % 3])]
    return [("own", look) for look in (("clean", LOOKS[1 + index % 2]) if recording.corpus == "voxceleb" else LOOKS)]


def talk_and_listen(
    take: acting.Take, own: Voice, other: np.ndarray, rng: np.random.Generator
) -> tuple[acting.Take, np.ndarray, np.ndarray]:
    """Return the take with a stretch of listening to ``other`` before or after it, its sound and its labels."""
    times = np.arange(len(take)) / RATE
    labels = np.any([(start <= times) & (times < end) for start, end in [(0, 0), *own.speech]], 0)
    audio = np.resize(own.audio, len(take) * SAMPLES_PER_FRAME)
    count = min(len(take), round(rng.uniform(1.2, 3) * RATE))
    heard = mix(audio, np.resize(other, len(audio)), rng.uniform(-3, 6)) - audio
    heard, silent = heard[: count * SAMPLES_PER_FRAME], np.zeros(count, bool)
    # The head retraces its way, so that there is no jump.
    if rng.random() < 0.5:
        return take + acting.listening(take[::-1][:count], rng), np.r_[audio, heard], np.r_[labels, silent]
    return acting.listening(take[:count], rng)[::-1] + take, np.r_[heard, audio], np.r_[silent, labels]


def write(out: Path, video_id: str, take: acting.Take, audio: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Write a take with the look that ends its id, and return its boxes."""
    look = video_id.rsplit("-", 1)[1]
    if look == "turned" or rng.random() < 0.3:
        take = acting.turned(take, np.radians(rng.uniform(50, 80)) if look == "turned" else None, rng)
    if look == "poor" and rng.random() < 0.3:
        take = acting.covered(take, rng)
    frames = take.frames if look == "clean" else degrade(take.frames, 48 if look == "poor" else 80, rng)
    # The sound's quality is drawn apart from the picture's, or poor sound would seem to belong to a poor picture.
    crf, bit_rate = int(rng.integers(14, 25 if look == "clean" else 29)), int(rng.integers(16_000, 48_000))
    write_video(
        out / "videos" / f"{video_id}.mp4", frames, audio / max(1, abs(audio).max()), crf=crf, bit_rate=bit_rate
    )
    jitter = rng.uniform(0.002, 0.02) * (rng.random() < (0.7 if look == "turned" else 0.3))
    return acting.boxes(take, jitter, rng)


def make_copies(recording: Recording, index: int, sounds: dict[Recording, Voice], out: Path) -> None:
    """Write the videos of one recording, and last of all their labels, which show that it is done."""
    set_name = "validation" if recording.held_out else recording.corpus
    path = out / "labels" / set_name / f"{recording.name.replace('/', '-')}.csv"
    meshes = recording.meshes(out)
    if path.exists() or not len(seen := np.flatnonzero(np.isfinite(meshes).all((1, 2)))):
        return
    length = min(seen[-1] + 1, LONGEST_VALIDATION) if recording.held_out else seen[-1] + 1
    frames, rows = read_frames(recording.path), []
    rng = np.random.default_rng(zlib.crc32(recording.name.encode()))
    others = [
        voice.audio
        for other, voice in sounds.items()
        if other.held_out == recording.held_out and other.speaker != recording.speaker and other.corpus != "grid"
    ]
    for voice, look in copies(recording, index):
        take, own = acting.framed(frames, meshes, rng)[:length], sounds[recording]
        other, rival = (others[choice] for choice in rng.integers(len(others), size=2))
        if voice == "other":
            take = take[: 3 * RATE]
            audio, labels = other, np.zeros(len(take), bool)
        else:
            if recording.held_out and rng.random() < 0.25:
                own = own._replace(audio=mix(own.audio, np.resize(rival, len(own.audio)), rng.uniform(-3, 6)))
            take, audio, labels = talk_and_listen(take, own, other, rng)
        if recording.held_out:
            audio = np.roll(audio, int(rng.uniform(-2, 2) * SAMPLES_PER_FRAME))
        video_id = f"{recording.name}-{voice}-{look}"
        for frame, (box, label) in enumerate(zip(write(out, video_id, take, audio, rng), labels, strict=True)):
            name = "SPEAKING_AUDIBLE" if label else "NOT_SPEAKING"
            rows.append((video_id, frame / RATE, *box.astype(float).round(5), name, video_id))
    write_rows(path, [COLUMNS, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds grid/, hdtf/ and voxceleb/")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    rows = {row["clip"]: row for row in read_rows(arguments.out / "lags.csv")}
    usable = [r for r in recordings(arguments.data) if r.held_out or float(rows[r.name]["fit"]) >= LEAST_FIT]
    sounds = voices(arguments.data, {r: float(rows[r.name]["audio_lag_frames"]) for r in usable})
    for index, recording in enumerate(usable):
        make_copies(recording, index, sounds, arguments.out)


if __name__ == "__main__":
    main()
