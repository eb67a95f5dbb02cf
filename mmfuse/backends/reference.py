"""The formula in plain torch, with every score in memory."""

import math

import torch
from torch import Tensor

from mmfuse.backends.blocks import BLOCK_SCORES, is_short
from mmfuse.backends.operands import in_caller_order, in_time_order, without_faults
from mmfuse.checks import can_read, under_torch_func
from mmfuse.timeline import Attend, Timeline, Window, invert


def prepare(
    queries: Timeline, keys: Timeline, slopes: Tensor, window: Window | None, scale: float, fuses: bool
) -> Attend:
    """Tabulate all distances.

    The chunked back end comes here too for samples whose scores take little room. It sets ``fuses``, so that scores
    that outgrow a CPU's cache go through SDPA, which is then the faster way.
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

    def make_bias() -> Tensor:
        factors = -slopes[:, None, None]
        return distance * factors if blocked is None else torch.addcmul(blocked, distance, factors)

    # A bias that has a gradient could serve only one backward pass.
    kept_bias = None if slopes.requires_grad else make_bias()

    def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        dtype, faults, bias = v.dtype, None, make_bias() if kept_bias is None else kept_bias
        q, k, v = (x.to(slopes.dtype) for x in in_time_order(q, k, v, queries, keys))
        if window is not None:
            k, v, faults = without_faults(k, v)
        with torch.autocast(device.type, enabled=False):
            large = fuses and (math.prod(q.shape[:3]) * k.shape[2] > BLOCK_SCORES or not is_short(*bias.shape[2:]))
            if large and not return_lse:
                out, lse = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale), None
            else:
                scores = q * scale @ k.mT
                # Under `vmap` the bias may have a batch axis that the scores lack.
                out, lse = weigh(scores + bias if under_torch_func() else scores.add_(bias), v, return_lse)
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
    # On a CPU, fresh pages cost as much as the arithmetic.
    in_place = can_read(scores) and not scores.requires_grad
    return (torch.softmax(scores, -1, out=scores) if in_place else scores.softmax(-1)) @ v, lse
