"""Try tiles out: compile them on all cores, then check and time them on the GPU."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from unittest import mock

import torch
from triton.errors import TritonError
from triton.testing import do_bench_cudagraph

from benchmarks import compile_kernels
from benchmarks.attention.cases import SUITES, Case, make_batch
from mmfuse import alibi_slopes, joint_attention, rope_frequencies
from mmfuse.backends.triton import launch, plain_clocks, tiles
from mmfuse.backends.triton.tiles import Tiling

TIMED = [SUITES["gpu"]["10 s x 32"], SUITES["gpu"]["60 s x 8"]]
CHECKED = Case(12, 1)
EVERYTHING = "packed-everything"  # the variant that `_errors` compiles with every feature on


def using(tiling: Tiling):
    return mock.patch.object(launch, "choose_tiling", lambda _: tiling)


def compiles_well(tiling: Tiling, card: int, dtype: torch.dtype, dim: int, variant: str) -> bool:
    """Run in a worker, which also leaves the kernels in Triton's cache on disk."""
    try:
        with using(tiling), redirect_stdout(None):  # Triton prints the whole of a kernel that fails
            kernels = compile_kernels.compile_step(card, dtype, dim, compile_kernels.VARIANTS[variant], (2, 4, 300))
    except (TritonError, RuntimeError):  # ptxas refuses some caps on registers
        return False
    used = {name: compile_kernels.resources(kernel) for name, kernel in kernels.items()}
    return not compile_kernels.faults_of(used, card, dtype)


class Trials:
    """What :func:`sweep.tune` asks about a tiling, for one dtype and head dim."""

    def __init__(self, device: torch.device, card: int, dtype: torch.dtype, dim: int) -> None:
        self.device, self.card, self.dtype, self.dim = device, card, dtype, dim
        self.workers = min(len(os.sched_getaffinity(0)), 24)

    def __enter__(self) -> "Trials":
        self.pool = multiprocessing.get_context("spawn").Pool(self.workers)
        return self

    def __exit__(self, *_) -> None:
        self.pool.terminate()

    def sound(self, tilings: list[Tiling], deadline: float, thorough: bool = False) -> Iterator[Tiling]:
        """Yield in order those that neither spill nor outgrow the card, until the deadline.

        To be ``thorough`` is to ask that of more variants, and of every card that shares the table.
        """
        cards = {self.card, 80, 86} if thorough and tiles.table_name(self.card) == "other" else {self.card}
        variants = ["op", "layer", "packed", "causal", EVERYTHING] if thorough else ["op"]
        settings = [(card, self.dtype, self.dim, variant) for card in cards for variant in variants]
        ahead, jobs = max(1, self.workers // len(settings)), []
        for index, tiling in enumerate(tilings):
            # No more are started than run at once, so that few hold up the pool after the deadline.
            for later in tilings[len(jobs) : index + ahead]:
                jobs.append(self.pool.starmap_async(compiles_well, [(later, *setting) for setting in settings], 1))
            jobs[index].wait(max(0, deadline - time.monotonic()))
            if time.monotonic() >= deadline:
                return
            if all(jobs[index].get()):
                yield tiling

    def duration(self, tiling: Tiling, backward: bool) -> float:
        """The time of one pass on the GPU alone, as a geometric mean over the timed shapes."""
        durations = []
        for case in TIMED:
            qkv, times, slopes, frequencies = self._inputs(case, self.dtype)
            inputs = (*qkv, slopes, *plain_clocks(times, None, slopes, frequencies)[0], self.dim**-0.5)
            with using(tiling):
                out, lse = launch.forward(*inputs)
                gradients = partial(launch.backward, False, out, None, out, lse)
                durations.append(do_bench_cudagraph(partial(gradients if backward else launch.forward, *inputs), rep=8))
        return statistics.geometric_mean(durations)

    def errors(self, tiling: Tiling) -> list[str]:
        with using(tiling):
            return self._errors(self.dtype)

    def check(self) -> list[str]:
        """Return what is wrong with the table as it stands, in any dtype."""
        table, dtypes = tiles.TABLES[tiles.table_name(self.card)], (torch.bfloat16, torch.float16, torch.float32)
        jobs = [(table[d.itemsize, self.dim], self.card, d, self.dim, v) for d in dtypes for v in ("op", EVERYTHING)]
        self.pool.starmap(compiles_well, jobs, 1)  # to fill the cache
        return [error for dtype in dtypes for error in self._errors(dtype)]

    def _inputs(self, case: Case, dtype: torch.dtype) -> tuple:
        batch = make_batch(Case(case.seconds, case.batch, dim=self.dim), dtype, self.device, 0)
        rates = alibi_slopes(case.heads, case.time_unit), rope_frequencies(self.dim, case.time_unit)
        return batch.qkv, batch.times, *(x.to(self.device) for x in rates)

    def _errors(self, dtype: torch.dtype) -> list[str]:
        """Compare outputs and gradients with float64's, for a plain call and with every feature on."""
        (q, k, v), times, slopes, frequencies = self._inputs(CHECKED, dtype)
        index = torch.arange(times.shape[1], device=self.device)
        offsets = torch.tensor([0, len(index) // 9, len(index)], device=self.device)
        features = {"mask": (index % 7 > 0)[None], "query_times": times + 0.01, "window": (CHECKED.seconds / 2, 0.5)}
        features |= {"offsets": offsets, "query_offsets": offsets, "return_lse": True}
        wrong = []
        for name, leaves, options in (
            ("plain", {"q": q, "k": k, "v": v}, {"slopes": slopes}),
            ("every feature", {"q": q, "k": k[:, :2], "v": v[:, :2], "slopes": slopes}, features),
        ):
            attend = partial(joint_attention, times=times, frequencies=frequencies, **options)
            found = _results(partial(attend, backend="triton"), leaves)
            exact = _results(partial(attend, backend="reference"), {key: x.double() for key, x in leaves.items()})
            for key, wanted in exact.items():
                error = float((found[key] - wanted).norm() / wanted.norm())
                if not error <= max(4 * torch.finfo(dtype).eps, 1e-4):
                    wrong.append(f"{dtype}, {name}: {key} is off by {error:.1e}")
        return wrong


def _results(attend, leaves: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    out = attend(**leaves)
    if isinstance(out, tuple):
        out = out[0] + out[1].nan_to_num(neginf=0.0)[..., None] / 16
    gradients = torch.autograd.grad(out.square().sum(), list(leaves.values()))
    return {"the output": out.detach()} | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
