"""Query features, queries that only read, timeless streams and one result for each sample."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DEVICE, assert_same

from mmfuse import JointFusion, Stream, apply_rope, attention_shares, collate

WIDTHS = {"vitals": 3, "note": 5, "labs": 16}


def make_fusion(**options):
    options = {"time_unit": 0.1, "dim": 16, "depth": 2, "heads": 2, "query_dim": 4} | options
    return JointFusion(WIDTHS, **options).to(DEVICE)


def make_streams(batch=3, share=0.7):
    def stream(length, width, **clock):
        mask = None if share == 1 else torch.rand(batch, length) < share
        return Stream(torch.randn(batch, length, width), mask=mask, **clock).to(DEVICE)

    times = torch.rand(batch, 7).double()
    return {"vitals": stream(10, 3, rate=10), "note": stream(2, 5, timeless=True), "labs": stream(7, 16, times=times)}


def by_the_book(fusion, streams, times, query_mask, asked):
    """Every score in one matrix, with the rules of who sees whom spelled out. Also each query's attention by stream."""
    batch, count = query_mask.shape
    names = [name for name, stream in streams.items() for _ in range(stream.features.shape[1])] + ["query"] * count
    tokens = [fusion.inputs[f"of_{name}"](stream.features.double()) for name, stream in streams.items()]
    x = torch.cat([*tokens, fusion.query + fusion.query_input(asked.double())], 1)
    zeros = x.new_zeros(batch, len(names))
    clocks = [zeros[:, : s.features.shape[1]] if s.timeless else s.times.expand(batch, -1) for s in streams.values()]
    t = torch.cat([*clocks, zeros[:, :count] if times is None else times.expand(batch, -1)], 1)
    present = torch.cat([*(stream.present for stream in streams.values()), query_mask], 1)
    query, timeless = (torch.tensor([name == kind for name in names], device=DEVICE) for kind in ("query", "note"))

    plain = timeless[None, :] | (query[:, None] & (times is None))
    seen = present[:, None] & (timeless[None, :] | ~timeless[:, None])
    if times is None or not fusion.joint_queries:
        seen = seen & ~query
    ahead = t[:, None] - t[:, :, None]
    if fusion.window is not None:
        seen = seen & (plain | ((ahead >= -fusion.window[0]) & (ahead <= fusion.window[1])))
    alive, found = seen.any(-1)[:, None, :, None], []
    for layer in fusion.layers:
        normed = layer.attention_norm(x)
        parts = (layer.to_q(normed), *layer.to_kv(normed).chunk(2, -1))
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in parts)
        turned = apply_rope(q, t, fusion.frequencies) @ apply_rope(k, t, fusion.frequencies).mT / math.sqrt(8)
        timed = turned - fusion.slopes[:, None, None] * ahead.abs()[:, None]
        scores = torch.where(plain, q @ k.mT / math.sqrt(8), timed).masked_fill(~seen[:, None] & alive, -math.inf)
        found.append(scores.softmax(-1) * alive)
        x = x + layer.to_out((found[-1] @ v).transpose(1, 2).flatten(2))
        x = x + layer.ffn(layer.ffn_norm(x))
    weights = torch.stack(found).mean((0, 2))[:, -count:] * query_mask[..., None]
    shares = {kind: weights[..., [name == kind for name in names]].sum(-1) for kind in [*streams, "query"]}
    return fusion.norm(x[:, -count:]) * query_mask[..., None], shares


@settings(max_examples=4)
@given(seed=st.integers(0, 1 << 30), share=st.sampled_from([0.5, 1, 0.1]), causal=st.booleans(), note=st.booleans())
@pytest.mark.parametrize("queries", ["joint", "readers", "without times"])
def test_output_gradients_and_shares_follow_the_rules(backend, queries, seed, share, causal, note):
    torch.manual_seed(seed)
    options = {"joint_queries": queries != "readers", "window": (0.351, 0) if causal else None, "learn_slopes": True}
    fusion, streams = make_fusion(backend=backend, **options), make_streams(2, share)
    streams = streams if not note else {name: streams[name] for name in ("labs", "vitals")}
    times = None if queries == "without times" else torch.rand(4, device=DEVICE).double()
    mask, asked = torch.rand(2, 4, device=DEVICE) < share + 0.3, torch.randn(2, 4, 4, device=DEVICE)
    exact, weights = copy.deepcopy(fusion).double(), torch.randn(2, 4, 16, device=DEVICE)
    dirty = asked.where(mask[..., None], math.nan)

    shares = attention_shares(fusion, streams, times, mask, query_features=dirty)
    ours = fusion(streams, times, mask, query_features=dirty), shares.streams | {"query": shares.queries}
    results = []
    for module, (fused, shares) in ((fusion, ours), (exact, by_the_book(exact, streams, times, mask, asked))):
        grads = torch.autograd.grad(
            (fused * weights).sum(), list(module.parameters()), materialize_grads=module is exact
        )
        found = dict(zip(dict(module.named_parameters()), grads, strict=True)) | {"fused": fused} | shares
        results.append({name: x.detach().double() for name, x in found.items()})
    assert_same(*results, tolerance=1e-4)


def test_an_answer_that_only_reads_does_not_depend_on_what_else_is_asked():
    streams, times, asked = make_streams(), torch.rand(6, device=DEVICE), torch.randn(3, 6, 4, device=DEVICE)
    for joint in (False, True):
        fusion = make_fusion(joint_queries=joint)
        alone = fusion(streams, times[:1], query_features=asked[:, :1])
        assert torch.allclose(fusion(streams, times, query_features=asked)[:, :1], alone, atol=1e-5) != joint


def test_one_result_for_each_sample_hears_the_start_of_a_long_recording():
    fusion, features = make_fusion(query_dim=None), torch.randn(2, 9, 3, device=DEVICE)
    times = torch.tensor([0, 0.1, 0.2, 3000, 3000.1, 3000.2, 9000, 9000.1, 9000.2], device=DEVICE).double()
    features.requires_grad_()
    fused = fusion({"vitals": Stream(features, times)})
    assert fused.shape == (2, 16)
    fused[:, 0].sum().backward()
    heard = features.grad.norm(dim=(0, 2))
    assert heard.min() > heard.max() / 20


def test_features_for_a_whole_sample_go_to_each_of_its_queries():
    fusion, streams, asked = make_fusion(), make_streams(), torch.randn(3, 4, device=DEVICE)
    times = torch.rand(5, device=DEVICE)
    each = fusion(streams, times, query_features=asked[:, None].expand(3, 5, 4))
    assert torch.equal(fusion(streams, times, query_features=asked), each)
    assert torch.equal(fusion(streams, query_features=asked), fusion(streams, query_features=asked[:, None])[:, 0])


def test_timeless_streams_alone_and_nothing_at_all():
    fusion, note = make_fusion(query_dim=None, learn_slopes=True, depth=1), make_streams()["note"]
    for streams in ({"note": note}, {"note": note.masked(torch.zeros(3, 1, dtype=torch.bool))}):
        fused = fusion(streams)
        assert fused.shape == (3, 16) and fused.isfinite().all()
        torch.autograd.grad(fused.sum(), list(fusion.parameters()))  # it raises if one is not in the graph


@pytest.mark.parametrize("shape", [(-1, 4), (1, -1, 4), (4,), (1, 4)])
def test_collated_samples_fuse_as_they_do_alone(shape):
    fusion, samples = make_fusion(joint_queries=False).cpu(), []
    for count, left_out in ((3, "note"), (1, "labs"), (4, None)):
        streams = {name: stream.to("cpu") for name, stream in make_streams(1).items() if name != left_out}
        asked = torch.randn([count if size == -1 else size for size in shape])
        samples.append({"streams": streams, "query_times": torch.rand(count), "query_features": asked})
    batch = collate(samples)
    for row, mask, sample in zip(fusion(**batch), batch["query_mask"], samples, strict=True):
        asked = sample["query_features"].view(1, -1, 4)
        torch.testing.assert_close(row[mask], fusion(**sample | {"query_features": asked})[0])


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {}, "query_dim=4, so it needs query_features"),
        ({"query_dim": None}, {"query_features": torch.ones(3, 4)}, "need a module with query_dim"),
        ({}, {"query_features": torch.ones(3, 6, 4)}, r"query_features must have shape \[3, 5, 4\] or"),
        ({}, {"query_features": torch.ones(3, 4).long()}, "must be a floating-point tensor, got torch.int64"),
    ],
)
def test_wrong_query_features_are_named(options, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_fusion(**options)(make_streams(), torch.zeros(5, device=DEVICE), **arguments)


def test_per_sample_gradients_with_vmap_when_samples_have_their_own_times():
    fusion = make_fusion(backend="reference", window=(0.5, 0), learn_slopes=True)
    streams, times, asked = make_streams(), torch.rand(3, 5, device=DEVICE).double(), torch.randn(3, 4, device=DEVICE)

    def loss(weights, *sample):
        streams, times, asked = torch.utils._pytree.tree_map(lambda x: x[None], sample)
        return torch.func.functional_call(fusion, weights, (streams, times), {"query_features": asked}).sin().sum()

    weights = dict(fusion.named_parameters())
    by_sample = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0))
    found = by_sample(weights, streams, times, asked)
    for index in range(3):
        sample = torch.utils._pytree.tree_map(lambda x, index=index: x[index], (streams, times, asked))
        expected = torch.autograd.grad(loss(weights, *sample), list(weights.values()))
        assert_same({name: x[index].detach() for name, x in found.items()}, dict(zip(weights, expected, strict=True)))
    with pytest.raises(ValueError, match="query_times must be finite"):
        by_sample(weights, streams, times * math.nan, asked)


def test_queries_without_times_are_padded_and_a_batch_without_streams_keeps_its_size():
    fusion = JointFusion({"a": 3}, time_unit=1, dim=16, depth=1, query_dim=2)
    samples = [
        {"streams": {"a": Stream(torch.randn(1, 4, 3), rate=1)}, "query_features": torch.randn(count, 2)}
        for count in (2, 3)
    ]
    fused, first = fusion(**collate(samples)), samples[0]
    torch.testing.assert_close(fused[:1, :2], fusion(first["streams"], query_features=first["query_features"][None]))
    assert not fused[0, 2].any()
    assert JointFusion({"a": 3}, time_unit=1, dim=16)(**collate([{"streams": {}}] * 3)).shape == (3, 16)
