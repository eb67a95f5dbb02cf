"""Check and time `joint_attention` and the 4-layer `JointFusion` beside their peers.

    python -m benchmarks.attention [SUITE] [--out STEM]

Writes STEM.csv with a row for each contender, STEM.md with our lead over the fastest exact peer, and a chart, STEM.png.
"""

import argparse
import itertools
import platform
from pathlib import Path

import torch

from . import report
from .cases import SUITES
from .measure import FLAT, LIMIT, OURS, measure
from .peers import PEERS


def main() -> None:
    cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", default="gpu" if cuda else "cpu", choices=SUITES)
    parser.add_argument("--cases", nargs="+", help="only these shapes of the suite")
    parser.add_argument("--targets", nargs="+", default=["op", "module"], choices=["op", "module"])
    parser.add_argument("--passes", nargs="+", default=["forward", "both passes"], choices=["forward", "both passes"])
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], help="default: both on a GPU, else eager")
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, FLAT])
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each timing, beyond three rounds")
    parser.add_argument("--out", type=Path, help="default: out/attention-SUITE")
    args = parser.parse_args()
    if args.suite.startswith("gpu") and not cuda:
        parser.error(f"the {args.suite} suite needs a CUDA GPU")
    cuda = cuda and not args.suite.startswith("cpu")
    device = torch.device("cuda" if cuda else "cpu")
    peers = ["flex", "sdpa-efficient", "sdpa-cudnn", "xformers", FLAT, LIMIT] if cuda else ["sdpa", "flex"]
    hardware = torch.cuda.get_device_name() if cuda else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    cases = SUITES[args.suite]
    if unknown := set(args.cases or ()) - set(cases):
        parser.error(f"no case {sorted(unknown)} among {list(cases)}")
    # Past this limit FlexAttention would fall back to dense scores, and lose unfairly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000

    rows = []
    modes = args.modes or (["eager", "compiled"] if cuda else ["eager"])
    for name, target, mode in itertools.product(args.cases or cases, args.targets, modes):
        names = [OURS, *(peers if args.peers is None else args.peers)]
        if mode == "eager":
            torch.compiler.reset()  # so that a fixed shape gets FlexAttention's kernel for that shape
        for row in measure(cases[name], target, args.passes, mode == "compiled", names, device, args.seconds):
            rows.append(row | {"case": name, "hardware": f"{hardware}, torch {torch.__version__}"})
            print(*(f"{rows[-1].get(field)!s:.100}" for field in report.FIELDS[:-1]), sep="\t", flush=True)
        report.write(rows, args.out or Path(f"out/attention-{args.suite}"))
    print(report.table(rows))
    if wrong := [row["case"] for row in rows if row["contender"] == OURS and row["status"] == "inexact"]:
        raise SystemExit(f"mmfuse does not match the reference on {wrong}")


if __name__ == "__main__":
    main()
