"""Attention in linear memory on any device: a loop over blocks of the score matrix.

The backward pass builds each block again, so training keeps only q, k, v, the output and each row's log-sum-exp.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mmfuse.backends import fused, products
from mmfuse.backends.blocks import UNSEEN, blocks
from mmfuse.backends.operands import in_caller_order, in_time_order, without_faults
from mmfuse.backends.ops import define
from mmfuse.backends.products import product
from mmfuse.timeline import Attend, Timeline, Window, invert, take, visible_spans


def prepare(queries: Timeline, keys: Timeline, slopes: Tensor, window: Window | None, scale: float, way: str) -> Attend:
    """``way`` is ``chunked`` for this file's loop, ``xformers`` for the loop around that library, or ``fused``."""
    spans = visible_spans(queries, keys, window)
    places = None if queries.order is None else invert(queries.order)
    offsets = None if queries.offsets is None or keys.offsets is None else torch.stack((queries.offsets, keys.offsets))

    def loop(q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor | None]:
        out, lse = _attention(q, k, v, slopes, queries.times, keys.times, spans, scale, way == "xformers", offsets)
        return out, lse.where(lse != math.inf, -math.inf) if return_lse else None

    inner, alive = fused.prepare(queries, keys, spans, slopes, scale) if way == "fused" else (loop, None)

    def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        q, k, v = in_time_order(q, k, v, queries, keys)
        spoiled = None
        if spans is not None:
            k, v, faults = without_faults(k, v)
            spoiled = None if faults is None else _any_within(faults, spans, queries.present)
        out, lse = inner(q, k, v, return_lse)
        return in_caller_order(out.to(v.dtype), lse, alive, spoiled, places)

    return attend


def _any_within(marks: Tensor, spans: Tensor, present: Tensor) -> Tensor:
    """Return whether a present query's span of keys holds any of ``marks``, ``[B, H, N, 1]``."""
    before = torch.nn.functional.pad(marks.cumsum(2), (0, 0, 1, 0))
    first, stop = (spans * present[:, None]).to(marks.device).unbind(1)
    return take(before, stop) > take(before, first)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    query_times: Tensor,
    key_times: Tensor,
    spans: Tensor | None,
    scale: float,
    xformers: bool,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    out, lse = _buffers(q, slopes)
    out.zero_(), lse.fill_(-math.inf)
    inner, dtype = products.attend_with_xformers if xformers else products.attend, v.dtype
    q, k, v = (x.to(slopes.dtype).contiguous() for x in (q, k, v))
    whole = products.has_flash(q.device)
    with torch.autocast(q.device.type, enabled=False):
        for block in blocks(q, k, slopes, query_times, key_times, spans, offsets, scale, dtype, whole):
            part, weight = inner(block, block.queries(q) * scale, block.keys(k), block.keys(v), slopes)
            total, weight = block.queries(lse), weight + block.row_bias(slopes)
            block.queries(out).lerp_(part, (weight - total).sigmoid_())
            total.copy_(total.logaddexp(weight))
    # An infinite sum makes every weight of a row zero in the backward pass.
    dead = (lse < UNSEEN / 2) | query_times.isinf().to(lse.device)[:, None, :, None]
    return (out.masked_fill_(dead, 0), lse.masked_fill_(dead, math.inf)) if dead.any() else (out, lse)


def _backward(
    grad: Tensor,
    lse_grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    query_times: Tensor,
    key_times: Tensor,
    spans: Tensor | None,
    scale: float,
    learn_slopes: bool,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs, dtype = (q, k, v, slopes), v.dtype
    dq, dk, dv, dslopes = grads = [slopes.new_zeros(x.shape) for x in inputs]
    grad, q, k, v = (x.to(slopes.dtype).contiguous() for x in (grad.masked_fill(lse == math.inf, 0), q, k, v))
    lse_grad = lse_grad.masked_fill(lse == math.inf, 0)
    means = (grad * out).sum(-1, keepdim=True) - lse_grad
    residues, mean_distances = -lse_grad, torch.zeros_like(lse)
    # The fused routine has no gradient for the slopes or through the log-sum-exp, and gives each thread whole heads.
    flash = products.has_flash(q.device) and not learn_slopes and not lse_grad.any()
    whole = flash and q.shape[1] >= torch.get_num_threads()
    with torch.autocast(q.device.type, enabled=False):
        for block in blocks(q, k, slopes, query_times, key_times, spans, offsets, scale, dtype, whole):
            rows, upstream, keys, values = block.queries(q) * scale, block.queries(grad), block.keys(k), block.keys(v)
            sums = block.queries(lse) - block.row_bias(slopes)
            if flash and rows.shape[0] * rows.shape[1] >= torch.get_num_threads():
                parts = products.flash_gradients(block, upstream, rows, keys, values, block.queries(out), sums, slopes)
                block.queries(dq).add_(parts[0], alpha=scale)
                block.keys(dk).add_(parts[1])
                block.keys(dv).add_(parts[2])
                continue
            weights = products.weights_of(block, rows, keys, slopes, sums)
            block.keys(dv).add_(product(upstream.mT, weights).mT)
            dscores = product(upstream, values.mT).sub_(block.queries(means)).mul_(weights)
            block.queries(dq).add_(product(dscores, keys), alpha=scale)
            block.keys(dk).add_(product(rows.mT, dscores).mT)
            if learn_slopes:
                distances = block.rest if block.row_part is None else block.row_part + block.rest
                block.queries(residues).add_(dscores.sum(-1, keepdim=True))
                block.queries(mean_distances).add_(weights.mul_(distances).sum(-1, keepdim=True))
                dslopes[block.heads] -= dscores.mul_(distances).sum((0, 2, 3))
    # A row's score gradients sum to that of its log-sum-exp but for rounding, which the distances would magnify.
    dslopes += (residues * mean_distances).sum((0, 2, 3))
    dq, dk, dv, dslopes = (gradient.to(x.dtype) for gradient, x in zip(grads, inputs, strict=True))
    return dq, dk, dv, dslopes


def _buffers(q: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    return slopes.new_empty(q.shape), slopes.new_empty(*q.shape[:3], 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7], inputs[9])
    ctx.scale = inputs[7]


def _differentiate(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *saved, offsets = ctx.saved_tensors
    gradients = _gradients(grad, lse_grad, *saved, ctx.scale, ctx.needs_input_grad[3], offsets)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 4)


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor slopes, Tensor query_times, Tensor key_times, Tensor? spans, float scale"
)
_attention = define(
    f"chunked_attention({_INPUTS}, bool xformers, Tensor? offsets=None) -> (Tensor, Tensor)",
    _forward,
    lambda q, k, v, slopes, *_: _buffers(q, slopes),
    _differentiate,
    _save,
)
_gradients = define(
    f"chunked_attention_backward(Tensor grad, Tensor lse_grad, Tensor out, Tensor lse, {_INPUTS}, bool learn_slopes, "
    "Tensor? offsets) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    lambda grad, lse_grad, out, lse, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:4]),
)
