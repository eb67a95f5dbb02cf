"""Print what a bug report needs, and check attention on this machine: ``python -m mmfuse``."""

import argparse
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mmfuse.attention import joint_attention
from mmfuse.backends import resolve_backend, triton
from mmfuse.clock import clock_device
from mmfuse.timing import alibi_slopes, rope_frequencies, rope_table, rotate

HEADS, HEAD_DIM, TIME_UNIT, TOKENS_PER_SECOND = 4, 64, 0.04, 125
PACKAGES = ("mmfuse", "torch", "triton", "xformers", "numpy", "einops", "av", "transformers", "lightning")

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mmfuse", description=__doc__)
    parser.add_argument("--device", help="default: the accelerator if there is one, else the CPU")
    parser.add_argument("--seconds", type=float, default=30, help="the length of the clips that are timed")
    args = parser.parse_args()
    try:
        device = torch.empty(0, device=args.device or torch.accelerator.current_accelerator(True) or "cpu").device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"cannot use the device {args.device}: {error}")

    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(f"{name} {_version(name)}" for name in PACKAGES))
    print(f"device: {_describe(device)}")
    passed = []
    for dtype in _dtypes(device):
        backend = resolve_backend(device=device, dtype=dtype)
        obstacle = triton.obstacle(device, dtype, HEAD_DIM) if device.type == "cuda" else "needs an NVIDIA GPU"
        why = "the kernels run here" if backend == "triton" else f"triton {obstacle}"
        print(f"\n{str(dtype).removeprefix('torch.')}: back end {backend}, since {why}", flush=True)
        passed.append(_check_accuracy(device, dtype))
        _compare_speed(device, dtype, args.seconds)
    if not all(passed):
        raise SystemExit("\nFAILED: attention is not accurate on this machine. Please report all of the above.")
    print("\nOK")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        card, runtime = torch.cuda.get_device_properties(device), torch.version.hip or torch.version.cuda
        return f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory >> 20} MiB, runtime {runtime}"
    return f"{device}, with {torch.get_num_threads()} threads of a CPU with {torch.backends.cpu.get_cpu_capability()}"


def _dtypes(device: torch.device) -> list[torch.dtype]:
    if device.type == "cpu":
        return [torch.float32]
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return [torch.float32, torch.bfloat16 if has_bfloat16 else torch.float16]


def _inputs(batch: int, seconds: float, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return q, k, v, the output's gradient and times. The values are the same for every device and dtype."""
    generator, length = torch.Generator().manual_seed(0), max(1, round(seconds * TOKENS_PER_SECOND))
    values = torch.randn(4, batch, HEADS, length, HEAD_DIM, generator=generator).bfloat16().half()
    times = torch.rand(batch, length, dtype=torch.float64, generator=generator) * seconds
    return [*values.to(device, dtype), times.to(clock_device(device))]


def _ours(q: Tensor, k: Tensor, v: Tensor, times: Tensor, backend: str = "auto") -> Tensor:
    slopes, frequencies = alibi_slopes(HEADS, TIME_UNIT), rope_frequencies(HEAD_DIM, TIME_UNIT)
    out: Tensor = joint_attention(q, k, v, times, slopes=slopes, frequencies=frequencies, backend=backend)
    return out


def _sdpa(q: Tensor, k: Tensor, v: Tensor, times: Tensor) -> Tensor:
    table = [x.to(q.dtype) for x in rope_table(times, rope_frequencies(HEAD_DIM, TIME_UNIT), q.dtype, q.device)]
    times, slopes = times.float().to(q.device), alibi_slopes(HEADS, TIME_UNIT).to(q)
    bias = (times[:, None, :, None] - times[:, None, None]).abs_().to(q.dtype) * -slopes[:, None, None]
    return torch.nn.functional.scaled_dot_product_attention(rotate(q, *table), rotate(k, *table), v, bias)


def _run(attention: Attention, inputs: list[Tensor], backward: bool) -> list[Tensor]:
    q, k, v = (x.detach().requires_grad_(backward) for x in inputs[:3])
    out = attention(q, k, v, inputs[4])
    return [out.detach(), *(torch.autograd.grad(out, (q, k, v), inputs[3]) if backward else ())]


def _check_accuracy(device: torch.device, dtype: torch.dtype) -> bool:
    seconds = 17  # long enough that far keys are skipped
    exact = _run(partial(_ours, backend="reference"), _inputs(1, seconds, torch.device("cpu"), torch.float64), True)
    found = _run(_ours, _inputs(1, seconds, device, dtype), True)
    errors = [float((x.cpu().double() - y).norm() / y.norm()) for x, y in zip(found, exact, strict=True)]
    limit = max(2 * torch.finfo(dtype).eps, 2e-5)
    listed = ", ".join(f"{name} {error:.1e}" for name, error in zip(("output", "dq", "dk", "dv"), errors, strict=True))
    print(f"  relative error against float64: {listed} (limit {limit:.0e})", flush=True)
    return all(error <= limit for error in errors)


def _compare_speed(device: torch.device, dtype: torch.dtype, seconds: float) -> None:
    batch = 4 if device.type == "cuda" else 1
    inputs = _inputs(batch, seconds, device, dtype)

    def duration(attention: Attention, backward: bool) -> float:
        start = time.perf_counter()
        _run(attention, inputs, backward)[-1].sum().item()  # which waits for the device
        return time.perf_counter() - start

    for title, backward in (("forward", False), ("both passes", True)):
        try:
            # The first round compiles, and is left out.
            rounds = [[duration(attention, backward) for attention in (_ours, _sdpa)] for _ in range(4)][1:]
        except torch.OutOfMemoryError:
            print(f"  {title}: out of memory; try fewer --seconds")
            continue
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        lead = f"{theirs / ours:.2f}x as fast as SDPA with a dense bias"
        print(f"  {title}, {seconds:g} s x {batch}: {1000 * ours:.1f} ms, {lead}", flush=True)


if __name__ == "__main__":
    main()
