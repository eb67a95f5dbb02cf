"""Streams, interpolation, the time formulas and the ways to hide tokens."""

import math
from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmfuse import (
    ModalityDropout,
    Stream,
    alibi_slopes,
    apply_rope,
    mask_scattered,
    mask_spans,
    resample,
    rope_frequencies,
)


def test_a_rate_and_a_start_give_exact_float64_times():
    start = torch.tensor([0.0, 1.8e9], dtype=torch.float64)
    times = Stream(torch.zeros(2, 3, 1), rate=100, start=start).times
    assert times.tolist() == [[0.0, 0.01, 0.02], [1.8e9, 1.8e9 + 0.01, 1.8e9 + 0.02]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "has no clock"),
        ({"times": torch.zeros(3), "rate": 5}, "times and also a rate or a start"),
        ({"times": torch.zeros(3), "start": 5.0}, "times and also a rate or a start"),
        ({"times": [0, 1, 2]}, "times of the stream must be a tensor, got list"),
        ({"times": torch.zeros(3).bfloat16()}, "are torch.bfloat16"),
        ({"rate": -1}, "rate of the stream must be a finite number above 0, got -1"),
        ({"rate": 5, "start": math.nan}, "start of the stream must be a finite number"),
        ({"rate": 5, "start": torch.zeros(3)}, r"must have shape \[2\] or \[\], got \[3\]"),
        ({"rate": 5, "start": torch.zeros(2).half()}, "too coarse"),
        ({"rate": 5, "mask": torch.ones(2, 3).long()}, "must be torch.bool"),
        ({"rate": 5, "features": torch.zeros(3, 4)}, r"must have shape \[B, L, C\], got \[3, 4\]"),
        ({"rate": 5, "features": torch.zeros(2, 3, 4).long()}, "must be floating point, got torch.int64"),
    ],
)
def test_a_wrong_stream_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Stream(**{"features": torch.zeros(2, 3, 4)} | arguments)


@given(seed=st.integers(0, 1 << 30), length=st.integers(0, 20), share=st.floats(0, 1), integer=st.booleans())
def test_resample_is_numpys_interp_over_the_present_tokens(seed, length, share, integer):
    torch.manual_seed(seed)
    ticks, wanted = torch.rand(2, 100).argsort()[:, :length], torch.randint(-10, 110, (2, 9))
    mask, features = torch.rand(2, length) < share, torch.randn(2, length, 1)
    origin = 1_800_000_000 * 10**9 if integer else torch.tensor(1.8e9, dtype=torch.float64)
    times = (ticks + origin).where(mask, -1 if integer else math.nan)
    result = resample(Stream(features.where(mask[..., None], math.nan), times, mask=mask), wanted + origin)
    for sample, seen in enumerate(mask):
        known, order = ticks[sample, seen].sort()
        expected = np.interp(wanted[sample], known, features[sample, seen, 0][order]) if seen.any() else np.zeros(9)
        np.testing.assert_allclose(result.features[sample, :, 0], expected, atol=1e-6)
        assert result.mask[sample].tolist() == [bool(seen.any())] * 9


def test_resample_leaves_wide_gaps_absent_and_passes_gradients_to_present_tokens():
    features = torch.arange(1.0, 7.0).view(1, 6, 1).requires_grad_()
    stream = Stream(features, rate=1, mask=torch.tensor([[True, True, False, False, False, True]]))
    result = resample(stream, torch.tensor([-1, -0.5, 0.5, 1.5, 3, 4.5, math.nan]), max_gap=1.5)
    assert result.features.flatten().tolist() == [0, 1, 1.5, 2, 0, 6, 0]
    assert result.mask.flatten().tolist() == [False, True, True, True, False, True, False]
    result.features.sum().backward()
    assert features.grad.flatten().tolist() == [1.5, 1.5, 0, 0, 0, 1]


def test_resample_and_rope_refuse_a_lost_clock():
    unix = torch.tensor([0.0, 1.0], dtype=torch.float64) + 1.7e9
    with pytest.raises(ValueError, match=r"too large for torch\.float32"):
        resample(Stream(torch.ones(1, 2, 1), unix), unix.float())
    with pytest.raises(ValueError, match=r"too large for torch\.float32"):
        resample(Stream(torch.ones(1, 2, 1), rate=1, start=np.float32(1.7e9)), unix)
    with pytest.raises(ValueError, match=r"too large for torch\.float64"):
        apply_rope(torch.ones(1, 1, 2, 2), torch.arange(2) * 1000 + 17 * 10**17, rope_frequencies(2, 1000))


def test_a_stream_made_with_numpy_scalars_loads_without_pickle(tmp_path):
    torch.save(Stream(torch.ones(1, 2, 1), rate=np.float32(4), start=np.float64(1)), tmp_path / "stream.pt")
    assert torch.load(tmp_path / "stream.pt", weights_only=True).times.tolist() == [1, 1.25]


def test_slopes_and_frequencies_by_hand():
    assert alibi_slopes(8, 0.5).tolist() == [2.0**-h for h in range(8)]
    assert rope_frequencies(4, 0.5, base=16).tolist() == [2.0, 0.5]


def test_rope_turns_the_two_halves_and_depends_on_differences_only():
    turned = apply_rope(torch.tensor([[[[1.0, 2, 3, 4]]]]), torch.ones(1), torch.tensor([math.pi / 2, 0]))
    torch.testing.assert_close(turned.flatten(), torch.tensor([-3.0, 2, 1, 4]))

    x, times, frequencies = torch.randn(1, 1, 9, 64), torch.rand(9).double(), rope_frequencies(64, 0.04)
    with torch.autocast("cpu", torch.bfloat16):
        now, later = apply_rope(x, times, frequencies), apply_rope(x, times + 86_400, frequencies)
    torch.testing.assert_close(now @ now.mT, later @ later.mT)


def three_streams(batch=4000):
    return {name: Stream(torch.ones(batch, 2, 1), rate=1) for name in "abc"}


def test_modality_dropout_draws_for_each_sample_and_stream():
    dropped = ModalityDropout({"a": 0.2, "b": 0.5})(three_streams())
    a, b, c = (~dropped[name].present[:, 0] for name in "abc")
    assert [x.float().mean().item() for x in (a, b, c, a & b)] == pytest.approx([0.2, 0.5, 0, 0.1], abs=0.025)
    assert all(stream.features.eq(1).all() for stream in dropped.values())


def test_modality_dropout_is_off_in_eval_and_repeats_with_a_seed():
    streams = three_streams(50)
    assert all(stream.mask is None for stream in ModalityDropout(1.0).eval()(streams).values())
    first, second = (
        ModalityDropout(0.5, generator=torch.Generator().manual_seed(3))(given)
        for given in (streams, dict(reversed(streams.items())))
    )
    assert all(torch.equal(first[name].mask, second[name].mask) for name in streams)
    assert streams["a"].mask is None


def test_keep_one_spares_a_stream_that_the_sample_really_has():
    streams = three_streams()
    streams["c"] = streams["c"].masked(torch.zeros(4000, 2, dtype=torch.bool))
    dropped = ModalityDropout(1.0, keep_one=True)(streams)
    a, b, c = (dropped[name].present.any(1) for name in "abc")
    assert (a ^ b).all()
    assert not c.any()
    assert a.float().mean() == pytest.approx(0.5, abs=0.03)


@given(seed=st.integers(0, 1 << 30), length=st.integers(0, 60), fraction=st.floats(0, 1), span=st.floats(0.02, 1))
def test_gaps_hide_the_exact_share_of_present_tokens(seed, length, fraction, span):
    torch.manual_seed(seed)
    stream = Stream(torch.ones(3, length, 1), torch.rand(3, length), mask=torch.rand(3, length) < 0.7)
    count = stream.mask.sum(1)
    for holed in (
        mask_spans(stream, fraction),
        mask_spans(stream, fraction, span=span),
        mask_scattered(stream, fraction),
    ):
        assert not (holed.mask & ~stream.mask).any()
        assert ((count - holed.mask.sum(1)) - count.double() * fraction).abs().max() <= 0.5 + 1e-5


@pytest.mark.parametrize(("fraction", "span", "runs"), [(0.3, 0.05, [5] * 6), (0.3, 0.2, [20, 10]), (0.75, None, [75])])
def test_spans_are_unbroken_in_time_apart_and_seeded(fraction, span, runs):
    order = torch.randperm(100)
    stream = Stream(torch.ones(40, 100, 1), order)
    first, second = (mask_spans(stream, fraction, span=span, generator=torch.Generator().manual_seed(0)) for _ in "12")
    assert torch.equal(first.mask, second.mask)
    assert len(first.mask.unique(dim=0)) > 10
    for mask in first.mask[:, order.argsort()].tolist():
        assert [len(list(run)) for seen, run in groupby(mask) if not seen] == runs
