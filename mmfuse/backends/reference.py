"""The formula in plain torch, with every score in memory."""

import math

import torch
from torch import Tensor

from mmfuse.backends.blocks import BLOCK_SCORES
from mmfuse.backends.operands import in_caller_order, in_time_order, without_faults
from mmfuse.checks import can_read, under_torch_func
from mmfuse.timeline import Attend, Timeline, Window, invert


def prepare(
    queries: Timeline, keys: Timeline, slopes: Tensor, window: Window | None, scale: float, fuses: bool
) -> Attend:
    """Tabulate all distances.

    The chunked back end comes here too for short samples, whose scores take less room than their activations. It sets
    ``fuses``, so that a batch whose scores outgrow a CPU's cache goes through SDPA, which is then the faster way.
    """
    device = slopes.device
    rows, columns = (side.times.nan_to_num(posinf=0.0) if side.masked else side.times for side in (queries, keys))
    distance = (rows[:, :, None] - columns[:, None]).to(slopes.dtype).abs_().to(device)[:, None]
    seen = _seen(queries, keys, rows, columns, window)
    alive = blocked = None
    if seen is not None:
        has_key = seen.any(-1, keepdim=True)
        # A row without a key keeps finite scores, and is cleared afterwards: softmax would give it NaN.
        blocked = torch.where(seen | ~has_key, 0.0, -math.inf).to(device, slopes.dtype)[:, None]
        alive = (has_key & queries.present[:, :, None]).to(device)[:, None]
    places = None if queries.order is None else invert(queries.order)

    def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        dtype, faults, factors = v.dtype, None, -slopes[:, None, None]
        q, k, v = (x.to(slopes.dtype) for x in in_time_order(q, k, v, queries, keys))
        if window is not None:
            k, v, faults = without_faults(k, v)
        with torch.autocast(device.type, enabled=False):
            if fuses and not return_lse and math.prod(q.shape[:3]) * k.shape[2] > BLOCK_SCORES:
                bias = distance * factors if blocked is None else torch.addcmul(blocked, distance, factors)
                out, lse = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale), None
            else:
                scores = q * scale @ k.mT
                if under_torch_func():  # the bias may have a batch axis that q and k lack
                    scores = scores + distance * factors + (0 if blocked is None else blocked)
                else:
                    scores.addcmul_(distance, factors)
                    scores = scores if blocked is None else scores.add_(blocked)
                out, lse = weigh(scores, v, return_lse)
            spoiled = None
            if faults is not None and seen is not None:
                spoiled = seen.to(faults)[:, None] @ faults > 0
        return in_caller_order(out.to(dtype), lse, alive, spoiled, places)

    return attend


def _seen(queries: Timeline, keys: Timeline, rows: Tensor, columns: Tensor, window: Window | None) -> Tensor | None:
    """Return which keys each query sees, ``[B, Q or 1, N]``, or None if all see all."""
    if not (queries.masked or keys.masked or window is not None or keys.samples is not None):
        return None
    seen = keys.present[:, None]
    if queries.samples is not None and keys.samples is not None:
        seen = seen & (queries.samples[:, :, None] == keys.samples[:, None])
    if window is not None:
        earliest, latest = window.edges(rows, queries.samples)
        seen = seen & (columns[:, None] >= earliest[:, :, None]) & (columns[:, None] <= latest[:, :, None])
    return seen


def weigh(scores: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Return the mean of v under the softmax of scores, which may be overwritten, and their log-sum-exp."""
    lse = scores.logsumexp(-1, keepdim=True) if return_lse else None
    return softmax_(scores) @ v, lse


def softmax_(scores: Tensor) -> Tensor:
    """Softmax that may overwrite its input: on a CPU, fresh pages cost as much as the arithmetic."""
    return (
        torch.softmax(scores, -1, out=scores) if can_read(scores) and not scores.requires_grad else scores.softmax(-1)
    )
