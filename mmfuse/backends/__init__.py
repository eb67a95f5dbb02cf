"""The ways to compute attention, and the choice among them.

A back end does the work that depends on time alone once, and returns a function of q, k and v for all layers.
"""

from importlib.util import find_spec

import torch
from torch import Tensor

from mmfuse.backends import blocks, chunked, fused, groups, products, reference, triton
from mmfuse.checks import exporting_onnx, under_torch_func
from mmfuse.timeline import Attend, Timeline, Window
from mmfuse.timing import rope_table, wide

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
        self.slopes = slopes.to(wide(dtype)).to(device, non_blocking=device.type == "cuda")
        self.scale = int(dim) ** -0.5 if scale is None else float(scale)
        self.dense, self.sorts = self.backend == "reference", self.backend != "reference"
        if self.backend == "chunked" and not torch.compiler.is_compiling():  # compiled code must serve every length
            scores = batch * heads * queries * keys
            skips_far = blocks.may_skip(queries, keys, device) and not fused.suits(keys, device)
            skips_absent = masked and scores > blocks.BLOCK_SCORES
            # Where the loop would call SDPA's routine too, all that it can save is the bias.
            keeps_bias = products.has_flash(device) and scores <= blocks.KEPT_SCORES and not slopes.requires_grad
            keeps_bias = keeps_bias and not skips_far and window is None
            self.dense = (self._is_short(queries, keys) or keeps_bias) and not skips_absent
            self.sorts = not self.dense and (masked or window is not None or skips_far)

    def timeline(
        self, times: Tensor, masked: bool, samples: Tensor | None = None, sizes: int | list[int] | None = None
    ) -> Timeline:
        """Sort times from :func:`mmfuse.clock.align` if the back end wants that, and tabulate RoPE.

        A packed batch has ``samples``, in any order, and their ``sizes`` or just their number.
        """
        order = offsets = cos = sin = None
        if samples is not None or self.sorts:
            times, order = times.contiguous().sort(stable=True)
            if samples is not None and sizes is not None:
                samples, within = samples.gather(1, order).sort(stable=True)
                times, order = times.gather(1, within), order.gather(1, within)
                count = len(sizes) if isinstance(sizes, list) else sizes
                offsets = torch.searchsorted(samples[0], torch.arange(count + 1, device=times.device))
            order = order.to(self.device)
        if self.frequencies is not None:
            finite = times.nan_to_num(posinf=0.0) if masked else times
            cos, sin = rope_table(finite, self.frequencies, self.dtype, self.device)
        return Timeline(times, order, cos, sin, masked, offsets, samples, sizes if isinstance(sizes, list) else None)

    def attention(self, queries: Timeline, keys: Timeline) -> Attend:
        """Return attention as a function of q, k and v. Only Triton takes NaN in absent tokens."""
        if self.backend == "triton":
            return triton.prepare(queries, keys, self.slopes, self.window, self.scale)
        if queries.offsets is None or torch.compiler.is_compiling():  # groups would fix the lengths of compiled code
            return self._in_torch(queries, keys, self.window, self.dense)
        return groups.prepare(queries, keys, self.window, self.device, self._in_group)

    def _in_group(self, queries: Timeline, keys: Timeline, window: Window | None) -> Attend:
        short = self.backend == "chunked" and self._is_short(queries.times.shape[1], keys.times.shape[1])
        return self._in_torch(queries, keys, window, short or self.backend == "reference")

    def _in_torch(self, queries: Timeline, keys: Timeline, window: Window | None, dense: bool) -> Attend:
        settings = (queries, keys, self.slopes, window, self.scale)
        if dense:
            return reference.prepare(*settings, fuses=self.backend != "reference")
        few_calls = self.backend == "chunked" and keys.offsets is None and fused.suits(keys.times.shape[1], self.device)
        return chunked.prepare(*settings, "fused" if few_calls else self.backend)

    def _is_short(self, queries: int, keys: int) -> bool:
        """Whether plain matrix products beat both the loop and the fused calls."""
        return blocks.is_short(queries, keys) and not (queries > 0 and fused.suits(keys, self.device))
