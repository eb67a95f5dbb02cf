"""The formula in plain torch, with every score in memory and tokens in the order given."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mmfuse.timeline import Timeline, Window
from mmfuse.timing import rotate

Inner = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def softmax_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    q, k, v = q.to(bias.dtype), k.to(bias.dtype), v.to(bias.dtype)
    return (q @ k.mT * scale + bias).softmax(-1) @ v


def prepare(
    queries: Timeline, keys: Timeline, slopes: Tensor, window: Window | None, scale: float, inner: Inner
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Build the whole bias. The chunked back end comes here too, with a faster ``inner``, if one block holds it."""
    device = slopes.device
    distance = (queries.times[:, :, None] - keys.times[:, None]).to(slopes.dtype).abs().to(device)
    alive = None
    if queries.masked or keys.masked or window is not None:
        seen = queries.present[:, :, None] & keys.present[:, None]
        if window is not None:
            earliest, latest = window.edges(queries.times)
            seen = seen & (keys.times[:, None] >= earliest[:, :, None]) & (keys.times[:, None] <= latest[:, :, None])
        seen = seen.to(device)
        alive = seen.any(-1, keepdim=True)
        # A row without a key keeps finite scores, and is cleared afterwards: softmax would give it NaN.
        blocked = torch.where(seen | ~alive, 0.0, -math.inf).to(slopes.dtype)
        bias = torch.addcmul(blocked[:, None], distance.where(seen, 0)[:, None], -slopes[:, None, None])
    else:
        bias = distance[:, None] * -slopes[:, None, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with torch.autocast(device.type, enabled=False):
            out = inner(rotate(q, queries.cos, queries.sin), rotate(k, keys.cos, keys.sin), v, bias, scale).to(v.dtype)
        return out if alive is None else out.where(alive[:, None], 0)

    return attend
