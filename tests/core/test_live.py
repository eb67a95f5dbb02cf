"""Live fusion equals offline fusion on the tokens that it accepts."""

import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DEVICE

from mmfuse import JointFusion, LiveFusion, Stream

WIDTHS = {"audio": 4, "video": 3, "imu": 2}


def make_fusion(time_unit=0.04, past=0.4, **options):
    options = {"dim": 32, "heads": 2, "depth": 3, "window": (past, 0)} | options
    return JointFusion(WIDTHS, time_unit=time_unit, **options).to(DEVICE).eval()


def chunk(name, *times):
    return {name: Stream(torch.randn(1, len(times), WIDTHS[name]), torch.tensor(times, dtype=torch.float64)).to(DEVICE)}


def at(*times):
    return torch.tensor(times, dtype=torch.float64, device=DEVICE)


def replay(fusion, recording, query_times, arrivals, max_delay):
    """Push each token and query at its step of arrival; return the live and the offline result."""
    live, results = LiveFusion(fusion, max_delay=max_delay), []
    with warnings.catch_warnings(action="ignore"):
        for step in range(max(int(steps.max()) for steps in arrivals.values()) + 1):
            now = {name: arrivals[name] == step for name in arrivals}
            chunks = {
                n: Stream(s.features[:, now[n]], s.times[now[n]], mask=s.mask[:, now[n]]) for n, s in recording.items()
            }
            results.append(live.push(chunks, query_times[now["queries"]]))
    results.append(live.flush())
    accepted = {}
    for name, stream in recording.items():
        late = torch.cat([stream.times[:0].cpu(), *(result.late[name] for result in results if name in result.late)])
        accepted[name] = stream.masked(~torch.isin(stream.times, late.to(DEVICE))[None])
    answered = torch.cat([result.times.to(query_times) for result in results])
    assert torch.equal(answered, query_times)
    return torch.cat([result.fused for result in results], 1), fusion(accepted, answered), accepted


def record(clock, seconds, delay):
    ticks = {"audio": torch.arange(50 * seconds) * 20, "video": torch.arange(25 * seconds) * 40}
    ticks["imu"] = torch.randperm(1000 * seconds)[: 12 * seconds]
    recording = {}
    for name, tick in ticks.items():
        mask = torch.rand(1, len(tick)) < 0.9
        features = torch.randn(1, len(tick), WIDTHS[name]).where(mask[..., None], math.nan)
        recording[name] = Stream(features, clock(tick), mask=mask).to(DEVICE)
    arrivals = {name: (tick + torch.randint(delay + 1, tick.shape)) // 170 for name, tick in ticks.items()}
    return recording, clock(ticks["video"]).to(DEVICE), arrivals | {"queries": ticks["video"] // 400}


CLOCKS = {
    "seconds": (lambda ms: ms.double() / 1000, 1),
    "unix": (lambda ms: ms.double() / 1000 + 1.8e9, 1),
    "float32": (lambda ms: ms / 1000 + 4000, 1),
    "nanoseconds": (lambda ms: ms * 10**6 + 1_800_000_000 * 10**9, 10**9),
}


@settings(max_examples=4)
@given(seed=st.integers(0, 1 << 30), delay=st.sampled_from([600, 0, 100]), wait=st.sampled_from([0.1, 0, math.inf]))
@pytest.mark.parametrize("clock", CLOCKS)
def test_live_equals_offline_on_the_accepted_tokens(clock, seed, delay, wait):
    torch.manual_seed(seed)
    to_time, second = CLOCKS[clock]
    fusion = make_fusion(0.04 * second, 0.4 * second)
    live, offline, _ = replay(fusion, *record(to_time, 3, delay), max_delay=wait * second)
    torch.testing.assert_close(live, offline, atol=2e-5, rtol=0)


def test_on_every_back_end_and_nothing_is_lost_when_streams_come_in_order(backend):
    recording, query_times, arrivals = record(CLOCKS["seconds"][0], 1, delay=0)
    arrivals = {name: steps // 2 for name, steps in arrivals.items()}
    live, offline, accepted = replay(make_fusion(depth=2, backend=backend), recording, query_times, arrivals, math.inf)
    torch.testing.assert_close(live, offline, atol=2e-5, rtol=0)
    assert all(torch.equal(accepted[name].mask, recording[name].mask) for name in recording)


def test_a_query_waits_for_the_slowest_stream_or_for_max_delay():
    live = LiveFusion(make_fusion(), max_delay=1.0)
    assert live.push(chunk("audio", 0.5) | chunk("video", 0.3), at(0.1, 0.2, 0.4, 0.6, 0.9)).times.tolist() == []
    assert live.push(chunk("imu", 0.1)).times.tolist() == [0.1]
    assert live.push({}, reached={"imu": 5.0}).times.tolist() == [0.2]
    assert live.push(chunk("audio", 1.45)).times.tolist() == [0.4]
    assert live.push({}, now=1.7).times.tolist() == [0.6]
    assert live.flush().times.tolist() == [0.9]
    assert live.flush().fused.shape == (1, 0, 32)


def test_what_is_told_before_the_first_token_is_not_forgotten():
    live = LiveFusion(make_fusion(), max_delay=math.inf)
    live.push({}, reached={"imu": math.inf, "video": 7.0})
    assert live.push(chunk("audio", 9.0), at(6.0, 8.0)).times.tolist() == [6.0]


def test_with_now_one_wrong_timestamp_does_not_end_the_waiting():
    live = LiveFusion(make_fusion(), max_delay=0.5)
    assert live.push(chunk("audio", 1e6), at(0.1), now=at(0.2)).times.tolist() == []
    assert live.push({}, now=0.7).times.tolist() == [0.1]


def test_joined_results_keep_nanoseconds_exact():
    live, time = LiveFusion(make_fusion(4e7, 4e8), max_delay=0), torch.tensor([18 * 10**17 + 1], device=DEVICE)
    results = [live.push({}), live.push({}, time), live.flush()]
    assert torch.cat([result.times for result in results]).tolist() == time.tolist()


def test_late_input_is_reported():
    live = LiveFusion(make_fusion(), max_delay=0)
    live.push(chunk("audio", 1.0), at(0.5))
    with pytest.warns(UserWarning, match="too late"):
        result = live.push(chunk("video", 0.4, 0.5, 0.6), at(0.3, 0.7))
    assert {name: times.tolist() for name, times in result.late.items()} == {"video": [0.4, 0.5]}
    assert (result.late_queries.tolist(), result.times.tolist()) == ([0.3], [0.7])


def test_the_state_is_as_small_after_an_hour_as_after_a_minute():
    live, sizes = LiveFusion(make_fusion(time_unit=1, past=10, depth=2), max_delay=3), []
    for start in range(0, 3600, 20):
        live.push({"audio": Stream(torch.randn(1, 40, 4), rate=2, start=start).to(DEVICE)}, at(start, start + 10))
        leaves = torch.utils._pytree.tree_leaves(vars(live))
        sizes.append(sum(x.untyped_storage().nbytes() for x in leaves if isinstance(x, torch.Tensor)))
    assert 0 < sizes[2] == sizes[-1]


def test_a_refused_push_changes_nothing():
    fusion, good = make_fusion(), chunk("audio", 0.0, 0.1)
    live = LiveFusion(fusion, max_delay=0)
    for bad, options, message in [
        (chunk("video", math.nan), {}, '"video" must be finite'),
        ({}, {"now": math.nan}, "now must be a time"),
        ({}, {"reached": {"sound": 1}}, 'unknown stream "sound" in reached'),
    ]:
        with pytest.raises(ValueError, match=message):
            live.push(good | bad, at(0.1), **options)
    torch.testing.assert_close(live.push(good, at(0.1)).fused, fusion(good, at(0.1)))
    with pytest.raises(ValueError, match="integer and float"):
        live.push({}, at(5).long())
    with pytest.raises(ValueError, match="a batch of 1"):
        live.push({"imu": Stream(torch.zeros(2, 1, 2), rate=1).to(DEVICE)})


@pytest.mark.parametrize("window", [None, (1.0, 0.1), (math.inf, 0)])
def test_a_module_that_looks_ahead_or_never_forgets_is_refused(window):
    with pytest.raises(ValueError, match=r"window=\(past, 0\)"):
        LiveFusion(make_fusion(window=window), max_delay=1)


def test_training_mode_is_refused():
    with pytest.raises(ValueError, match="eval mode"):
        LiveFusion(make_fusion().train(), max_delay=1).push({})
