"""Compile the Triton kernels for cards that need not be present, and report what they use.

    python -m benchmarks.compile_kernels [--cards 80 86 90] [--dtypes bfloat16] [--dims 64]

The real launch code runs on CPU tensors, with each launch turned into a compilation. Exits with an error if a kernel
spills registers, outgrows the card's shared memory, fails to prefetch half-precision tiles,
or is compiled again for a new shape.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmfuse.backends import triton as backend
from mmfuse.backends.triton import launch
from mmfuse.clock import Rounding
from mmfuse.timeline import Timeline, Window

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
# What each variant turns on. Between them they take both sides of every compile-time branch.
VARIANTS = {
    "op": {"rope", "order"},
    "masked-op": {"rope", "order", "mask"},
    "layer": {"rope", "mask"},
    "everything": {"rope", "order", "mask", "cross", "window", "slopes"},
    "packed": {"rope", "mask", "packed"},
    "causal": {"rope", "order", "mask", "window", "packed", "shared heads"},
    "packed-everything": {"rope", "order", "mask", "cross", "window", "slopes", "packed", "shared heads", "lse"},
    "bare": set(),
}


def compile_step(card: int, dtype: torch.dtype, dim: int, features: set[str], shape: tuple[int, int, int]) -> dict:
    """Return the kernels of one forward and backward pass, by name."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        name = kernel.fn.__name__
        name += "'" * (name in compiled)  # each pass packs the keys
        compiled[name] = run(kernel, *args, warmup=True, **kwargs)

    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    triton.runtime.driver.set_active(driver)
    batch, heads, length = shape
    group, samples, offsets = 2 if "shared heads" in features else 1, None, None
    if "packed" in features:
        samples, offsets = torch.arange(batch).repeat_interleave(length)[None], torch.arange(batch + 1) * length
        batch, length = 1, batch * length
    q, k = (torch.zeros(batch, count, length, dim, dtype=dtype) for count in (heads * group, heads))
    times = torch.zeros(batch, length, dtype=torch.float64)
    order = times.long() if "order" in features else None
    cos = torch.zeros(batch, length, dim // 2) if "rope" in features else None
    queries, keys = (Timeline(times, order, cos, cos, "mask" in features, offsets, samples) for _ in range(2))
    window = Window(1.0, 0.0, Rounding(0.0, 0.0)) if "window" in features else None
    clocks = backend.clock_arguments(queries if "cross" in features else keys, keys, window)
    inputs = (q, k, k, torch.ones(heads * group), *clocks, 0.125)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        if "order" in features and "window" not in features:
            mask = times == 0 if "mask" in features else None
            launch.timeline(times, mask, torch.ones(heads), torch.ones(dim // 2, dtype=torch.float64))
        out, lse = launch.forward(*inputs)
        launch.backward("slopes" in features, out, lse if "lse" in features else None, out, lse, *inputs)
    return compiled


def resources(kernel) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
    # Within a loop, each read of a tile should have become an asynchronous copy.
    loops = re.findall(r"^( +)%[^\n]*scf\.for (.*?)^\1}", kernel.asm["ttgir"], re.MULTILINE | re.DOTALL)
    waits = sum(len(re.findall(r"tt\.load .* : tensor<\d+x\d+x", body)) for _, body in loops)
    return {"registers": registers, "spilled": stack, "shared": kernel.metadata.shared, "waits": waits}


def faults_of(used: dict[str, dict[str, int]], card: int, dtype: torch.dtype) -> list[str]:
    """Say what is wrong with kernels that use these :func:`resources`."""
    faults = [f"{name} spills" for name, u in used.items() if u["spilled"]]
    faults += [f"{name} does not fit" for name, u in used.items() if u["shared"] > SHARED_MEMORY[card]]
    return faults + [f"{name} does not prefetch" for name, u in used.items() if u["waits"] and dtype != torch.float32]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", type=int, default=[80, 86, 90], choices=SHARED_MEMORY)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--dims", nargs="+", type=int, default=[32, 64, 128])
    parser.add_argument("--variants", nargs="+", default=["op", "layer"], choices=VARIANTS)
    args = parser.parse_args()
    faults = []
    print(f"Triton {triton.__version__}: registers / bytes spilled / KiB of shared memory")
    for card, dtype, dim, variant in itertools.product(args.cards, args.dtypes, args.dims, args.variants):
        case, setting = f"sm_{card} {dtype} {dim} {variant}", (card, getattr(torch, dtype), dim, VARIANTS[variant])
        kernels = compile_step(*setting, (2, 4, 300))
        used = {name: resources(kernel) for name, kernel in kernels.items()}
        cells = (f"{name} {u['registers']}/{u['spilled']}/{u['shared'] // 1024}" for name, u in used.items())
        print(f"{case:32}", "  ".join(cells), flush=True)
        faults += [f"{case}: {fault}" for fault in faults_of(used, card, getattr(torch, dtype))]
        for shape in ((1, 1, 1), (16, 3, 64), (3, 16, 17)):
            if compile_step(*setting, shape) != kernels:
                faults.append(f"{case}: shape {shape} compiles again")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
