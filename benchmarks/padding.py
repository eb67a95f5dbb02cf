"""Time a training step of the 4-layer `JointFusion` with a third of the tokens present, against the full batch.

python -m benchmarks.padding [--seconds 10] [--batch 4]
"""

import argparse
import statistics
from dataclasses import replace

import torch

from benchmarks.attention.cases import Batch, Case, make_batch, make_fusion
from benchmarks.attention.measure import our_module, step


def thinned(batch: Batch, keep) -> Batch:
    """`keep` makes a mask on the CPU from times, as a data loader would."""
    streams = {name: stream.masked(keep(stream.times.cpu())) for name, stream in batch.streams.items()}
    queries = batch.streams["face"].masked(keep(batch.query_times.cpu()))
    return replace(batch, streams=streams, query_mask=queries.mask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    case, dtype = Case(args.seconds, args.batch), torch.bfloat16 if device.type == "cuda" else torch.float32
    fusion, full = make_fusion(case, dtype, device), make_batch(case, dtype, device, 0)
    # One clip fills the batch's length, and the others share what is left of a third.
    ends = torch.full((args.batch, 1), max(args.batch / 3 - 1, 0) / max(args.batch - 1, 1))
    ends[0] = min(args.batch / 3, 1)
    batches = {
        "full": full,
        "a third, scattered": thinned(full, lambda times: torch.rand(times.shape) < 1 / 3),
        "a third, one long clip among short ones": thinned(full, lambda times: times < ends * args.seconds),
    }
    rounds = [[step(our_module, fusion, batch, True)[0] for batch in batches.values()] for _ in range(args.rounds + 1)]
    medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
    for name, median in zip(batches, medians, strict=True):
        print(f"{name}: {1000 * median:.0f} ms, {median / medians[0]:.0%} of the full batch's time")


if __name__ == "__main__":
    main()
