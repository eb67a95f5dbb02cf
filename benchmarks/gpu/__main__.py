"""Check the Triton kernels on this GPU, find their fastest tiles, and time them against the goals.

    python -m benchmarks.gpu [--minutes 10] [--dtype bfloat16] [--dim 64]

The best tiles for the dtype and head dim replace their row in mmfuse/backends/triton/tiles.py. The report and the
timings go to out/gpu. Whatever has not been tried or timed when the time is up is left out, and named as such.
"""

import argparse
import time
from pathlib import Path

import torch

from mmfuse.backends.triton import machine, tiles

from . import goals, sweep
from .trials import Trials

SWEEP_ENDS = 0.45  # as a share of the time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--dim", type=int, default=64, choices=[32, 64, 128])
    parser.add_argument("--out", type=Path, default=Path("out/gpu"))
    args = parser.parse_args()
    device, dtype = torch.device("cuda"), getattr(torch, args.dtype)
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    if obstacle := machine.obstacle(device, dtype, args.dim):
        parser.error(f'backend "triton" {obstacle}')
    start, seconds = time.monotonic(), 60 * args.minutes - 15  # Python takes its time to start and to end
    card, row = machine.card(device), (dtype.itemsize, args.dim)
    name = tiles.table_name(card)
    tiling = tiles.TABLES[name][row]

    with Trials(device, card, dtype, args.dim) as trials:
        if wrong := trials.check():
            raise SystemExit("the kernels are wrong on this GPU:\n" + "\n".join(wrong))
        report = [f"{torch.cuda.get_device_name()}, torch {torch.__version__}: the kernels match the reference."]
        print(*report, flush=True)
        tiling, lines = sweep.tune(tiling, trials, start + SWEEP_ENDS * seconds)
    sweep.write_row(Path(tiles.__file__), name, row, tiling)
    report += ["", *lines]
    print(*lines, sep="\n", flush=True)

    torch.cuda.empty_cache()
    rows, failures = goals.time_all(args.out, start + seconds)
    report += ["", goals.table(rows), *failures]
    (args.out / "report.md").write_text("\n".join(report) + "\n")
    print("", *report, sep="\n")
    if failures:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
