"""The chunked back end on a GPU: a few large calls of SDPA, each with the bias of many rows. Nothing waits.

Launches and waits cost a GPU more than the scores that small blocks could skip, until samples get very long.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mmfuse.backends.operands import distances, in_two_parts
from mmfuse.backends.reference import weigh
from mmfuse.timeline import Timeline

# The size of one call's bias: 256 MiB in float32.
CALL_SCORES = 1 << 26
# With default slopes, skipping starts to pay beyond about two minutes of ROAM-ASD's tokens.
MOST_KEYS = 1 << 14
# SDPA would copy a bias whose rows are not aligned to this many elements.
ALIGNMENT = 16


def suits(keys: int, device: torch.device) -> bool:
    # An exported program must serve every length, and the number of calls depends on it.
    return device.type != "cpu" and not torch.compiler.is_exporting() and 0 < keys <= MOST_KEYS


def prepare(
    queries: Timeline, keys: Timeline, spans: Tensor | None, slopes: Tensor, scale: float
) -> tuple[Callable[..., tuple[Tensor, Tensor | None]], Tensor | None]:
    """Return attention as a function of sorted and rotated q, k and v, and the rows that see a key."""
    device, length = slopes.device, keys.times.shape[1]
    padding = -length % ALIGNMENT
    row_high, row_low = in_two_parts(queries.times[:, None, :, None], slopes)
    key_times = torch.nn.functional.pad(keys.times, (0, padding))
    columns = in_two_parts(key_times[:, None, None], slopes)
    index = torch.arange(length + padding, device=device)
    first = stop = alive = None
    if spans is not None or queries.masked or keys.masked:
        stop = keys.lengths[:, None]
        first, stop = (torch.zeros_like(stop), stop) if spans is None else (spans[:, 0], spans[:, 1].minimum(stop))
        alive = ((first < stop) & queries.present).to(device)[:, None, :, None]
        # A row without a key sees them all, and is cleared afterwards: softmax would give it NaN.
        first, stop = (
            x.where(first < stop, end).to(device)[:, None, :, None] for x, end in ((first, 0), (stop, length))
        )

    def unseen(first: Tensor, stop: Tensor) -> Tensor:
        return torch.where((index >= first) & (index < stop), 0.0, -math.inf).to(slopes.dtype)

    # Without a window all rows see the same keys.
    absent = unseen(first, stop) if first is not None and stop is not None and spans is None else None

    def attend_rows(
        q: Tensor, k: Tensor, v: Tensor, factors: Tensor, start: int, end: int, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        rows = slice(start, end)
        distance = distances((row_high[:, :, rows], row_low[:, :, rows]), columns)
        blocked = absent
        if spans is not None and first is not None and stop is not None:
            blocked = unseen(first[:, :, rows], stop[:, :, rows])
        bias = (distance * factors if blocked is None else torch.addcmul(blocked, distance, factors))[..., :length]
        with torch.autocast(device.type, enabled=False):
            if return_lse:  # which SDPA keeps to itself
                return weigh((q[:, :, rows] * scale @ k.mT).add_(bias), v, True)
            return torch.nn.functional.scaled_dot_product_attention(q[:, :, rows], k, v, bias, scale=scale), None

    def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor | None]:
        count, calls = q.shape[2], 1
        # Found by comparisons, so that compiled code serves all lengths that take as many calls.
        while calls < count and q.shape[0] * q.shape[1] * count * length > calls * CALL_SCORES:
            calls += 1
        q, k, v, factors = q.to(slopes.dtype), k.to(slopes.dtype), v.to(slopes.dtype), -slopes[:, None, None]
        run: Callable[..., tuple[Tensor, Tensor | None]] = attend_rows
        if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, factors)):
            # Keeping each bias for the backward pass would take quadratic memory.
            run = partial(checkpoint, attend_rows, use_reentrant=False, preserve_rng_state=False)
        edges = [call * count // calls for call in range(calls + 1)]
        parts = [run(q, k, v, factors, start, end, return_lse) for start, end in itertools.pairwise(edges)]
        outs, sums = zip(*parts, strict=True)
        return torch.cat(outs, dim=2), torch.cat(sums, dim=2) if return_lse else None

    return attend, alive
