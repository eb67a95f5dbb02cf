"""Streams in data loaders, on devices and in pytrees."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from mmfuse import JointFusion, Stream, collate


def make_sample(kinds, start=1.8e9):
    streams = {}
    for name, kind in zip("ab", kinds, strict=True):
        length = int(torch.randint(6, ()))
        features, mask = torch.randn(1, length, 3), torch.rand(1, length) < 0.8
        if kind != "left out":
            streams[name] = {
                "none": None,
                "rate": Stream(features, rate=10, start=start),
                "other rate": Stream(features, rate=7, start=start + 0.1, mask=mask),
                "tensor start": Stream(features, rate=10, start=torch.tensor([start + 0.2], dtype=torch.float64)),
                "times": Stream(features, start + torch.rand(length).double(), mask=mask[:, :1] if length else None),
            }[kind]
    count = int(torch.randint(1, 5, ()))
    times = start + torch.rand(count).double()
    return {"streams": streams, "query_times": times, "labels": torch.ones(count), "clip": 7}


KINDS = st.sampled_from(["rate", "other rate", "tensor start", "times", "none", "left out"])


@given(seed=st.integers(0, 1 << 30), kinds=st.lists(st.tuples(KINDS, KINDS), min_size=1, max_size=4))
def test_a_collated_sample_fuses_as_it_does_alone(seed, kinds):
    torch.manual_seed(seed)
    fusion = JointFusion({"a": 3, "b": 3}, time_unit=0.1, dim=16, depth=2)
    samples = [make_sample(pair) for pair in kinds]
    batch = collate(samples)
    fused = fusion(batch["streams"], batch["query_times"], batch["query_mask"])
    for row, mask, sample in zip(fused, batch["query_mask"], samples, strict=True):
        torch.testing.assert_close(row[mask], fusion(sample["streams"], sample["query_times"])[0])
    assert torch.equal(batch["labels"], batch["query_mask"].float())
    assert batch["clip"].tolist() == [7] * len(samples)


def test_as_a_collate_fn_with_workers_and_tuples():
    samples = [({"imu": Stream(torch.ones(1, n, 2), rate=5)} if n else {}, n) for n in (2, 0, 1)]
    loader = DataLoader(samples, 3, collate_fn=collate, num_workers=1, pin_memory=torch.cuda.is_available())
    ((streams, labels),) = loader
    assert streams["imu"].mask.tolist() == [[True, True], [False, False], [True, False]]
    assert (streams["imu"].times.tolist(), labels.tolist()) == ([0, 0.2], [2, 0, 1])
    assert streams["imu"].features.is_pinned() == torch.cuda.is_available()


def test_a_label_for_the_whole_clip_is_never_taken_for_one_per_query():
    samples = [{"query_times": torch.zeros(n), "label": torch.ones(3)} for n in (3, 2)]
    assert collate(samples)["label"].tolist() == [[1, 1, 1], [1, 1, 1]]


def test_numpy_labels_for_each_query_are_padded():
    samples = [{"query_times": torch.zeros(n), "labels": np.ones(n)} for n in (2, 1)]
    assert collate(samples)["labels"].tolist() == [[1, 1], [1, 0]]


def test_integer_labels_are_padded_with_what_losses_ignore():
    samples = [{"query_times": torch.zeros(n), "labels": np.ones(n, int), "seen": torch.ones(n) > 0} for n in (2, 1)]
    batch = collate(samples)
    assert (batch["labels"].tolist(), batch["seen"].tolist()) == ([[1, 1], [1, -100]], [[True, True], [True, False]])


def test_a_batch_is_saved_copied_and_sent_by_workers_as_any_tensors_are(tmp_path):
    samples = [make_sample(("times", "rate")) for _ in range(2)]
    batch = collate(samples)
    torch.save(batch, tmp_path / "batch.pt")
    (sent,) = DataLoader(samples, 2, collate_fn=collate, num_workers=1)
    for other in (torch.load(tmp_path / "batch.pt", weights_only=True), copy.deepcopy(batch), sent):
        torch.testing.assert_close(pytree.tree_leaves(other), pytree.tree_leaves(batch), atol=0, rtol=0)
        assert other["query_times"].to(torch.bfloat16).dtype == torch.float64
    assert batch["query_mask"].to(torch.float16).dtype == torch.float16


@pytest.mark.parametrize(
    ("clocks", "message"),
    [
        ([{"rate": 50}, {"rate": 50, "start": 1.7e9}], "starts at the default of 0"),
        ([{"rate": rate, "start": torch.tensor(1.7e9)} for rate in (50, 49)], r"too large for torch\.float32"),
    ],
)
def test_a_lost_clock_is_still_noticed_in_a_batch(clocks, message):
    streams = collate([{"a": Stream(torch.ones(1, 2, 1), **clock)} for clock in clocks])
    with pytest.raises(ValueError, match=message):
        JointFusion({"a": 1}, time_unit=0.04, dim=8)(streams, torch.tensor([1.7e9], dtype=torch.float64))


def one(times=None, width=1, batch=1):
    return {"x": Stream(torch.ones(batch, 2, width), torch.zeros(2).double() if times is None else times)}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([one(), one(width=2)], r"features of sample\['x'\] must have one dtype and width.*\['L', 1\].*\['L', 2\]"),
        ([one(torch.zeros(2)), one()], r"times of sample\['x'\].*torch.float32.*torch.float64"),
        ([one(torch.arange(2)), one()], r"times of sample\['x'\].*torch.float64.*torch.int64"),
        ([one(batch=2)], r"sample\['x'\] must be a Stream with a batch of 1"),
        ([{"y": 1}, {}], r"sample\['y'\] is missing from some samples"),
        ([(torch.ones(1),), (torch.ones(2),)], r"sample\[0\] has the shapes \[\(1,\), \(2,\)\]"),
        ([], "at least one sample"),
    ],
)
def test_samples_that_do_not_fit_are_named(samples, message):
    with pytest.raises(ValueError, match=message):
        collate(samples)


def test_to_casts_features_and_never_times():
    stream = Stream(torch.ones(1, 2, 1), torch.tensor([1.8e9, 1.8e9 + 1e-3], dtype=torch.float64))
    stream = stream.masked(torch.tensor([[True, False]]))
    cast = stream.to(torch.bfloat16)
    assert (cast.features.dtype, cast.mask.dtype) == (torch.bfloat16, torch.bool)
    assert torch.equal(cast.times, stream.times)
    moved = stream.to("meta", non_blocking=True)
    assert moved.features.is_meta and moved.times.is_meta and moved.mask.is_meta
    assert stream.features.dtype == torch.float32


def test_pin_memory_pins_every_tensor(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    stream = Stream(torch.ones(1, 2, 1), rate=5, start=torch.zeros(1), mask=torch.ones(1, 1, dtype=torch.bool))
    assert [leaf.is_meta for leaf in pytree.tree_leaves(stream.pin_memory())] == [True] * 3


def test_a_stream_is_a_pytree_node():
    streams = {"a": Stream(torch.ones(3, 2, 1), rate=5, start=1.5), "b": Stream(torch.ones(3, 2, 1), torch.rand(3, 2))}
    first = pytree.tree_map(lambda tensor: tensor[:1], streams)
    assert first["a"].times.tolist() == [1.5, 1.7]
    assert torch.equal(first["b"].times, streams["b"].times[:1])
    assert len(pytree.tree_leaves(streams)) == 3


def test_a_batch_is_saved_and_copied_with_its_exact_times(tmp_path):
    times = torch.arange(3).double()
    batch = collate([{"streams": {"a": Stream(torch.ones(1, 3, 2), times)}, "query_times": times}])
    torch.save(batch, tmp_path / "batch.pt")
    for other in (torch.load(tmp_path / "batch.pt", weights_only=True), copy.deepcopy(batch)):
        torch.testing.assert_close(other["query_times"].to("cpu").to(torch.bfloat16), times[None], rtol=0, atol=0)
