"""What the back ends in plain torch do to their operands before attending, and to the result afterwards."""

import math
from typing import Any

import torch
from torch import Tensor

from mmfuse.checks import can_read, under_torch_func
from mmfuse.timeline import Timeline, take
from mmfuse.timing import rotate, wide


def in_two_parts(times: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Split float64 times into a sum of two in the type of ``like``, and move them to its device."""
    times = times.nan_to_num(posinf=0.0)
    high = times.to(like.dtype)
    return high.to(like.device), (times - high).to(like.dtype).to(like.device)


def distances(rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor]) -> Tensor:
    """Subtract times from :func:`in_two_parts`. That stays accurate over hours, with no matrix in float64."""
    return (rows[0] - columns[0]).add_(rows[1]).sub_(columns[1]).abs_()


class _Rotation(torch.autograd.Function):
    """:func:`mmfuse.timing.rotate` with no tensor in between: its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        out, cos, sin = cos.new_empty(x.shape), cos[:, None], sin[:, None]
        (a, b), (first, second) = x.chunk(2, dim=-1), out.chunk(2, dim=-1)
        torch.mul(a, cos, out=first).addcmul_(b, sin, value=-sign)
        torch.mul(b, cos, out=second).addcmul_(a, sin, value=sign)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotation.apply(grad, *ctx.saved_tensors, -ctx.sign), None, None, None


def _sorted_and_rotated(x: Tensor, side: Timeline) -> Tensor:
    x = take(x, side.order)
    if side.cos is None or torch.compiler.is_compiling() or under_torch_func():
        return rotate(x, side.cos, side.sin)
    turned: Tensor = _Rotation.apply(x, side.cos, side.sin, 1)
    return turned


def in_time_order(q: Tensor, k: Tensor, v: Tensor, queries: Timeline, keys: Timeline) -> tuple[Tensor, Tensor, Tensor]:
    """Sort and rotate, and give each head of q its own k and v."""
    q, k, v = _sorted_and_rotated(q, queries), _sorted_and_rotated(k, keys), take(v, keys.order)
    if k.shape[1] != q.shape[1]:
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    return q, k, v


def without_faults(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Clear the tokens that hold NaN or infinity, and return a 1 for each of them, ``[B, H, N, 1]``.

    A weight of zero would not keep such a token from a query whose window leaves it out.
    """
    sums = [x.detach().sum(-1, keepdim=True, dtype=wide(x.dtype)) for x in (k, v)]
    sound = (sums[0] + sums[1]).isfinite()
    if can_read(sound) and sound.all():
        return k, v, None
    return k.where(sound, 0), v.where(sound, 0), (~sound).to(sums[0].dtype)


def in_caller_order(
    out: Tensor, lse: Tensor | None, alive: Tensor | None, spoiled: Tensor | None, places: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Finish rows ``[B, H, N, D or 1]``: those that saw a fault are NaN, and those that are not alive are empty."""

    def finish(x: Tensor, empty: float) -> Tensor:
        x = x if spoiled is None else x + torch.where(spoiled, math.nan, 0.0).to(x.dtype)
        return take(x if alive is None else x.where(alive, empty), places)

    return finish(out, 0), None if lse is None else finish(lse, -math.inf)[..., 0]
