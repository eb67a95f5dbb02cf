"""The same function on other kernels, written for speed.

A peer takes float32 query and key times, the keys' mask and the slopes. It builds its bias or block mask once, and
returns attention as a function of rotated q, k and v, which all layers share.
"""

import math
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

from mmfuse import JointFusion
from mmfuse.timing import rope_table, rotate

from .cases import Batch


def dense_bias(query_times, key_times, mask, slopes, dtype):
    """Rows are aligned to 16 elements, which spares the fused kernels a padded copy."""
    length = key_times.shape[1]
    padding = -length % 16 if key_times.is_cuda else 0
    key_times = torch.nn.functional.pad(key_times, (0, padding))
    distance = (query_times[:, None, :, None] - key_times[:, None, None]).abs_().to(dtype)
    factors = -slopes.to(dtype)[:, None, None]
    if mask is None:
        return (distance * factors)[..., :length]
    blocked = torch.nn.functional.pad(torch.where(mask, 0.0, -math.inf), (0, padding)).to(dtype)
    return torch.addcmul(blocked[:, None, None], distance, factors)[..., :length]


def sdpa(kernel, query_times, key_times, mask, slopes, dtype):
    bias = dense_bias(query_times, key_times, mask, slopes, dtype)

    def attend(q, k, v):
        with nullcontext() if kernel is None else sdpa_kernel(kernel):
            return scaled_dot_product_attention(q, k, v, bias)

    return attend


def xformers(query_times, key_times, mask, slopes, dtype):
    from xformers.ops import memory_efficient_attention

    bias = dense_bias(query_times, key_times, mask, slopes, dtype)
    return lambda *qkv: memory_efficient_attention(*(x.transpose(1, 2) for x in qkv), bias).transpose(1, 2)


@cache
def _compiled_flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    return torch.compile(flex_attention), torch.compile(create_block_mask)


def flex(query_times, key_times, mask, slopes, dtype):
    if torch.compiler.is_compiling():
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
    else:
        flex_attention, create_block_mask = _compiled_flex()

    def score_mod(score, b, h, i, j):
        return score - slopes[h] * (query_times[b, i] - key_times[b, j]).abs()

    blocks = None
    if mask is not None:
        # Queries are the last tokens of the sequence, so absent rows can be skipped too.
        (batch, length), count = mask.shape, query_times.shape[1]
        rows = mask[:, length - count :].contiguous()
        blocks = create_block_mask(lambda b, h, i, j: rows[b, i] & mask[b, j], batch, None, count, length, mask.device)
    return partial(flex_attention, score_mod=score_mod, block_mask=blocks)


def no_bias(query_times, key_times, mask, slopes, dtype):
    """Not the same function: the limit for any kernel that visits every score."""

    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if q.is_cuda else nullcontext():
            return scaled_dot_product_attention(q, k, v)

    return attend


PEERS = {
    "sdpa": partial(sdpa, None),
    "sdpa-efficient": partial(sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "sdpa-cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "xformers": xformers,
    "flex": flex,
    "no-bias": no_bias,
}


def _with_rope(peer, batch: Batch, slopes, table, count: int, dtype):
    """Attention from the last `count` tokens to all of them."""
    times = batch.times.float()
    attend = peer(times[:, -count:].contiguous(), times, batch.mask, slopes.float(), dtype)
    rows = [part[:, -count:] for part in table]
    return lambda q, k, v: attend(rotate(q, *rows), rotate(k, *table), v)


def _table(batch: Batch, frequencies, dtype):
    return [part.to(dtype) for part in rope_table(batch.times, frequencies, dtype, batch.times.device)]


def peer_op(peer, fusion: JointFusion, batch: Batch):
    dtype = batch.qkv[0].dtype
    if peer is no_bias:
        return no_bias(None, None, None, None, dtype)(*batch.qkv)
    table = _table(batch, fusion.frequencies, dtype)
    return _with_rope(peer, batch, fusion.slopes, table, batch.times.shape[1], dtype)(*batch.qkv)


def _plain_layer(layer, tokens, attend, count: int):
    """Update the last `count` tokens with a fusion layer's weights, as torch's own modules would."""

    def last(x):
        return x if count == x.shape[1] else x[:, -count:]

    def project(module, x):
        return linear(x, module.weight, module.bias)

    normed = layer.attention_norm(tokens)
    q = project(layer.to_q, last(normed)).unflatten(-1, (layer.heads, -1)).transpose(1, 2)
    k, v = (x.transpose(1, 2) for x in project(layer.to_kv, normed).unflatten(-1, (2, layer.heads, -1)).unbind(2))
    tokens = last(tokens) + project(layer.to_out, attend(q, k, v).transpose(1, 2).flatten(2))
    return tokens + project(layer.ffn[2], gelu(project(layer.ffn[0], layer.ffn_norm(tokens))))


def peer_module(peer, fusion: JointFusion, batch: Batch):
    """The module's weights in plain layers around the peer's attention, with only query rows in the last layer."""
    size, count = batch.query_times.shape
    parts = [
        embed(stream.features) for embed, stream in zip(fusion.inputs.values(), batch.streams.values(), strict=True)
    ]
    tokens = torch.cat([*parts, fusion.query.expand(size, count, -1)], 1)
    length, table = tokens.shape[1], _table(batch, fusion.frequencies, tokens.dtype)
    *earlier, last = fusion.layers
    attend = _with_rope(peer, batch, fusion.slopes, table, length, tokens.dtype)
    for layer in earlier:
        tokens = _plain_layer(layer, tokens, attend, length)
    attend = _with_rope(peer, batch, fusion.slopes, table, count, tokens.dtype)
    return fusion.norm(_plain_layer(last, tokens, attend, count))
