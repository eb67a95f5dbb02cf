"""Float32 matrix products through oneDNN, for the processors on which torch's own are half as fast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mmfuse.checks import can_read
from mmfuse.timing import compute_dtype

_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Torch multiplies with MKL, which leaves AVX-512 unused on AMD processors. From Zen 5 on, which this instruction
# marks, that halves its speed.
IS_FASTER = _AVX512 and bool(torch.cpu.get_capabilities().get("avx512_vp2intersect"))
# Below these sizes, the call costs more than it saves.
FEWEST_ROWS, FEWEST_WEIGHTS = 128, 1 << 15


def takes(x: Tensor) -> bool:
    return _AVX512 and x.is_cpu and x.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``x @ weight.T + bias``, with no gradient. This is the call that torch's compiler emits."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


class _Product(torch.autograd.Function):
    """:func:`linear` of ``[M, K]`` rows, with gradients of any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad, wanted = ctx.saved_tensors, grad.contiguous(), ctx.needs_input_grad
        dx = _Product.apply(grad, weight.T, None) if wanted[0] else None
        dweight = None
        if wanted[1]:  # the first operand gets copied, so it is the narrower one
            narrow = grad.shape[1] <= x.shape[1]
            dweight = _Product.apply(grad.T, x.T, None) if narrow else _Product.apply(x.T, grad.T, None).T
        return dx, dweight, grad.sum(0) if wanted[2] else None


class Linear(nn.Linear):
    """A linear layer that goes through oneDNN where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.gains(x):
            return super().forward(x)
        return _on_round_rows(lambda rows: _Product.apply(rows, self.weight, self.bias), x)

    def gains(self, x: Tensor) -> bool:
        if not (IS_FASTER and can_read(x) and x.numel() >= FEWEST_ROWS * self.in_features) or torch.jit.is_tracing():
            return False
        # Sharded and quantised weights are subclasses, with products of their own.
        plain = type(self.weight) is nn.Parameter and takes(self.weight) and takes(x) and compute_dtype(x) == x.dtype
        return plain and self.weight.numel() >= FEWEST_WEIGHTS


class Chain(nn.Sequential):
    """Layers that treat each row alone, and so can share one padded copy of the rows."""

    def forward(self, x: Tensor) -> Tensor:
        gains = isinstance(self[0], Linear) and self[0].gains(x)
        result: Tensor = _on_round_rows(super().forward, x) if gains else super().forward(x)
        return result


def _on_round_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Pad the rows to one of 16 counts in each doubling. Every new shape costs oneDNN a millisecond and a megabyte."""
    rows = x.flatten(0, -2)
    count = rows.shape[0]
    extra = -count % (1 << max(count.bit_length() - 5, 0))
    if extra == 0:
        return function(rows.contiguous()).unflatten(0, x.shape[:-1])
    padded = torch.cat((rows, rows.new_zeros(extra, rows.shape[1])))
    return function(padded)[:count].unflatten(0, x.shape[:-1])
