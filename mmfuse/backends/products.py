"""The arithmetic on one block of the chunked back end, by whichever routine is the fastest on this processor."""

import math

import torch
from torch import Tensor

from mmfuse import onednn
from mmfuse.backends.blocks import Block

_LOG2_E = math.log2(math.e)


def has_flash(device: torch.device) -> bool:
    """Whether torch's fused attention is the way to compute a block. It multiplies with MKL."""
    return device.type == "cpu" and not onednn.IS_FASTER


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a @ b`` for ``[b, h, M, N]`` and ``[b, h, N, K]``."""
    return onednn.linear(a, b[0, 0].T) if a.shape[:2] == (1, 1) and onednn.takes(a) else a @ b


def weights_of(block: Block, q: Tensor, k: Tensor, slopes: Tensor, lse: Tensor) -> Tensor:
    # `exp` takes a slow path wherever it underflows, as it mostly does here; `exp2` does not.
    return block.add_bias(product(q, k.mT), slopes).sub_(lse).mul_(_LOG2_E).exp2_()


def attend(block: Block, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the block's own attention, and its log-sum-exp ``[b, h, M, 1]``. The scale is in q."""
    if has_flash(q.device):
        # This is what SDPA calls, which keeps the log-sum-exp to itself.
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = flash(q, k, v, attn_mask=block.bias(slopes), scale=1.0)
        return out, lse[..., None]
    scores = block.add_bias(product(q, k.mT), slopes)
    peak = scores.amax(-1, keepdim=True)
    weights = torch.softmax(scores, -1, out=scores)
    return product(weights, v), peak - weights.amax(-1, keepdim=True).log()


def flash_gradients(
    block: Block, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the block's part of dq, dk and dv, given the whole rows' output and log-sum-exp."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    dq, dk, dv = flash(grad, q, k, v, out, lse[..., 0], 0.0, False, attn_mask=block.bias(slopes), scale=1.0)
    return dq, dk, dv


def attend_with_xformers(block: Block, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    from xformers.ops import memory_efficient_attention_forward_requires_grad as attend

    # It takes [B, N, H, D], wants D and the rows of the bias aligned to 8 elements, and pads the log-sum-exp.
    (*rows, dim), length = q.shape, k.shape[2]
    bias = block.add_bias(q.new_zeros(*rows, length + -length % 8)[..., :length], slopes)
    q, k, v = (torch.nn.functional.pad(x.transpose(1, 2), (0, -dim % 8)).contiguous() for x in (q, k, v))
    out, lse = attend(q, k, v, attn_bias=bias, scale=1.0)
    return out.transpose(1, 2)[..., :dim], lse[:, :, : rows[2], None]
