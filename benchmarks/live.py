"""Time each step of `LiveFusion` on ROAM-ASD's streams, and show that time and memory stay level.

python benchmarks/live.py [--minutes 60] [--frames 1]
"""

import argparse
import resource
import time

import numpy as np
import torch

from mmfuse import JointFusion, LiveFusion, Stream

RATES = {"audio": 50, "face": 25, "mouth": 25}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--frames", type=int, default=1, help="video frames in each step")
    parser.add_argument("--past", type=float, default=2.0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    fusion = JointFusion(dict.fromkeys(RATES, 256), time_unit=0.04, window=(args.past, 0)).to(args.device).eval()
    live, steps = LiveFusion(fusion, max_delay=0.2), round(args.minutes * 60 * 25 / args.frames)

    def chunk(frame: int, frames: int) -> tuple[dict[str, Stream], torch.Tensor]:
        streams = {
            name: Stream(torch.randn(1, frames * rate // 25, 256), rate=rate, start=1.8e9 + frame / 25).to(args.device)
            for name, rate in RATES.items()
        }
        return streams, streams["face"].times

    def timed(function, *arguments) -> float:
        start = time.perf_counter()
        function(*arguments).cpu()
        return 1000 * (time.perf_counter() - start)

    milliseconds, memory = np.zeros(steps), np.zeros(steps)
    for step in range(steps):
        milliseconds[step] = timed(lambda *x: live.push(*x).fused, *chunk(step * args.frames, args.frames))
        memory[step] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    for title, part in (("second tenth", slice(steps // 10, steps // 5)), ("last tenth", slice(-steps // 10, None))):
        median, worst = np.percentile(milliseconds[part], [50, 99])
        print(
            f"{title}: median {median:.2f} ms, 99th percentile {worst:.2f} ms, peak memory {memory[part][-1]:.0f} MiB"
        )

    # Without a cache, the same answer takes every token that a query reaches through all layers.
    with torch.no_grad():
        context = chunk(0, round(25 * args.past * len(fusion.layers)) + args.frames)
        print(
            f"the module on the whole context: median {np.median([timed(fusion, *context) for _ in range(9)]):.1f} ms"
        )


if __name__ == "__main__":
    main()
