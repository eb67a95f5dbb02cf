"""Attention over timestamped tokens."""

import math

import torch
from torch import Tensor

from mmfuse.backends import Plan
from mmfuse.checks import check_device, check_mask, check_positive, check_shape, check_tensor, check_window, require
from mmfuse.clock import Stamps, align, check_times, clock_device
from mmfuse.timeline import Window
from mmfuse.timing import check_frequencies, wide


def joint_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    times: Tensor,
    *,
    slopes: Tensor | None,
    frequencies: Tensor | None,
    mask: Tensor | None = None,
    query_times: Tensor | None = None,
    query_mask: Tensor | None = None,
    window: tuple[float, float] | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend with scores ``scale * rope(q_i, t_i) . rope(k_j, t_j) - slopes[h] * |t_i - t_j|``, in linear memory.

    Tokens may come in any order and with any strides. Gradients reach q, k, v and slopes.

    Args:
        q: ``[B, H, N, D]``, or ``[B, H, Q, D]`` with ``query_times``.
        k: ``[B, H, N, D]``.
        v: ``[B, H, N, D]``.
        times: ``[B, N]`` or ``[N]``: float64, float32 or int64. Only their differences matter.
        slopes: ``[H]``, per unit of time, such as :func:`alibi_slopes`; None for no bias.
        frequencies: ``[D / 2]``, such as :func:`rope_frequencies`; None for no RoPE.
        mask: ``[B, N]``, True where a token is present. An absent token may hold anything, NaN included.
        query_times: ``[B, Q]`` or ``[Q]``, if the queries have times of their own.
        query_mask: ``[B, Q]``, True where a query is present.
        window: ``(past, future)``: a query sees only keys with ``-past <= t_j - t_i <= future``.
        scale: by default ``1 / sqrt(D)``.
        backend: ``auto``, ``triton``, ``chunked``, ``xformers`` or ``reference``; see :func:`resolve_backend`.

    Returns:
        A tensor like q; zeros for an absent query and for one that sees no key.

    Example:
        >>> q = k = v = torch.randn(2, 4, 100, 64)
        >>> times = torch.rand(2, 100, dtype=torch.float64) * 4
        >>> joint_attention(q, k, v, times, slopes=alibi_slopes(4, 0.04), frequencies=rope_frequencies(64, 0.04)).shape
        torch.Size([2, 4, 100, 64])
    """
    q, k, v = _checked(q, k, v)
    batch, heads, count, dim = q.shape
    length, dtype, device = k.shape[2], q.dtype, q.device
    check_times("times", times, batch, length, device)
    check_mask("mask", mask, batch, length, device)
    check_mask("query_mask", query_mask, batch, count, device)
    check_window(window)
    if query_times is not None:
        check_times("query_times", query_times, batch, count, device)
    elif count != length:
        raise ValueError(f"q has {count} tokens and k has {length}; pass query_times if the queries have their own")
    elif query_mask is not None:
        query_times, query_mask = times, query_mask if mask is None else query_mask & mask
    else:
        query_mask = mask
    if scale is not None:
        check_positive("scale", scale)
    slopes, frequencies, pace = _rates(slopes, frequencies, q)

    stamps = [Stamps("times", times, mask, times.dtype)]
    if query_times is not None:
        stamps.append(Stamps("query_times", query_times, query_mask, query_times.dtype))
    clocks, rounding = align(stamps, pace)
    reach = None if window is None else Window(*window, rounding)
    shape, masked = (batch, heads, count, length, dim), mask is not None or query_mask is not None
    plan = Plan(backend, shape, dtype, device, slopes, frequencies, reach, scale, masked=masked)
    timelines = [plan.timeline(clock, part.mask is not None) for clock, part in zip(clocks, stamps, strict=True)]
    if plan.backend != "triton":  # the kernels never read an absent token
        q, k, v = _cleared(q, query_mask), _cleared(k, mask), _cleared(v, mask)
    return plan.attention(timelines[-1], timelines[0])(q, k, v)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of ``x`` has here, under autocast or not."""
    cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if cast else x.dtype


def _checked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, "[B, H, N, D]")
        check_device(name, x, q.device)
    batch, heads, _, dim = q.shape
    if heads == 0 or dim == 0:
        raise ValueError(f"q must have at least one head and one feature, got {list(q.shape)}")
    check_shape("k", k, (batch, heads, k.shape[2], dim))
    check_shape("v", v, k.shape)
    q, k, v = q.to(compute_dtype(q)), k.to(compute_dtype(k)), v.to(compute_dtype(v))
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    return q, k, v


def _rates(slopes: Tensor | None, frequencies: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """Check slopes and frequencies and put them in place. The largest of them stands in for ``1 / time_unit``."""
    dtype, device, cpu = wide(q.dtype), q.device, torch.device("cpu")
    if slopes is None:
        slopes = q.new_zeros(q.shape[1], dtype=dtype)
    check_tensor("slopes", slopes, "[H]")
    check_shape(f"slopes for {q.shape[1]} heads", slopes, (q.shape[1],))
    check_device("slopes", slopes, device, cpu)
    slopes = slopes.to(dtype).to(device, non_blocking=q.is_cuda)
    rates = slopes.detach().to(clock_device(device))
    if frequencies is not None:
        check_frequencies(frequencies, q.shape[3])
        check_device("frequencies", frequencies, device, cpu)
        if frequencies.requires_grad and torch.is_grad_enabled():
            raise ValueError("frequencies require a gradient, but none is computed for them; detach them")
        frequencies = frequencies.to(rates.device, non_blocking=q.is_cuda)
        rates = torch.cat((rates, frequencies))
    pace = rates.abs().amax()
    require(pace < math.inf, "slopes and frequencies must be finite")
    return slopes, frequencies, pace


def _cleared(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x.where(mask[:, None, :, None], 0)
