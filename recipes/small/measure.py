"""Run the conversation, voice and scene tests through `mmfuse-asd detect`.

python recipes/small/measure.py DATA OUT [--model M] [--raw]
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
from footage import audio_frame
from recordings import read_rows

from mmfuse_asd.data.ava import BOX, read_ava
from mmfuse_asd.evaluation.metrics import average_precision, roc_auc
from mmfuse_asd.evaluation.scores import score
from mmfuse_asd.preprocessing import SAMPLE_RATE
from mmfuse_asd.results import Result
from mmfuse_asd.video import read_audio

SOUNDS = ("own voice", "other voice", "music", "silence")
SHORT_TURN = 0.15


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


def score_in_box(result: Result, time: float, box: np.ndarray) -> float:
    """Return the score of the face whose centre lies in a box at this time, or 0. Of several, the most central."""
    found = [(np.inf, 0.0)]
    for track in result.tracks:
        frame = np.abs(track.times - time).argmin()
        centre = (track.boxes[frame, :2] + track.boxes[frame, 2:]) / 2
        if abs(track.times[frame] - time) < 0.03 and (box[:2] <= centre).all() and (centre <= box[2:]).all():
            found.append((np.linalg.norm(centre - (box[:2] + box[2:]) / 2), track.speaking[frame]))
    return min(found)[1]


def conversation_test(data: Path, out: Path, options: Sequence[str] = ()) -> dict[str, float]:
    """Return the figures on the publishers' labels, with faces found by `detect`, and each video's own mAP."""
    rows = read_ava(data / "wild" / "conversation_labels.csv")
    videos = sorted((data / "wild" / "conversations").glob("*.mp4"))
    detect(*videos, *options, "--out", out / "conversations")
    results = {video.stem: Result.load(out / "conversations" / f"{video.stem}.json") for video in videos}
    places = zip(rows["video_id"], rows["frame_timestamp"], rows[BOX].to_numpy(), strict=True)
    rows["score"] = [score_in_box(results[name], time, box) for name, time, box in places]
    called = (rows["score"] >= 0.5).groupby(rows["label"]).mean()
    turns = np.array([end - start for r in results.values() for track in r.tracks for start, end in track.turns])
    return {
        "mAP": average_precision(rows["label"], rows["score"]),
        "rows found": called[1],
        "false alarms": called[0],
        "short turns": np.mean(turns < SHORT_TURN),
        **{name: average_precision(video["label"], video["score"]) for name, video in rows.groupby("video_id")},
    }


def voice_test(data: Path, out: Path, options: Sequence[str] = (), sounds: Sequence[str] = SOUNDS) -> dict[str, float]:
    """Return the AUC of own against other voice, and for each sound the share of frames called speaking."""
    clips = data / "wild" / "single"
    music = [read_audio(path) for path in sorted((data / "noise" / "music").glob("*.ogg"))]
    frames = {}
    for index, pair in enumerate(read_rows(data / "wild" / "voice_pairs.csv")):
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
    detect(*(path for _, path in frames), *options, "--out", out / "voice")
    scores: dict[str, list[float]] = {sound: [] for sound in sounds}
    for (sound, path), count in frames.items():
        scores[sound] += main_face(Result.load(out / "voice" / f"{path.stem}.json"), count).tolist()
    own, other = scores["own voice"], scores["other voice"]
    called = {sound: float(np.mean(np.array(values) >= 0.5)) for sound, values in scores.items()}
    return {"AUC": roc_auc([1] * len(own) + [0] * len(other), own + other), **called}


def scene_test(data: Path, out: Path, options: Sequence[str] = ()) -> dict[str, float]:
    """Return the figures on the confident rows of the scenes' labels, with their boxes given."""
    labels = data / "wild" / "scene_labels.csv"
    names = {row["video_id"] for row in read_rows(labels)}
    videos = [path for path in sorted((data / "wild" / "scenes").iterdir()) if path.stem in names]
    detect(*videos, "--tracks", labels, "--format", "csv", *options, "--out", out / "scenes")
    scores = score(labels, out / "scenes", only="confident")
    return {"AUC": scores.auc, "balanced accuracy": scores.balanced_accuracy, "mAP": scores.map}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds wild/ and noise/")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="small")
    parser.add_argument(
        "--raw", action="store_true", help="the model's own scores, without offset, rivals or smoothing"
    )
    arguments = parser.parse_args()
    options = ["--model", arguments.model, *(["--raw"] if arguments.raw else [])]
    for name, test in (("Conversation", conversation_test), ("Voice", voice_test), ("Scene", scene_test)):
        figures = test(arguments.data, arguments.out, options)
        print(f"{name} test:", ", ".join(f"{key} {value:.3f}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
