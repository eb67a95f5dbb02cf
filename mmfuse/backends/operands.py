"""What the back ends in plain torch do to q, k and v before attending, and to the result afterwards."""

import math

import torch
from torch import Tensor

from mmfuse.checks import can_read
from mmfuse.timeline import Timeline, take
from mmfuse.timing import rotate, wide


def in_time_order(q: Tensor, k: Tensor, v: Tensor, queries: Timeline, keys: Timeline) -> tuple[Tensor, Tensor, Tensor]:
    """Sort and rotate, and give each head of q its own k and v."""
    q = rotate(take(q, queries.order), queries.cos, queries.sin)
    k, v = rotate(take(k, keys.order), keys.cos, keys.sin), take(v, keys.order)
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
