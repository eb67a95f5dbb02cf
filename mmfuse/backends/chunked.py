"""Attention in linear memory on any device: a loop over blocks of the score matrix.

The backward pass builds each block again, so that training keeps nothing but q, k, v and the output.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmfuse.backends.blocks import Scratch, blocks
from mmfuse.backends.ops import define
from mmfuse.timeline import Timeline, Window, invert, take, visible_spans
from mmfuse.timing import rotate


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    # A half-precision bias is too coarse, and only the CPU takes a float32 one beside bfloat16 tensors.
    dtype = v.dtype if v.dtype == torch.bfloat16 and v.device.type == "cpu" else bias.dtype
    return torch.nn.functional.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), bias, scale=scale)


def _xformers(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    from xformers.ops import memory_efficient_attention

    # It takes [B, N, H, D], and wants D and the rows of the bias aligned to 8 elements.
    dim, length = q.shape[-1], k.shape[2]
    bias = torch.nn.functional.pad(bias.expand(len(q), -1, -1, -1), (0, -length % 8)).contiguous()[..., :length]
    q, k, v = (torch.nn.functional.pad(x.to(bias.dtype).transpose(1, 2), (0, -dim % 8)).contiguous() for x in (q, k, v))
    return memory_efficient_attention(q, k, v, attn_bias=bias, scale=scale).transpose(1, 2)[..., :dim]


INNER = {"chunked": _sdpa, "xformers": _xformers}


def prepare(
    queries: Timeline, keys: Timeline, slopes: Tensor, window: Window | None, scale: float, inner: str
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    spans = visible_spans(queries, keys, window)
    places = None if queries.order is None else invert(queries.order)
    alive = None
    if queries.masked or keys.masked or spans is not None:
        count = keys.present.sum(1, keepdim=True)
        has_key = count > 0 if spans is None else spans[:, 0] < spans[:, 1].minimum(count)
        alive = (queries.present & has_key).to(slopes.device)[:, None, :, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = rotate(take(q, queries.order), queries.cos, queries.sin)
        k = rotate(take(k, keys.order), keys.cos, keys.sin)
        out = _attention(q, k, take(v, keys.order), slopes, queries.times, keys.times, spans, scale, inner)
        return take(out if alive is None else out.where(alive, 0), places)

    return attend


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    query_times: Tensor,
    key_times: Tensor,
    spans: Tensor | None,
    scale: float,
    inner: str,
) -> Tensor:
    out = v.new_zeros(q.shape)
    if q.numel() == 0 or k.numel() == 0:
        return out
    scratch = Scratch(slopes)
    with torch.autocast(q.device.type, enabled=False):
        for block in blocks(q, k, slopes, query_times, key_times, spans, scale, v.dtype):
            bias = block.bias(slopes, scratch)
            block.queries(out).copy_(INNER[inner](block.queries(q), block.keys(k), block.keys(v), bias, scale))
    return out


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    query_times: Tensor,
    key_times: Tensor,
    spans: Tensor | None,
    scale: float,
    learn_slopes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = (q, k, v, slopes)
    dq, dk, dv, dslopes = grads = [slopes.new_zeros(x.shape) for x in inputs]
    if q.numel() > 0 and k.numel() > 0:
        dtype = v.dtype
        grad, q, k, v = (x.to(slopes.dtype).contiguous() for x in (grad, q, k, v))
        first, second, third = Scratch(slopes), Scratch(slopes), Scratch(slopes)
        with torch.autocast(q.device.type, enabled=False):
            for block in blocks(q, k, slopes, query_times, key_times, spans, scale, dtype):
                rows, upstream, keys = block.queries(q) * scale, block.queries(grad), block.keys(k)
                shape = (*rows.shape[:3], keys.shape[2])
                scores = torch.matmul(rows, keys.mT, out=second.shaped(*shape)).add_(block.bias(slopes, first))
                weights = torch.softmax(scores, -1, out=first.shaped(*shape))
                block.keys(dv).add_(weights.mT @ upstream)
                dweights = torch.matmul(upstream, block.keys(v).mT, out=scores)
                dscores = torch.ops.aten._softmax_backward_data.out(
                    dweights, weights, -1, weights.dtype, grad_input=third.shaped(*shape)
                )
                block.queries(dq).add_(dscores @ keys, alpha=scale)
                block.keys(dk).add_(dscores.mT @ rows)
                if learn_slopes:
                    dslopes[block.heads] -= dscores.mul_(block.distances(slopes.new_ones(1), first)).sum((0, 2, 3))
    dq, dk, dv, dslopes = (gradient.to(x.dtype) for gradient, x in zip(grads, inputs, strict=True))
    return dq, dk, dv, dslopes


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.scale = inputs[7]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, ctx.scale, ctx.needs_input_grad[3]), *[None] * 5


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor slopes, Tensor query_times, Tensor key_times, Tensor? spans, float scale"
)
_attention = define(
    f"chunked_attention({_INPUTS}, str inner) -> Tensor",
    _forward,
    lambda q, k, v, *_: v.new_empty(q.shape),
    _differentiate,
    _save,
)
_gradients = define(
    f"chunked_attention_backward(Tensor grad, {_INPUTS}, bool learn_slopes) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:4]),
)
