"""The formula in plain torch, with every score in memory and tokens in the order given."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mmfuse.checks import under_torch_func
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
    rows, columns = (side.times.nan_to_num(posinf=0.0) if side.masked else side.times for side in (queries, keys))
    distance = (rows[:, :, None] - columns[:, None]).to(slopes.dtype).abs_().to(device)
    alive = blocked = None
    if queries.masked or keys.masked or window is not None:
        seen = keys.present[:, None]
        if window is not None:
            earliest, latest = window.edges(rows)
            seen = seen & (columns[:, None] >= earliest[:, :, None]) & (columns[:, None] <= latest[:, :, None])
        has_key = seen.any(-1, keepdim=True)
        # A row without a key keeps finite scores, and is cleared afterwards: softmax would give it NaN.
        blocked = torch.where(seen | ~has_key, 0.0, -math.inf).to(device, slopes.dtype)[:, None]
        alive = (has_key & queries.present[:, :, None]).to(device)

    distance, factors = distance[:, None], -slopes[:, None, None]
    bias = None
    if fused:
        bias = distance * factors if blocked is None else torch.addcmul(blocked, distance, factors)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype, q, k = v.dtype, rotate(q, queries.cos, queries.sin), rotate(k, keys.cos, keys.sin)
        q, k, v = q.to(slopes.dtype), k.to(slopes.dtype), v.to(slopes.dtype)
        with torch.autocast(device.type, enabled=False):
            if fused:
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale).to(dtype)
            else:
                scores = (q * scale @ k.mT).addcmul_(distance, factors)
                out = (softmax_(scores if blocked is None else scores.add_(blocked)) @ v).to(dtype)
        return out if alive is None else out.where(alive[:, None], 0)

    return attend


def softmax_(scores: Tensor) -> Tensor:
    """Softmax that may overwrite its input: on a CPU, fresh pages cost as much as the arithmetic."""
    reuse = scores.is_cpu and not (scores.requires_grad or torch.compiler.is_compiling() or under_torch_func())
    return torch.softmax(scores, -1, out=scores) if reuse else scores.softmax(-1)
