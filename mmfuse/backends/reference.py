"""The formula in plain torch, with every score in memory and tokens in the order given."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mmfuse.timeline import Timeline, Window
from mmfuse.timing import rotate


def prepare(
    queries: Timeline, keys: Timeline, slopes: Tensor, window: Window | None, scale: float, fused: bool
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Tabulate all distances.

    The chunked back end comes here too for short samples, whose scores take less room than their activations. It sets
    ``fused`` for a batch whose scores outgrow a CPU's cache, where SDPA is the faster way.
    """
    device = slopes.device
    distance = (queries.times[:, :, None] - keys.times[:, None]).to(slopes.dtype).abs_().to(device)
    alive = blocked = None
    if queries.masked or keys.masked or window is not None:
        seen = queries.present[:, :, None] & keys.present[:, None]
        if window is not None:
            earliest, latest = window.edges(queries.times)
            seen = seen & (keys.times[:, None] >= earliest[:, :, None]) & (keys.times[:, None] <= latest[:, :, None])
        seen = seen.to(device)
        alive = seen.any(-1, keepdim=True)
        # A row without a key keeps finite scores, and is cleared afterwards: softmax would give it NaN.
        blocked, distance = torch.where(seen | ~alive, 0.0, -math.inf)[:, None], distance.where(seen, 0)

    def add_bias(scores: Tensor) -> Tensor:
        scores.addcmul_(distance[:, None], slopes[:, None, None], value=-1)
        return scores if blocked is None else scores.add_(blocked)

    bias = add_bias(slopes.new_zeros(len(distance), len(slopes), *distance.shape[1:])) if fused else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype, q, k = v.dtype, rotate(q, queries.cos, queries.sin), rotate(k, keys.cos, keys.sin)
        q, k, v = q.to(slopes.dtype), k.to(slopes.dtype), v.to(slopes.dtype)
        with torch.autocast(device.type, enabled=False):
            if fused:
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale).to(dtype)
            else:
                out = (softmax_(add_bias(q * scale @ k.mT)) @ v).to(dtype)
        return out if alive is None else out.where(alive[:, None], 0)

    return attend


def softmax_(scores: Tensor) -> Tensor:
    """Softmax that may overwrite its input: on a CPU, fresh pages cost as much as the arithmetic."""
    reuse = scores.is_cpu and not scores.requires_grad and not torch.compiler.is_compiling()
    return torch.softmax(scores, -1, out=scores) if reuse else scores.softmax(-1)
