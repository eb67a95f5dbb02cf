"""Estimate by how many frames each clip's sound trails its picture, and write OUT/lags.csv.

    python recipes/small/lags.py DATA OUT [--model M]

The lag is where a trained model's features of lips and voice agree best. `fit` is how far their mean cosine there
lies above that at the other lags.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from footage import RATE
from recordings import Recording, recordings, write_rows

from mmfuse_asd.model import ROAMASD
from mmfuse_asd.preprocessing import LANDMARK_POINTS
from mmfuse_asd.video import read_audio

LAGS = np.arange(-15, 16)


@torch.inference_mode()
def agreement(model: ROAMASD, recording: Recording, out: Path) -> np.ndarray:
    """Return ``[2, lags]``: the sum of the cosines at each lag, and how many there are."""
    points = torch.from_numpy(recording.meshes(out)[None, :, LANDMARK_POINTS])
    times, seen = torch.arange(points.shape[1])[None] / RATE, points.isfinite().all((2, 3))
    streams = model.encode_audio(torch.from_numpy(read_audio(recording.path))[None])
    streams |= model.encode_video(times, mouth=points, mouth_mask=seen)
    if (pair := model.signatures(streams)) is None:
        return np.zeros((2, len(LAGS)))
    voice, lips = pair
    cosines = lips.features[0] @ voice.features[0].T
    return np.array([[cosines.diagonal(lag).sum(), cosines.diagonal(lag).count_nonzero()] for lag in LAGS]).T


def peak(curve: np.ndarray) -> float:
    """Return the lag at the top of a parabola through the highest value and its neighbours."""
    best = 1 + curve[1:-1].argmax()
    before, top, after = curve[best - 1 : best + 2]
    return LAGS[best] + np.clip((after - before) / (2 * (2 * top - before - after) + 1e-9), -0.5, 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds grid/, hdtf/ and voxceleb/")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="small")
    arguments = parser.parse_args()
    model = ROAMASD.from_pretrained(arguments.model)
    curves = {recording: agreement(model, recording, arguments.out) for recording in recordings(arguments.data)}
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(LAGS)))
    for recording, (total, _) in curves.items():
        sums[recording.source] += total
    rows = []
    for recording, (total, count) in curves.items():
        # GRID was recorded in sync, and is what tells the model where a lag of zero lies.
        lag = 0.0 if recording.corpus == "grid" else peak(sums[recording.source])
        means = total / count.clip(1)
        rows.append((recording.name, f"{lag:.1f}", f"{np.interp(lag, LAGS, means) - np.median(means):.2f}"))
    write_rows(arguments.out / "lags.csv", [("clip", "audio_lag_frames", "fit"), *rows])


if __name__ == "__main__":
    main()
