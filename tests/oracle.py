"""The formula for attention, written out apart from the library, and inputs to try it on."""

import math
from importlib.util import find_spec

import pytest
import torch

import mmfuse

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKENDS = [
    "reference",
    "chunked",
    "blocks",  # the chunked back end with tiny blocks, so that small inputs take its loop
    "products",  # the same with separate matrix products, as some processors have it
    "fused",  # the chunked back end as on a GPU, with tiny calls
    pytest.param("triton", marks=pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")),
    pytest.param(
        "xformers",
        marks=pytest.mark.skipif(DEVICE.type != "cuda" or not find_spec("xformers"), reason="needs a GPU and xformers"),
    ),
]


def formula(
    q,
    k,
    v,
    times,
    *,
    slopes,
    frequencies,
    mask=None,
    query_times=None,
    query_mask=None,
    offsets=None,
    query_offsets=None,
    window=None,
    scale=None,
    return_lse=False,
):
    """Angles and distances are exact; everything else is plain torch in the type of q."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    batch, _, length, dim = k.shape
    everything = torch.ones(batch, 1, dtype=torch.bool, device=q.device)
    mask = (everything if mask is None else mask).expand(batch, length)
    query_mask = (everything if query_mask is None else query_mask).expand(batch, q.shape[2])
    if query_times is None:
        query_times, query_mask = times, query_mask & mask
    tk, tq = times.double().where(mask, 0), query_times.double().where(query_mask, 0)
    q = q.where(query_mask[:, None, :, None], 0)
    k, v = (x.where(mask[:, None, :, None], 0) for x in (k, v))

    def rope(x, t):
        angle = t[:, None, :, None] * frequencies.to(t.device)
        cos, sin, (a, b) = angle.cos().to(x.dtype), angle.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    if frequencies is not None:
        q, k = rope(q, tq), rope(k, tk)
    ahead = (tk[:, None, :] - tq[:, :, None])[:, None]
    scores = q @ k.mT * (scale or dim**-0.5)
    if slopes is not None:
        scores = scores - (slopes.to(q.device).double()[:, None, None] * ahead.abs()).to(q.dtype)
    seen = query_mask[:, None, :, None] & mask[:, None, None, :]
    if window is not None:
        seen = seen & (ahead >= -window[0]) & (ahead <= window[1])
    if offsets is not None:
        sides = (offsets if query_offsets is None else query_offsets, offsets)
        rows, columns = (torch.repeat_interleave(side.diff().long()) for side in sides)
        seen = seen & (rows[:, None] == columns)
    alive = seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & alive, -math.inf)
    out = scores.softmax(-1).where(alive, 0) @ v
    return (out, scores.logsumexp(-1).where(alive[..., 0], -math.inf)) if return_lse else out


def make_inputs(batch=2, heads=2, length=70, dim=16, count=None, seconds=3.0):
    """Keyword arguments for `joint_attention`, with tokens out of order."""
    inputs = {
        "q": torch.randn(batch, heads, length if count is None else count, dim),
        "k": torch.randn(batch, heads, length, dim),
        "v": torch.randn(batch, heads, length, dim),
        "times": torch.rand(batch, length, dtype=torch.float64) * seconds,
        "slopes": mmfuse.alibi_slopes(4 * heads, 0.04)[::4].clone(),
        "frequencies": None if dim % 2 else mmfuse.rope_frequencies(dim, 0.04),
    }
    if count is not None:
        inputs["query_times"] = torch.rand(batch, count, dtype=torch.float64) * seconds
    return inputs


def run(function, inputs, dtype=torch.float32, **options):
    """Return the output and all gradients for a fixed upstream gradient, on the CPU in float64."""
    inputs = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    leaves = {name: inputs[name].detach().to(dtype).requires_grad_() for name in "qkv"}
    if inputs["slopes"] is not None:
        leaves["slopes"] = inputs["slopes"].detach().to(torch.promote_types(dtype, torch.float32)).requires_grad_()
    out = function(**inputs | leaves, **options)
    assert out.dtype == dtype
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    grads = torch.autograd.grad(out, list(leaves.values()), upstream.to(out), materialize_grads=True)
    return {name: x.detach().double().cpu() for name, x in zip(["out", *leaves], [out, *grads], strict=True)}


def assert_same(actual, expected, tolerance=2e-5):
    """Compare results of `run`, relative to the size of each."""
    for name, wanted in expected.items():
        size = max(float(wanted.abs().max()), 1.0) if wanted.numel() else 1.0
        torch.testing.assert_close(
            actual[name], wanted, rtol=0, atol=tolerance * size, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_exact(inputs, backend):
    assert_same(run(mmfuse.joint_attention, inputs, backend=backend), run(formula, inputs, torch.float64))


def assert_as_accurate_as_plain_torch(inputs, dtype, backend):
    inputs = inputs | {name: inputs[name].to(dtype) for name in "qkv"}
    exact, plain = run(formula, inputs, torch.float64), run(formula, inputs, dtype)
    ours = run(mmfuse.joint_attention, inputs, dtype, backend=backend)
    for name in exact:
        # The slope gradient is a few numbers, so plain torch's error in it is a matter of luck: allow for rounding.
        floor = 4 * torch.finfo(dtype).eps * exact[name].norm() if name == "slopes" else 0
        assert (ours[name] - exact[name]).norm() <= 2 * (plain[name] - exact[name]).norm() + floor, name
