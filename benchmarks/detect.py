"""Times `mmfuse-asd detect` and `SpeakerDetector` against decoding the same file to RGB with PyAV.

    python benchmarks/detect.py total [VIDEO...]   the whole process, and the call in Python
    python benchmarks/detect.py stages [VIDEO]     start-up, each stage of detection, and each output
    python benchmarks/detect.py scaling            time against length and against the number of faces
    python benchmarks/detect.py memory             peak memory at 3 and at 30 minutes

Without a video it makes one: a minute of 720p in which two portraits drift over a panning texture.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import av
import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from media import noise, repeat_video, scene, write_video

COMMAND = [sys.executable, "-m", "mmfuse_asd.cli"]
PIECE = 5  # Seconds. Longer videos repeat one piece.


def make_video(folder, seconds, faces, size=(1280, 720)):
    width, height = size
    texture = cv2.resize(np.random.default_rng(0).integers(40, 200, (90, 160, 3), np.uint8), (width + 60, height))
    columns = min(faces, 4)
    rows = -(-faces // 4)

    def picture(index):
        sway = 1 + np.sin(2 * np.pi * index / (25 * PIECE))
        places = [((n % 4 + 0.5) * width / columns, (n // 4 + 0.5) * height / rows) for n in range(faces)]
        backdrop = texture[:, round(25 * sway) :][:, :width]
        return scene(*[(x + 8 * sway, y, height // 5) for x, y in places], size=size, backdrop=backdrop)

    piece = folder / f"piece-{faces}-{height}.mp4"
    if not piece.exists():
        pictures = map(picture, range(25 * PIECE))
        write_video(piece, pictures, sound=noise(PIECE, 48_000), rate=48_000, options={"preset": "veryfast"})
    return repeat_video(piece, folder / f"{seconds}s-{faces}-faces-{height}p.mp4", seconds // PIECE)


def timed(work, repeats=1):
    """The best of some runs, in seconds."""
    best = np.inf
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return best


def decode(video, threads="SLICE"):
    """`SLICE` is PyAV's default. `AUTO` also decodes several frames at once."""
    with av.open(str(video)) as container:
        container.streams.video[0].codec_context.thread_type = threads
        for frame in container.decode(video=0):
            frame.to_ndarray(format="rgb24")


def command(*arguments):
    """Runs the command line and returns its peak memory in MB."""
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"mmfuse-asd {arguments[0]} failed")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def detect(video, folder, model):
    return command("detect", video, "--out", folder / "out", "--model", model, "--force")


def load(model):
    from mmfuse_asd import SpeakerDetector

    return SpeakerDetector.from_pretrained(model)


def total(videos, folder, model, repeats):
    detector = load(model)
    print("| Video | Decode to RGB | With frame threads | Command | Ratios | Python call |\n" + "|---" * 6 + "|")
    for video in videos or [make_video(folder, 60, 2)]:
        works = (
            lambda video=video: decode(video),
            lambda video=video: decode(video, "AUTO"),
            lambda video=video: detect(video, folder, model),
            lambda video=video: detector(video),
        )
        plain, threaded, whole, call = np.min([[timed(work) for work in works] for _ in range(repeats)], axis=0)
        ratios = f"{whole / plain:.1f}x, {whole / threaded:.1f}x"
        print(f"| {video.name} | {plain:.2f} s | {threaded:.2f} s | {whole:.2f} s | {ratios} | {call:.2f} s |")


def stages(videos, folder, model, repeats):
    from mmfuse_asd.media.picture import Moment
    from mmfuse_asd.media.video import Video
    from mmfuse_asd.pipeline import Pipeline
    from mmfuse_asd.scoring import score_clips
    from mmfuse_asd.video import read_audio, read_tracks
    from mmfuse_asd.video.cuts import Cuts

    video = videos[0] if videos else make_video(folder, 60, 2)
    detector = load(model)
    rule = detector.model.config.preprocessing
    tracks, result = list(read_tracks(video, rule)), detector(video)
    boxes = {track.id: (track.times, track.boxes) for track in tracks}
    start = f"from mmfuse_asd import SpeakerDetector; SpeakerDetector.from_pretrained({model!r})"
    works = {
        "`--help`": lambda: command("--help"),
        "Start Python and load the model": lambda: subprocess.run([sys.executable, "-c", start], check=True),
        "Decode the audio": lambda: read_audio(video),
        "Decode the pictures": lambda: deque(Video(video).pictures(), 0),
        "Decode and find cuts": lambda: deque(
            Pipeline([Cuts(look_ahead=True)]).run(Moment(p) for p in Video(video).pictures()), 0
        ),
        "Decode and fit landmarks in given boxes": lambda: deque(read_tracks(video, rule, boxes), 0),
        "Decode, find cuts and faces, and fit landmarks": lambda: deque(read_tracks(video, rule), 0),
        "Score the tracks": lambda: score_clips(detector.model, [track.clip for track in tracks]),
        "All of detection, in Python": lambda: detector(video),
    }
    for kind in ("json", "csv", "rttm", "png", "mp4"):
        works[f"Write {kind.upper()}"] = lambda kind=kind: result.save(folder / f"result.{kind}")
    print("| Stage | Seconds |\n|---|---|")
    for name, work in works.items():
        print(f"| {name} | {timed(work, repeats):.2f} |", flush=True)


def scaling(videos, folder, model, repeats):
    detector = load(model)
    detector(make_video(folder, PIECE, 1))
    print("| Length | Faces | Command | Python call | Per video second |\n" + "|---" * 5 + "|")
    for seconds, faces in [(5, 2), (30, 2), (120, 2), (30, 1), (30, 4), (30, 8)]:
        video = make_video(folder, seconds, faces)
        whole = timed(lambda video=video: detect(video, folder, model), repeats)
        call = timed(lambda video=video, faces=faces: _expect(detector(video), faces), repeats)
        print(f"| {seconds} s | {faces} | {whole:.2f} s | {call:.2f} s | {1000 * call / seconds:.0f} ms |", flush=True)


def _expect(result, faces):
    if len(result.tracks) != faces:
        raise SystemExit(f"found {len(result.tracks)} tracks of {faces} faces, so the time would mislead")


def memory(videos, folder, model, repeats):
    short, long = (detect(make_video(folder, 60 * minutes, 2, (640, 360)), folder, model) for minutes in (3, 30))
    print(f"Peak memory, 360p, two faces: {short:.0f} MB at 3 minutes, {long:.0f} MB at 30 ({long / short:.2f}x)")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (total, stages, scaling, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("videos", nargs="*", type=Path)
    parser.add_argument("--model", default="small")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[args.part](args.videos, Path(scratch), args.model, args.repeats)
