"""Check and time every contender on one case."""

import statistics
import time
from functools import partial

import torch

from mmfuse import JointFusion, joint_attention

from .cases import Batch, Case, make_batch, make_fusion
from .peers import PEERS, peer_module, peer_op

OURS, FLAT, LIMIT = "mmfuse", "mmfuse-no-skipping", "no-bias"
SAMPLED_ROWS = 256
CPU_BIAS_BYTES = 6 << 30  # a CPU kills the process where a GPU would raise


def our_op(fusion: JointFusion, batch: Batch):
    return joint_attention(
        *batch.qkv, batch.times, slopes=fusion.slopes, frequencies=fusion.frequencies, mask=batch.mask
    )


def our_module(fusion: JointFusion, batch: Batch):
    return fusion(batch.streams, batch.query_times, batch.query_mask)


@torch.no_grad()
def checker(target: str, case: Case, fusion: JointFusion, batch: Batch):
    """Return a function that gives an output's relative error against float64, on present rows of the first sample."""
    times, mask = batch.times[:1], None if batch.mask is None else batch.mask[:1]
    if target == "op":
        rows = (torch.ones_like(times) if mask is None else mask)[0].nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))[:SAMPLED_ROWS]]
        q, k, v = (x[:1].double() for x in batch.qkv)
        options = {"slopes": fusion.slopes, "frequencies": fusion.frequencies, "mask": mask, "backend": "reference"}
        expected = joint_attention(q[:, :, rows], k, v, times, query_times=times[:, rows], **options)[0]
    else:
        # Layers need all their rows. Where those do not fit, the chunked back end in float64 stands in.
        exact = make_fusion(
            case, torch.float64, times.device, backend="reference" if times.numel() <= 4000 else "chunked"
        )
        exact.load_state_dict(fusion.state_dict())
        first = torch.utils._pytree.tree_map(lambda x: x[:1], batch.streams)
        query_mask = None if mask is None else batch.query_mask[:1]
        expected = exact({n: s.to(torch.float64) for n, s in first.items()}, batch.query_times[:1], query_mask)[0]
        rows = expected.any(-1).nonzero()[:, 0]
        expected = expected[rows]
    return lambda out: float((out[0][..., rows, :] - expected).norm() / expected.norm())


def step(function, fusion: JointFusion, batch: Batch, backward: bool) -> tuple[float, float | None]:
    """Return the seconds and, on a GPU, the MiB beyond the inputs that one step takes."""
    cuda = batch.times.is_cuda
    for x in batch.qkv:
        x.requires_grad_(backward)
    if cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    start = time.perf_counter()
    with torch.set_grad_enabled(backward):
        out = function(fusion, batch)
    if backward:
        torch.autograd.grad(out, [*batch.qkv, *fusion.parameters()], out.detach(), allow_unused=True)
    if cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start, (torch.cuda.max_memory_allocated() - before) / 2**20 if cuda else None


def measure(case: Case, target: str, passes: list[str], compiled: bool, names: list[str], device, seconds: float):
    """Yield one row for each contender and pass. Contenders take turns, so that a slow spell hits all alike."""
    dtype = case.dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    batch = make_batch(case, dtype, device, 0)
    fusion = make_fusion(case, dtype, device)
    modules = {FLAT: make_fusion(case, dtype, device, slopes=[1e-9] * case.heads)}
    ours, theirs = (our_op, peer_op) if target == "op" else (our_module, peer_module)
    functions = {name: partial(theirs, PEERS[name]) if name in PEERS else ours for name in names}
    if compiled:
        torch.compiler.reset()
        functions = {name: torch.compile(function) for name, function in functions.items()}
    error_of = checker(target, case, fusion, batch)
    bias_bytes = batch.qkv[0][..., 0].numel() * batch.times.shape[1] * dtype.itemsize
    errors = {}

    for direction in passes:
        backward, rows, steps = direction != "forward", {}, {}
        for name, function in functions.items():
            if backward and name == "flex" and device.type == "cpu":  # where it has no backward pass
                continue
            module = modules.get(name, fusion)
            row = rows[name] = {"target": target, "pass": direction, "compiled": compiled, "contender": name}
            try:
                if device.type == "cpu" and name == "sdpa" and bias_bytes > CPU_BIAS_BYTES:
                    raise torch.OutOfMemoryError
                if name not in errors:
                    with torch.no_grad():
                        out = function(module, batch)
                        errors[name] = None if name in (FLAT, LIMIT) else error_of(out)
                        del out
                row["error"] = errors[name]
                for seed in (-1, -2) if case.ragged else ():  # lets a compiler settle on dynamic lengths
                    step(function, module, make_batch(case, dtype, device, seed), backward)
                if device.type == "cuda" or compiled:
                    step(function, module, batch, backward)
            except torch.OutOfMemoryError:
                row["status"] = "does not fit"
            except Exception as failure:
                if name == OURS:
                    raise
                row["status"] = f"fails: {type(failure).__name__}: {str(failure).strip()[:80]!r}"
            else:
                row["status"] = "ok" if (row["error"] or 0) <= max(4 * torch.finfo(dtype).eps, 1e-4) else "inexact"
                steps[name] = []

        deadline, rounds = time.perf_counter() + seconds, 0
        while rounds < 3 or time.perf_counter() < deadline:
            rounds += 1
            current = make_batch(case, dtype, device, rounds) if case.ragged else batch
            for name in list(steps)[:: 1 if rounds % 2 else -1]:
                try:
                    steps[name].append(step(functions[name], modules.get(name, fusion), current, backward))
                except torch.OutOfMemoryError:
                    rows[name]["status"] = "does not fit"
                    del steps[name]
        for name, taken in steps.items():
            times, memory = zip(*taken, strict=True)
            rows[name] |= {"ms": round(1000 * statistics.median(times), 3), "steps": len(times)}
            rows[name]["peak_mib"] = None if memory[0] is None else round(max(memory), 1)
        yield from rows.values()
