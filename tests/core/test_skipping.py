"""Skipping must save work, and never change a result: these inputs are built to defeat it."""

import math

import pytest
import torch
from oracle import DEVICE, assert_exact, assert_same, formula, make_inputs, run

from mmfuse import joint_attention

LENGTH = 520


def spread(**changes):
    """One head over 52 s, so steep that ordinary keys matter for about 6 s."""
    inputs = make_inputs(1, 1, LENGTH) | {"times": torch.arange(LENGTH).double() / 10, "frequencies": None}
    return inputs | changes


def assert_exact_but_for_rounding(inputs, dtype, largest_score):
    """Allow the kernels to round their results to `dtype`, and their scores to float32."""
    pytest.importorskip("triton")
    inputs = inputs | {name: inputs[name].to(dtype) for name in "qkv"}
    tolerance = 4 * (torch.finfo(dtype).eps + largest_score * torch.finfo(torch.float32).eps)
    assert_same(run(joint_attention, inputs, dtype, backend="triton"), run(formula, inputs, torch.float64), tolerance)


@pytest.mark.parametrize(("query", "key"), [(3, 515), (515, 3)])
def test_one_far_key_with_a_huge_logit_is_found_in_both_passes(backend, query, key):
    # Only this pair is large, so the query's band reaches the key while the key's own band is narrow.
    inputs = spread(scale=1.0)
    inputs["q"][..., 0] = inputs["k"][..., 0] = 0
    inputs["q"][0, 0, query] = inputs["k"][0, 0, key] = torch.eye(16)[0] * math.sqrt(6.25 * 51.2 + 1)
    assert_exact(inputs, backend)
    assert run(joint_attention, inputs, backend=backend)["k"][0, 0, key, 0].abs() > 0.1


def test_near_keys_that_all_score_low_let_far_keys_win(backend):
    inputs = spread(scale=1.0, slopes=torch.tensor([2.0]))
    inputs["q"][..., 0] = 8.0
    inputs["k"][:, :, 40:, 0] = -8.0
    assert_exact(inputs, backend)


@pytest.mark.parametrize(
    ("dtype", "rise", "value"),
    [
        (torch.float32, 15, 1.0),  # the peak of the near keys can stay
        (torch.float32, 80, 1.0),
        (torch.float32, 3000, 1.0),  # the weight overflows
        (torch.float32, 15, 1e33),  # only the weighted value does
        (torch.float16, 10, 1.0),
        (torch.float16, 12, 1.0),  # the weight passes 65,504
        (torch.float16, 10, 1000.0),
    ],
)
def test_a_far_key_that_rises_above_all_near_ones(dtype, rise, value):
    inputs = make_inputs(1, 1, 260) | {"times": torch.arange(260).double(), "frequencies": None, "scale": 1.0}
    inputs |= {"slopes": torch.tensor([1e-3]), "k": inputs["k"] / 100}
    inputs["q"][..., :2], inputs["k"][0, 0, 200, 0], inputs["k"][0, 0, 259, 1] = 1, rise, rise
    inputs["v"][0, 0, 200] *= value
    assert_exact_but_for_rounding(inputs, dtype, rise)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 30), (torch.float16, 5), (torch.float16, 30)])
def test_huge_logits_everywhere(dtype, size):
    inputs = make_inputs(1, 1, 260) | {"frequencies": None}
    assert_exact_but_for_rounding(inputs | {name: inputs[name] * size for name in "qk"}, dtype, 4 * size**2)


def test_float16_whose_products_exceed_its_range():
    inputs = make_inputs(1, 1, 260) | {"scale": 1e-8}
    assert_exact_but_for_rounding(inputs | {name: inputs[name] * 8000 for name in "qk"}, torch.float16, 10)


def test_a_crowd_of_weak_keys_counts_together(backend):
    times = torch.cat((torch.zeros(128), torch.full((LENGTH - 128,), 10.0))).double()
    inputs = spread(times=times, slopes=torch.tensor([1.0]), q=torch.zeros(1, 1, LENGTH, 16))
    inputs["v"][:, :, 128:] = 1
    assert_exact(inputs, backend)


@pytest.mark.parametrize("slope", [0.0, -0.05])
def test_a_slope_of_zero_or_less_skips_nothing(backend, slope):
    assert_exact(spread(slopes=torch.tensor([slope])), backend)


def test_queries_in_a_gap_or_outside_reach_the_nearest_present_keys(backend):
    mask = (torch.arange(LENGTH)[None] - 260).abs() > 130
    queries = {"q": torch.randn(1, 1, 4, 16), "query_times": torch.tensor([-9.0, 25.9, 26.2, 60]).double()}
    assert_exact(spread(mask=mask, slopes=torch.tensor([3.0]), **queries), backend)


def test_heads_and_samples_have_their_own_bands(backend):
    inputs = make_inputs(2, 2, 260, seconds=50) | {"slopes": torch.tensor([0.01, 6.0])}
    inputs["times"][1] /= 10
    assert_exact(inputs, backend)


def test_nan_in_a_present_key_is_not_skipped_over(backend):
    inputs = spread()
    inputs["k"][0, 0, 0] = math.nan
    assert run(joint_attention, inputs, backend=backend)["out"].isnan().all()


@pytest.mark.parametrize("backend", ["chunked", "triton"])
@pytest.mark.parametrize("limit", [{}, {"slopes": None, "window": (5, 5)}])
def test_far_keys_are_never_read(backend, limit, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr("mmfuse.backends.blocks.HEAD_SCORES", 0)
    monkeypatch.setattr("mmfuse.backends.blocks.block_shape", lambda device: (64, 128))
    # A weight of zero times NaN would be NaN, so a clean row has not touched this value. An absent giant sets no bound.
    inputs = spread(mask=torch.arange(LENGTH)[None] != 400, **limit)
    inputs["v"][0, 0, -1], inputs["k"][0, 0, 400] = math.nan, 1e9
    result = run(joint_attention, inputs, backend=backend)
    assert result["out"][0, 0, -1].isnan().all()
    assert result["out"][0, 0, :256].isfinite().all()
    assert result["k"][0, 0, :128].isfinite().all()


def test_backward_repeats_bit_for_bit(backend):
    if backend != "triton" and DEVICE.type == "cuda":
        pytest.skip("on a GPU only the Triton kernels promise this")
    inputs = make_inputs(8, 4, 3000, 64, seconds=24) if DEVICE.type == "cuda" else make_inputs(1, 2, 140)
    first = run(joint_attention, inputs, torch.float16, backend=backend)
    for _ in range(20 if DEVICE.type == "cuda" else 1):
        again = run(joint_attention, inputs, torch.float16, backend=backend)
        assert all(torch.equal(first[name], again[name]) for name in first)
