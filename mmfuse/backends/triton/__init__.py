"""Attention on fused Triton kernels, as torch operators. Triton itself is imported on the first call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmfuse.backends.ops import define
from mmfuse.backends.triton.buffers import forward_buffers, token_major
from mmfuse.backends.triton.machine import interpreted, obstacle
from mmfuse.timeline import Timeline, Window, visible_spans

__all__ = ["obstacle", "prepare"]


def prepare(
    queries: Timeline, keys: Timeline, slopes: Tensor, window: Window | None, scale: float
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    clocks = clock_arguments(queries, keys, window)

    def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        if q.dtype == torch.bfloat16 and interpreted():  # Triton's interpreter cannot compute in bfloat16
            out, lse = attend(q.float(), k.float(), v.float(), return_lse)
            return out.bfloat16(), lse
        out, lse, _ = _attention(q, k, v, slopes, *clocks, scale)
        return out, lse if return_lse else None

    return attend


def clock_arguments(queries: Timeline, keys: Timeline, window: Window | None) -> tuple[Tensor | None, ...]:
    """Return both timelines, the first key at or after each query, and the keys in each query's window."""
    key_side, spans = _side(keys), visible_spans(queries, keys, window)
    if queries is keys:
        return *key_side, *key_side, None, spans
    return *_side(queries), *key_side, torch.searchsorted(keys.times, queries.times), spans


def _side(timeline: Timeline) -> tuple[Tensor | None, ...]:
    lengths = timeline.present.sum(1) if timeline.masked else None
    return timeline.times, lengths, timeline.order, timeline.cos, timeline.sin


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    from mmfuse.backends.triton import launch

    return launch.forward(*arguments)


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from mmfuse.backends.triton import launch

    return launch.backward(*arguments)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, dlse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        grad = torch.zeros_like(ctx.saved_tensors[0])
    learn_slopes = ctx.needs_input_grad[3]
    dq, dk, dv, dslopes = _gradients(learn_slopes, grad, dlse, *ctx.saved_tensors, ctx.scale)
    return dq, dk, dv, dslopes if learn_slopes else None, *[None] * (len(ctx.needs_input_grad) - 4)


def _gradient_shapes(*arguments: Tensor) -> tuple[Tensor, ...]:
    q, k, v, slopes = arguments[6:10]
    return token_major(q), token_major(k), token_major(v), slopes.new_empty(slopes.shape)


_SIDE = "Tensor {0}_times, Tensor? {0}_lengths, Tensor? {0}_order, Tensor? {0}_cos, Tensor? {0}_sin"
_INPUTS = (
    f"Tensor q, Tensor k, Tensor v, Tensor slopes, {_SIDE.format('query')}, {_SIDE.format('key')}, "
    "Tensor? near, Tensor? spans, float scale"
)
_attention = define(
    f"triton_attention({_INPUTS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    lambda q, *_: forward_buffers(q),
    _differentiate,
    _save,
)
_gradients = define(
    f"triton_attention_backward(bool learn_slopes, Tensor grad, Tensor? dlse, Tensor out, Tensor lse, Tensor bands, "
    f"{_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _gradient_shapes,
)
