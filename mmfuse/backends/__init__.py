"""The ways to compute attention, and the choice among them.

A back end does the work that depends on time alone once, and returns a function of q, k and v for all layers.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from mmfuse.backends import blocks, chunked, reference, triton
from mmfuse.checks import exporting_onnx, under_torch_func
from mmfuse.timeline import Timeline, Window
from mmfuse.timing import rope_table, wide

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

NAMES = ("auto", "triton", "chunked", "xformers", "reference")
_HAS_XFORMERS = find_spec("xformers") is not None


def resolve_backend(
    backend: str = "auto", *, device: torch.device | str, dtype: torch.dtype = torch.float32, head_dim: int = 64
) -> str:
    """Name the back end that runs for such tensors, or raise if the one asked for cannot.

    ``auto`` is ``triton`` on NVIDIA GPUs from Ampere on, for float32, float16 and bfloat16 with head dims up to 128,
    and ``chunked`` everywhere else. Both are linear in memory. An export to ONNX always takes ``reference``.

    Example:
        >>> resolve_backend(device="cpu")
        'chunked'
    """
    check_backend(backend)
    device = torch.device(device)
    if exporting_onnx():
        return "reference"
    if backend != "reference" and under_torch_func():
        raise NotImplementedError('torch.func transforms and forward-mode derivatives need backend="reference"')
    if backend == "auto":
        return "triton" if device.type == "cuda" and not triton.obstacle(device, dtype, head_dim) else "chunked"
    if backend == "triton" and (obstacle := triton.obstacle(device, dtype, head_dim)):
        raise ValueError(f'backend "triton" {obstacle}; backend "auto" works everywhere')
    if backend == "xformers":
        if device.type != "cuda" or dtype == torch.float64:
            raise ValueError(f'backend "xformers" needs CUDA tensors of at most 32 bits, got {dtype} on {device}')
        if not _HAS_XFORMERS:
            raise ImportError('backend "xformers" needs the xformers package: install mmfuse with the [xformers] extra')
    return backend


def check_backend(backend: str) -> None:
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, got {backend!r}")


class Plan:
    """Everything about an attention but its tokens.

    Args:
        backend: the one asked for, perhaps ``auto``.
        shape: ``(B, H, queries, keys, D)`` of the largest call.
        masked: whether any token may be absent.
    """

    def __init__(
        self,
        backend: str,
        shape: tuple[int, int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        slopes: Tensor,
        frequencies: Tensor | None,
        window: Window | None,
        scale: float | None = None,
        *,
        masked: bool,
    ) -> None:
        batch, heads, queries, keys, dim = shape
        self.backend = resolve_backend(backend, device=device, dtype=dtype, head_dim=dim)
        self.dtype, self.device, self.frequencies, self.window = dtype, device, frequencies, window
        self.slopes = slopes.to(wide(dtype)).to(device)
        self.scale = int(dim) ** -0.5 if scale is None else float(scale)
        self.dense, self.sorts, self.fused = self.backend == "reference", self.backend != "reference", False
        if self.backend == "chunked" and not torch.compiler.is_compiling():  # compiled code must serve every length
            self.fused = batch * heads * queries * keys > blocks.BLOCK_SCORES
            self.dense = blocks.is_short(queries, keys) and not (self.fused and masked)
            self.sorts = not self.dense and (masked or window is not None or blocks.may_skip(queries, keys, device))

    def timeline(self, times: Tensor, masked: bool) -> Timeline:
        """Sort times from :func:`mmfuse.clock.align` if the back end wants that, and tabulate RoPE."""
        order = None
        if self.sorts:
            times, order = times.contiguous().sort(stable=True)
            order = order.to(self.device)
        if self.frequencies is None:
            return Timeline(times, order, None, None, masked)
        finite = times.nan_to_num(posinf=0.0) if masked else times
        return Timeline(times, order, *rope_table(finite, self.frequencies, self.dtype, self.device), masked)

    def attention(self, queries: Timeline, keys: Timeline) -> Attend:
        """Return attention as a function of q, k and v, ``[B, H, N, D]``. Only Triton takes NaN in absent tokens."""
        settings = (queries, keys, self.slopes, self.window, self.scale)
        if self.backend == "triton":
            return triton.prepare(*settings)
        if self.dense:
            return reference.prepare(*settings, fused=self.fused)
        return chunked.prepare(*settings, xformers=self.backend == "xformers")
