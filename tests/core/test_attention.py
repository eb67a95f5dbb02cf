"""What `joint_attention` promises, on every back end."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DEVICE, assert_as_accurate_as_plain_torch, assert_exact, assert_same, formula, make_inputs, run

from mmfuse import alibi_slopes, joint_attention, rope_frequencies


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 1 << 30)))
    lengths = st.sampled_from([70, 150, 33, 5, 1, 0])
    batch, length, count = draw(st.integers(1, 2)), draw(lengths), draw(st.none() | lengths)
    seconds = draw(st.sampled_from([3.0, 40.0, 0.0]))
    inputs = make_inputs(batch, draw(st.integers(1, 2)), length, draw(st.sampled_from([16, 24, 7])), count, seconds)
    clock = draw(st.sampled_from(["uneven", "ties", "shared", "bursts"]))
    for name in {"times", "query_times"} & set(inputs):
        times = inputs[name]
        inputs[name] = {
            "uneven": times,
            "ties": (times * 4).round() / 4,
            "shared": times[0],
            "bursts": times + times.floor(),
        }[clock]
    for name, size in (("mask", length), ("query_mask", length if count is None else count)):
        if (share := draw(st.sampled_from([None, 0.8, 0.1]))) is not None:
            inputs[name] = torch.rand(batch, draw(st.sampled_from([size, size, 1]))) < share
    inputs["window"] = draw(st.sampled_from([None, None, (1.0, 0), (0.25, 2.5), (math.inf, 0), (2.0, -0.5), (0, 0)]))
    inputs["scale"] = draw(st.sampled_from([None, 0.1]))
    for name in ("slopes", "frequencies"):
        if draw(st.integers(0, 4)) == 4:
            inputs[name] = None
    return inputs


@given(inputs=cases())
def test_output_and_gradients_follow_the_formula(backend, inputs):
    assert_exact(inputs, backend)


@pytest.mark.parametrize("length", [0, 1, 8, 43, 63, 64, 65, 127, 128, 129])
def test_lengths_around_tile_sizes_with_every_feature_on(backend, length):
    inputs = make_inputs(1, 1, length) | {"mask": torch.arange(length)[None] != 5, "window": (2.5, 2.0)}
    assert_exact(inputs, backend)


@pytest.mark.parametrize("dim", [16, 32, 48, 64, 96, 128])
def test_head_dims(backend, dim):
    assert_exact(make_inputs(1, 1, 70, dim), backend)


@pytest.mark.parametrize("window", [(6.0, 5.0), (9.0, -3.0), (-2.0, 8.0), (math.inf, 0), (0.05, 0.05)])
def test_windows_that_span_many_tiles(backend, window):
    inputs = make_inputs(1, 1, 420, count=300, seconds=10) | {"window": window, "slopes": torch.tensor([0.3])}
    assert_exact(inputs, backend)


@pytest.mark.parametrize(("batch", "length", "count"), [(40, 150, None), (2, 500, None), (1, 2300, 600), (2, 2300, 20)])
@pytest.mark.parametrize("masked", [False, True])
def test_each_way_of_cutting_blocks_at_its_real_size(batch, length, count, masked):
    inputs = make_inputs(batch, 3, length, count=count, seconds=length / 50)
    inputs["mask"] = torch.rand(batch, length) < 0.95 if masked else None
    exact = run(formula, inputs, torch.float64)
    assert_same(run(joint_attention, inputs, backend="chunked"), exact)
    fixed = run(lambda slopes, **rest: joint_attention(slopes=slopes.detach(), **rest), inputs, backend="chunked")
    assert_same(fixed, {name: exact[name] for name in ("out", "q", "k", "v")})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("window", [None, (9.0, 0)])
def test_gradients_when_the_slopes_are_fixed(backend, window, dtype):
    if backend == "triton":
        dtype = torch.float32
    inputs = make_inputs(2, 2, 150, count=60, seconds=30) | {"mask": torch.rand(2, 150) < 0.9, "window": window}

    def fixed(function):
        return lambda slopes, **rest: function(slopes=slopes.detach(), **rest)

    assert_same(run(fixed(joint_attention), inputs, dtype, backend=backend), run(fixed(formula), inputs, torch.float64))


def test_xformers_gets_what_it_requires(monkeypatch):
    """A stand-in for its CUDA kernel checks the layout, and pads the log-sum-exp as the kernel does."""

    def attend(q, k, v, attn_bias, scale):
        assert q.shape[-1] % 8 == 0 and all(stride % 8 == 0 for stride in attn_bias.stride()[:3])
        assert attn_bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1])
        scores = torch.einsum("bmhd,bnhd->bhmn", q, k) * scale + attn_bias
        lse = torch.nn.functional.pad(scores.logsumexp(-1), (0, -q.shape[1] % 32), value=math.inf)
        return torch.einsum("bhmn,bnhd->bmhd", scores.softmax(-1), v), lse

    stand_in = SimpleNamespace(memory_efficient_attention_forward_requires_grad=attend)
    monkeypatch.setitem(sys.modules, "xformers.ops", stand_in)
    monkeypatch.setattr("mmfuse.backends.resolve_backend", lambda backend, **_: backend)
    assert_exact(make_inputs(length=43, dim=20) | {"mask": torch.rand(2, 43) < 0.8, "window": (1, 0)}, "xformers")


def test_an_empty_batch(backend):
    assert_exact(make_inputs(batch=0), backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_error_is_at_most_twice_that_of_plain_torch(backend, dtype):
    inputs = make_inputs(1, 4, 200, 64) | {"slopes": alibi_slopes(4, 0.04)}
    assert_as_accurate_as_plain_torch(inputs, dtype, backend)


def test_the_slope_gradient_is_accurate_for_queries_far_from_their_keys(backend):
    inputs = make_inputs(1, 1, count=40) | {"slopes": torch.tensor([0.1])}
    inputs |= {name: inputs[name].half() for name in "qkv"} | {"query_times": inputs["query_times"] + 60}
    ours, exact = run(joint_attention, inputs, torch.float16, backend=backend), run(formula, inputs, torch.float64)
    assert ours["slopes"] == pytest.approx(exact["slopes"], rel=4 * torch.finfo(torch.float16).eps)


def test_a_causal_window_sees_no_later_token_on_a_coarse_clock(backend):
    inputs = make_inputs(1, 1) | {"times": 18_000 + torch.arange(70) / 250, "window": (1.001, 0)}
    assert_exact(inputs, backend)


def test_torch_func_works_on_the_reference_and_is_refused_elsewhere(backend):
    inputs = {name: x.to(DEVICE) for name, x in make_inputs(length=9).items()}

    def derivative(function, **options):
        return torch.func.jvp(lambda q: function(**inputs | {"q": q}, **options), (inputs["q"],), (inputs["k"],))[1]

    if backend == "reference":
        torch.testing.assert_close(derivative(joint_attention, backend=backend), derivative(formula))
    else:
        with pytest.raises(NotImplementedError, match='need backend="reference"'):
            derivative(joint_attention, backend=backend)


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e30])
def test_absent_tokens_may_hold_anything(backend, junk):
    mask = torch.rand(3, 70) < 0.7
    mask[2] = False
    clean = make_inputs(3) | {"mask": mask}
    dirty = clean | {name: clean[name].where(mask[:, None, :, None], junk) for name in "qkv"}
    dirty["times"] = clean["times"].where(mask, junk)
    result = run(joint_attention, dirty, backend=backend)
    assert_same(result, run(formula, clean, torch.float64))
    for name in ("out", "q", "k", "v"):
        assert not result[name].transpose(1, 2)[~mask].any()


def test_a_row_without_a_key_is_zeros(backend):
    inputs = make_inputs(1, count=2) | {"query_times": torch.tensor([1.0, 50.0]).double(), "window": (1, 1)}
    result = run(joint_attention, inputs, backend=backend)
    assert result["out"][:, :, 0].all()
    assert not result["out"][:, :, 1].any()
    assert not result["q"][:, :, 1].any()


def test_a_sample_is_the_same_alone_and_shuffled_among_padding(backend):
    alone, crowd = make_inputs(1, length=40), make_inputs(3, length=90, seconds=500)
    places = torch.randperm(90)[:40]
    crowd["mask"] = torch.ones(3, 90, dtype=torch.bool)
    crowd["mask"][1] = torch.isin(torch.arange(90), places)
    crowd["times"][1, places] = alone["times"][0]
    for name in "qkv":
        crowd[name][1, :, places] = alone[name][0]
    among = run(joint_attention, crowd, backend=backend)["out"][1, :, places]
    assert_same({"out": among}, {"out": run(joint_attention, alone, backend=backend)["out"][0]})


def test_unix_seconds_and_nanoseconds_give_the_result_of_small_times(backend):
    inputs = make_inputs(count=30)
    ticks = {name: (inputs[name] * 512).long() for name in ("times", "query_times")}  # exact in both clocks
    inputs |= {name: tick.double() / 512 for name, tick in ticks.items()} | {"window": (1.001, 0.501)}
    expected = run(formula, inputs, torch.float64)
    seconds = {name: tick.double() / 512 + 1.8e9 for name, tick in ticks.items()}
    assert_same(run(joint_attention, inputs | seconds, backend=backend), expected)

    nanoseconds = {name: tick * 1_953_125 + 1_800_000_000_000_000_001 for name, tick in ticks.items()}
    nanoseconds |= {name: inputs[name].double() / 1e9 for name in ("slopes", "frequencies")}
    result = run(joint_attention, inputs | nanoseconds | {"window": (1.001e9, 0.501e9)}, backend=backend)
    assert_same(result | {"slopes": result["slopes"] / 1e9}, expected)


def test_accuracy_holds_when_bursts_lie_hours_apart(backend):
    inputs = make_inputs(1, length=300)
    inputs["times"] += 3600 * torch.randint(4, (1, 300))
    assert_exact(inputs, backend)


@pytest.mark.parametrize(("start", "dtype"), [(0, torch.float32), (0, torch.float64), (1.8e9, torch.float64)])
def test_a_token_on_the_edge_of_the_window_is_inside(backend, start, dtype):
    frames = make_inputs(1) | {"slopes": None, "frequencies": None}
    seconds = frames | {"times": (start + torch.arange(70).double() * 0.04).to(dtype), "window": (0.2, 0.12)}
    frames |= {"times": torch.arange(70), "window": (5, 3)}
    assert_same(run(joint_attention, seconds, backend=backend), run(formula, frames, torch.float64))


def test_autocast_leaves_times_alone(backend):
    inputs = make_inputs(1)
    inputs["times"] = (inputs["times"] + 3000).float()
    inputs = {name: x.to(DEVICE) for name, x in inputs.items()}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        under_autocast = joint_attention(**inputs, backend=backend)
    cast = inputs | {name: inputs[name].bfloat16() for name in "qkv"}
    assert torch.equal(under_autocast, joint_attention(**cast, backend=backend))


@pytest.mark.parametrize(
    "restride",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat((x, x), -1)[..., 3:19],
        lambda x: x[:1, :, :1].expand_as(x),
    ],
    ids=["tokens first", "features first", "unaligned slice", "broadcast"],
)
def test_any_strides_in_inputs_and_in_the_gradient(backend, restride):
    inputs = {name: x.to(DEVICE) for name, x in make_inputs(heads=1, length=40).items()}
    upstream = restride(torch.randn_like(inputs["q"]))
    results = []
    for function, options in ((joint_attention, {"backend": backend}), (formula, {})):
        leaves = {name: restride(inputs[name]).requires_grad_() for name in "qkv"}
        out = function(**inputs | leaves, **options)
        grads = torch.autograd.grad(out, list(leaves.values()), upstream, retain_graph=True)
        (summed,) = torch.autograd.grad(out.sum(), leaves["v"])
        results.append(dict(enumerate((out.detach(), *grads, summed))))
    assert_same(*results)


def test_inputs_are_left_unchanged(backend):
    inputs = {name: x.to(DEVICE) for name, x in make_inputs().items()}
    before = {name: x.clone() for name, x in inputs.items()}
    run(joint_attention, inputs, backend=backend)
    assert all(torch.equal(inputs[name], before[name]) for name in inputs)


def test_the_default_scale_and_the_sign_of_the_bias_by_hand(backend):
    # The first query sees a later key: 8 / sqrt(16) = 2 for the match, less 0.5 for each of 3 seconds.
    q, k, v = torch.zeros(3, 1, 1, 2, 16, device=DEVICE)
    q[..., 0, 0], k[..., 1, 0], v[..., 1, 0] = 2, 4, 1
    times = torch.tensor([0.0, 3.0], device=DEVICE)
    out = joint_attention(q, k, v, times, slopes=torch.tensor([0.5]), frequencies=None, backend=backend)
    assert out[0, 0, 0, 0].item() == pytest.approx(1 / (1 + math.exp(-0.5)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 70, 16)}, r"q must have shape \[B, H, N, D\], got \[2, 70, 16\]"),
        ({"k": torch.zeros(2, 3, 70, 16)}, r"k must have shape \[2, 2, 70, 16\], got \[2, 3, 70, 16\]"),
        ({"v": torch.zeros(2, 2, 70, 16).double()}, "one dtype, got torch.float32, torch.float32 and torch.float64"),
        ({"v": torch.zeros(2, 2, 70, 16, device="meta")}, "v must be on cpu.*got meta"),
        ({"q": torch.zeros(2, 2, 9, 16)}, "q has 9 tokens and k has 70; pass query_times"),
        ({"times": torch.zeros(2, 69)}, r"times must have shape \[2, 70\] or \[70\].*got \[2, 69\]"),
        ({"times": torch.zeros(70).half()}, "times are torch.float16"),
        ({"times": torch.zeros(70).bfloat16()}, "times are torch.bfloat16"),
        ({"times": torch.full((70,), 1.8e9)}, "too large for torch.float32"),
        ({"times": torch.full((70,), math.nan)}, "times must be finite"),
        ({"times": torch.full((70,), math.inf)}, "times must be finite"),
        ({"times": torch.zeros(70, requires_grad=True)}, "times require a gradient"),
        ({"query_times": torch.arange(70)}, "times are torch.float64 but query_times are torch.int64"),
        ({"mask": torch.ones(2, 70)}, "mask must be torch.bool.*got torch.float32"),
        ({"query_mask": torch.ones(70, dtype=torch.bool)}, r"query_mask must have shape \[2, 70\]"),
        ({"slopes": torch.ones(3)}, r"slopes for 2 heads must have shape \[2\], got \[3\]"),
        ({"slopes": torch.tensor([1, math.nan])}, "slopes and frequencies must be finite"),
        ({"frequencies": torch.ones(16)}, r"frequencies for a head dim of 16 must have shape \[8\], got \[16\]"),
        ({"frequencies": rope_frequencies(16, 1).requires_grad_()}, "frequencies require a gradient"),
        ({"window": 2.0}, r"window must be two numbers \(past, future\)"),
        ({"window": (-2.0, 0)}, "-past <= future"),
        ({"scale": 0}, "scale must be a finite number above 0, got 0"),
        ({"backend": "flash"}, "backend must be one of auto, triton, chunked, xformers, reference, got 'flash'"),
        ({"backend": "xformers"}, "needs CUDA tensors.*on cpu"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        joint_attention(**make_inputs() | change)
