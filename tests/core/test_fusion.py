"""What `JointFusion` promises, on every back end."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DEVICE, assert_same, formula

from mmfuse import JointFusion, ModalityDropout, Stream, alibi_slopes, rope_frequencies

WIDTHS = {"audio": 5, "video": 32, "imu": 3}


def make_fusion(backend="auto", **options):
    options = {"time_unit": 0.04, "dim": 32, "depth": 2, "heads": 2} | options
    return JointFusion(WIDTHS, backend=backend, **options).to(DEVICE)


def make_streams(batch=2, start=0.0):
    uneven = start + torch.rand(batch, 12, dtype=torch.float64, device=DEVICE)
    seen = torch.rand(batch, 12, device=DEVICE) < 0.7
    return {
        "audio": Stream(torch.randn(batch, 25, 5, device=DEVICE), rate=25, start=start),
        "video": Stream(torch.randn(batch, 12, 32, device=DEVICE), uneven, mask=seen),
    }


def query_times(start=0.0):
    return start + torch.tensor([0.9, 0.0, 0.33, 0.5, 0.7], dtype=torch.float64, device=DEVICE)


def close(actual, expected):
    assert_same({"fused": actual.detach()}, {"fused": expected.detach()})


def section_2(fusion, streams, times, query_mask):
    """The paper's fusion, with every row of every layer."""
    batch, count = query_mask.shape
    tokens = [fusion.inputs[f"of_{name}"](stream.features.double()) for name, stream in streams.items()]
    x = torch.cat([*tokens, fusion.query.expand(batch, count, -1)], 1)
    clock = torch.cat([t.expand(batch, -1) for t in [*(stream.times for stream in streams.values()), times]], 1)
    mask = torch.cat([*(stream.present for stream in streams.values()), query_mask], 1)
    for layer in fusion.layers:
        normed = layer.attention_norm(x)
        q, k, v = (
            part.unflatten(-1, (2, 16)).transpose(1, 2)
            for part in (layer.to_q(normed), *layer.to_kv(normed).chunk(2, -1))
        )
        options = {"slopes": fusion.slopes, "frequencies": rope_frequencies(16, 0.04), "window": fusion.window}
        x = x + layer.to_out(formula(q, k, v, clock, mask=mask, **options).transpose(1, 2).flatten(2))
        x = x + layer.ffn[2](torch.nn.functional.gelu(layer.ffn[0](layer.ffn_norm(x))))
    return fusion.norm(x[:, -count:]) * query_mask[..., None]


@settings(max_examples=6)
@given(seed=st.integers(0, 1 << 30), depth=st.integers(1, 3), window=st.sampled_from([None, (0.301, 0.001)]))
def test_output_and_gradients_follow_the_paper(backend, seed, depth, window):
    torch.manual_seed(seed)
    fusion = make_fusion(backend, depth=depth, window=window, learn_slopes=True)
    exact = copy.deepcopy(fusion).double()
    streams, query_mask = make_streams(), torch.rand(2, 5, device=DEVICE) < 0.8
    weights = torch.randn(2, 5, 32, device=DEVICE)
    results = []
    for module, fused in (
        (fusion, fusion(streams, query_times(), query_mask)),
        (exact, section_2(exact, streams, query_times(), query_mask)),
    ):
        (fused * weights).sum().backward()
        grads = {name: p.grad.double() for name, p in module.named_parameters() if "imu" not in name}
        results.append(grads | {"fused": fused.detach().double()})
    assert_same(*results, tolerance=1e-4)


def test_a_masked_stream_equals_one_left_out_and_gets_no_gradient(backend):
    fusion, streams = make_fusion(backend), make_streams()
    junk = torch.full((2, 7, 3), math.nan, device=DEVICE, requires_grad=True)
    imu = Stream(
        junk, torch.full((7,), math.nan, device=DEVICE), mask=torch.zeros(2, 1, dtype=torch.bool, device=DEVICE)
    )
    fused = fusion(streams | {"imu": imu}, query_times())
    close(fused, fusion(streams, query_times()))
    close(fused, fusion(streams | {"imu": None}, query_times()))
    close(fused, fusion(streams | {"imu": Stream(junk[:, :0], rate=10)}, query_times()))
    fused.square().sum().backward()
    assert not junk.grad.any()
    assert all(p.grad.isfinite().all() for p in fusion.parameters())


def test_with_every_stream_absent_the_output_is_finite_and_all_parameters_are_in_the_graph(backend):
    fusion = make_fusion(backend, learn_slopes=True)
    fused = fusion({}, query_times().expand(3, -1))
    assert fused.shape == (3, 5, 32)
    assert fused.isfinite().all()
    fused.sum().backward()
    assert [name for name, p in fusion.named_parameters() if p.grad is None] == []


def test_no_queries_give_an_empty_result(backend):
    assert make_fusion(backend)(make_streams(), query_times()[:0]).shape == (2, 0, 32)


def test_an_empty_stream_with_a_mask_beside_shared_clocks(backend):
    fusion, streams = make_fusion(backend), {"audio": make_streams()["audio"]}
    empty = Stream(torch.zeros(2, 0, 3), rate=1, mask=torch.zeros(2, 0, dtype=torch.bool)).to(DEVICE)
    close(fusion(streams | {"imu": empty}, query_times()), fusion(streams, query_times()))


def test_padding_batch_mates_and_order_change_nothing(backend):
    fusion, streams = make_fusion(backend), make_streams(batch=1)
    crowd = {}
    for name, stream in reversed(streams.items()):
        _, length, width = stream.features.shape
        features, times = torch.randn(3, 40, width, device=DEVICE), torch.rand(3, 40, device=DEVICE).double() * 9
        mask, places = torch.ones(3, 40, dtype=torch.bool, device=DEVICE), torch.randperm(40)[:length]
        features[1], times[1], mask[1] = math.nan, math.nan, False
        features[1, places], times[1, places], mask[1, places] = stream.features, stream.times, stream.present
        crowd[name] = Stream(features, times, mask=mask)
    padded = torch.cat((query_times().flip(0), query_times()[:2] * math.nan))
    fused = fusion(crowd, padded, padded.isfinite().expand(3, -1))
    close(fused[1, :5].flip(0), fusion(streams, query_times())[0])
    assert not fused[:, 5:].any()


def test_only_time_differences_matter(backend):
    fusion = make_fusion(backend, window=(0.2, 0))
    results = []
    for start in (0.0, 1.8e9):
        torch.manual_seed(1)
        results.append(fusion(make_streams(start=start), query_times(start)))
    close(*results)


def test_nanoseconds_in_int64_equal_seconds(backend):
    in_seconds = make_fusion(backend)
    in_nanoseconds = JointFusion.from_state_dict(in_seconds.state_dict(), time_unit=40_000_000, backend=backend)
    features, ticks = torch.randn(1, 9, 5, device=DEVICE), torch.randint(10**9, (9,), device=DEVICE)
    unix = ticks + 1_800_000_000 * 10**9
    close(
        in_nanoseconds({"audio": Stream(features, unix)}, unix[:4]),
        in_seconds({"audio": Stream(features, ticks.double() / 1e9)}, ticks[:4].double() / 1e9),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("learn", [False, True])
def test_half_precision_keeps_slopes_frequencies_and_times_exact(backend, dtype, learn):
    fusion = make_fusion(backend, learn_slopes=learn, slopes=[3.3, 0.123])
    streams, times = make_streams(start=70_000.0), query_times(70_000.0)
    expected, cast = fusion(streams, times), copy.deepcopy(fusion).to(dtype)
    assert torch.equal(cast.slopes, fusion.slopes)
    assert torch.equal(cast.frequencies, fusion.frequencies)
    with torch.autocast(DEVICE.type, dtype):
        mixed = fusion(streams, times)
    halved = cast({name: Stream(s.features.to(dtype), s.times, mask=s.mask) for name, s in streams.items()}, times)
    for fused in (mixed, halved):
        assert (fused - expected).norm() <= 2 * torch.finfo(dtype).eps * expected.norm()


def test_defaults_are_the_papers():
    fusion = JointFusion({"audio": 256, "video": 256}, time_unit=0.04)
    layer = 4 * (256 * 256 + 256) + 2 * 256 * 1024 + 1024 + 256 + 4 * 256
    assert sum(p.numel() for p in fusion.parameters()) == 4 * layer + 3 * 256 + 2 * 256  # types, query, final norm
    assert torch.equal(fusion.slopes.float(), alibi_slopes(4, 0.04))


def test_learned_slopes_are_stored_free_of_the_time_unit():
    for unit in (0.04, 40.0):
        stored = make_fusion(time_unit=unit, learn_slopes=True).state_dict()["log_slopes"]
        torch.testing.assert_close(stored.cpu(), torch.tensor([2.0**-4, 2.0**-8]).log())


def test_dropouts_act_in_training_only():
    fusion, streams = make_fusion(modality_dropout={"video": 1.0}), make_streams()
    in_training = fusion(streams, query_times())
    close(in_training, fusion.eval()({"audio": streams["audio"]}, query_times()))
    assert not torch.allclose(in_training, fusion(streams, query_times()), atol=1e-3)

    fusion = make_fusion(dropout=0.5, modality_dropout=ModalityDropout(0.0))
    assert not torch.equal(fusion(streams, query_times()), fusion(streams, query_times()))
    assert torch.equal(fusion.eval()(streams, query_times()), fusion(streams, query_times()))


def test_any_text_names_a_stream():
    names = ["left.camera", "keys", "training", "", "température"]
    fusion = JointFusion(dict.fromkeys(names, 2), time_unit=1, dim=8, depth=1)
    assert fusion({name: Stream(torch.ones(1, 3, 2), rate=1) for name in names}, torch.zeros(1)).shape == (1, 1, 8)


def test_a_module_built_on_the_meta_device_loads_and_runs():
    trained, streams = make_fusion(learn_slopes=True), make_streams()
    with torch.device("meta"):
        empty = JointFusion(WIDTHS, time_unit=0.04, dim=32, depth=2, heads=2, learn_slopes=True)
    empty.to_empty(device=DEVICE).load_state_dict(trained.state_dict())
    assert torch.equal(empty(streams, query_times()), trained(streams, query_times()))


def audio(batch=2, width=5, device="cpu", **clock):
    return Stream(torch.zeros(batch, 4, width, device=device), **clock or {"rate": 50})


@pytest.mark.parametrize(
    ("streams", "times", "message"),
    [
        ({"Audio": audio()}, torch.zeros(3), r"unknown stream \"Audio\".*\['audio', 'video', 'imu'\]"),
        ({"audio": torch.zeros(2, 4, 5)}, torch.zeros(3), 'stream "audio" must be a Stream, got Tensor'),
        ([audio()], torch.zeros(3), "streams must be a dict"),
        ({"audio": audio(width=6)}, torch.zeros(3), r'stream "audio" must have shape \[2, 4, 5\], got \[2, 4, 6\]'),
        ({"audio": audio(device="meta")}, torch.zeros(3), 'stream "audio" must be on cpu.*got meta'),
        ({"audio": audio(), "imu": audio(3, 3)}, torch.zeros(3), '"imu" has a batch of 3, but stream "audio" has 2'),
        ({"audio": audio()}, torch.zeros(5, 3), r"query_times must have shape \[2, 3\].*got \[5, 3\]"),
        ({"audio": audio()}, [0.0], r"query_times must be a tensor \[B, Q\] or \[Q\], got list"),
        ({"audio": audio()}, torch.zeros(3).half(), "query_times are torch.float16"),
        ({"audio": audio()}, torch.arange(3), '"audio" are torch.float64 but query_times are torch.int64'),
        ({"audio": audio()}, torch.tensor([900.0]), 'stream "audio" starts at the default of 0'),
        ({"audio": audio(times=torch.full((4,), math.nan))}, torch.zeros(3), 'stream "audio" must be finite'),
        ({"audio": audio(times=torch.full((4,), 1e5))}, torch.zeros(3), '"audio".*too large for torch.float32'),
        ({"audio": audio(rate=50, start=torch.full((2,), 1.8e9))}, torch.zeros(3), '"audio".*large for torch.float32'),
    ],
)
def test_wrong_input_is_named(streams, times, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_fusion().cpu()(streams, times)


def test_an_absent_stream_may_keep_the_default_start():
    absent = audio().masked(torch.zeros(2, 1, dtype=torch.bool))
    assert make_fusion().cpu()({"audio": absent}, torch.tensor([1.8e9], dtype=torch.float64)).isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_unit": 0}, "time_unit must be a finite number above 0, got 0"),
        ({"heads": 5}, "dim must be a multiple of heads, got dim=32 and heads=5"),
        ({"heads": 32}, "head dim must be even, got 1"),
        ({"depth": 0}, "depth must be a whole number above 0, got 0"),
        ({"dropout": 1.5}, "dropout must be a number from 0 to 1, got 1.5"),
        ({"modality_dropout": {"sound": 0.1}}, 'unknown stream "sound" in modality_dropout'),
        ({"modality_dropout": {"audio": 15}}, 'stream "audio" must be a number from 0 to 1, got 15'),
        ({"slopes": [1.0]}, r"slopes for 2 heads must have shape \[2\], got \[1\]"),
        ({"slopes": [1.0, 0.0], "learn_slopes": True}, "above 0 to be learned"),
        ({"window": (1,)}, "window must be two numbers"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make_fusion(**options)
