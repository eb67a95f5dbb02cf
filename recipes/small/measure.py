"""Run the voice test and the scene test through `mmfuse-asd detect`.

python recipes/small/measure.py DATA OUT [--model M]
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from footage import audio_frame

from mmfuse_asd.evaluation.metrics import roc_auc
from mmfuse_asd.evaluation.scores import score
from mmfuse_asd.preprocessing import SAMPLE_RATE
from mmfuse_asd.results import Result
from mmfuse_asd.video import read_audio

SOUNDS = ("own voice", "other voice", "music", "silence")


def dub(source: Path, seconds: float, audio: np.ndarray, out: Path) -> int:
    """Write the start of a video, without loss, over other sound, and return its number of frames."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with av.open(source) as original, av.open(out, "w", options={"fflags": "+bitexact"}) as copy:
        stream, origin = original.streams.video[0], original.start_time / av.time_base
        frames = [frame for frame in original.decode(stream) if frame.time - origin < seconds - 1e-3]
        video = copy.add_stream("libx264", stream.guessed_rate, {"qp": "0", "preset": "ultrafast"})
        video.codec_context.width, video.codec_context.height = frames[0].width, frames[0].height
        video.time_base = stream.time_base
        sound = copy.add_stream("pcm_s16le", SAMPLE_RATE, layout="mono")
        for frame in frames:
            frame.pts -= round(origin / frame.time_base)
            copy.mux(video.encode(frame))
        copy.mux(video.encode())
        copy.mux(sound.encode(audio_frame(np.resize(audio, round(seconds * SAMPLE_RATE)))) + sound.encode())
    return len(frames)


def detect(*arguments: object) -> None:
    command = [sys.executable, "-m", "mmfuse_asd.cli", "detect", "--force", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main_face(result: Result, frames: int) -> np.ndarray:
    """Return the score of the largest face in each frame. A frame in which none was found scores 0."""
    rows = [
        (np.prod(box[2:] - box[:2]), time, speaking)
        for track in result.tracks
        for box, time, speaking in zip(track.boxes, track.times, track.speaking, strict=True)
    ]
    scores = list({time: speaking for _, time, speaking in sorted(rows)}.values())
    return np.pad(scores, (0, frames - len(scores)))


def voice_test(data: Path, out: Path, model: str, sounds: tuple[str, ...] = SOUNDS) -> dict[str, float]:
    """Return the AUC of own against other voice, and for each sound the share of frames called speaking."""
    clips = data / "wild" / "single"
    music = [read_audio(path) for path in sorted((data / "noise" / "music").glob("*.ogg"))]
    with (data / "wild" / "voice_pairs.csv").open(newline="", encoding="utf-8") as file:
        pairs = list(csv.DictReader(file))
    frames = {}
    for index, pair in enumerate(pairs):
        piece = music[index % len(music)]
        audio = {
            "own voice": read_audio(clips / pair["clip"]),
            "other voice": read_audio(clips / pair["other_voice"]),
            "music": np.roll(piece, -index * SAMPLE_RATE),
            "silence": np.zeros(1, np.float32),
        }
        for sound in sounds:
            path = out / "dubbed" / f"{Path(pair['clip']).stem} {sound}.mkv"
            frames[sound, path] = dub(clips / pair["clip"], float(pair["seconds"]), audio[sound], path)
    detect(*(path for _, path in frames), "--model", model, "--out", out / "voice")
    scores: dict[str, list[float]] = {sound: [] for sound in sounds}
    for (sound, path), count in frames.items():
        scores[sound] += main_face(Result.load(out / "voice" / f"{path.stem}.json"), count).tolist()
    own, other = scores["own voice"], scores["other voice"]
    called = {sound: float(np.mean(np.array(values) >= 0.5)) for sound, values in scores.items()}
    return {"AUC": roc_auc([1] * len(own) + [0] * len(other), own + other), **called}


def scene_test(data: Path, out: Path, model: str) -> dict[str, float]:
    """Return the figures on the confident rows of the scenes' labels, with their boxes given."""
    labels = data / "wild" / "scene_labels.csv"
    with labels.open(newline="", encoding="utf-8") as file:
        names = {row["video_id"] for row in csv.DictReader(file)}
    videos = [path for path in sorted((data / "wild" / "scenes").iterdir()) if path.stem in names]
    detect(*videos, "--tracks", labels, "--format", "csv", "--model", model, "--out", out / "scenes")
    scores = score(labels, out / "scenes", only="confident")
    return {"AUC": scores.auc, "balanced accuracy": scores.balanced_accuracy, "mAP": scores.map}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds wild/ and noise/")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="small")
    arguments = parser.parse_args()
    for name, test in (("Voice test", voice_test), ("Scene test", scene_test)):
        figures = test(arguments.data, arguments.out, arguments.model)
        print(f"{name}:", ", ".join(f"{key} {value:.3f}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
