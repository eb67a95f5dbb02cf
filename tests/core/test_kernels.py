"""What only the Triton kernels could get wrong."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DEVICE, assert_exact, assert_same, formula, make_inputs, run
from torch.utils._python_dispatch import TorchDispatchMode

from mmfuse import JointFusion, ModalityDropout, Stream, joint_attention, prepare_attention, rope_frequencies
from mmfuse.backends.triton import tiles
from mmfuse.clock import Stamps, align
from mmfuse.timing import rope_table

pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.mark.parametrize(
    "setting",
    [
        "--cards 80 86 90 --dtypes bfloat16 --dims 64 --variants layer",
        "--cards 80 --dtypes float32 --dims 16 --variants bare",
        "--cards 86 --dtypes float32 --dims 128 --variants op",
        "--cards 90 --dtypes float16 --dims 48 --variants packed-everything",
    ],
)
def test_kernels_compile_once_fit_the_card_and_do_not_spill(setting):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compile_kernels", *setting.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "key_gradients" in done.stdout


TILINGS = {tiling for table in tiles.TABLES.values() for tiling in table.values()}


def test_tiles_divide_the_padding():
    for tiling in TILINGS:
        assert all(128 % size == 0 for kernel in tiling for size in (kernel.rows, kernel.columns))


@pytest.mark.parametrize("sizes", [((128, 64), (64, 64), (64, 32)), ((32, 16), (16, 16), (128, 16))])
def test_tile_sizes_do_not_change_the_result(sizes, monkeypatch):
    tiling = tiles.Tiling(*(tiles.Tiles(rows, columns, 4, 2) for rows, columns in sizes))
    for table in tiles.TABLES.values():
        monkeypatch.setitem(table, (4, 32), tiling)
    inputs = make_inputs(1, 1, 330, count=200, seconds=40)
    assert_exact(inputs | {"mask": torch.rand(1, 330) < 0.9, "window": (20, 3)}, "triton")


class TorchCalls(TorchDispatchMode):
    """Names every call that reaches torch's dispatcher, those within the kernels' operators included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mmfuse":
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        if operator is not torch.ops.aten.detach.default:  # how autograd saves an output while it is being watched
            self.names.append(str(operator))
        return operator(*args, **kwargs or {})


def calls_beside_launches(function, monkeypatch):
    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None)
    with TorchCalls() as calls:
        function()
    return calls.names


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("clock", [torch.float64, torch.float32, torch.int64])
def test_a_plain_call_makes_at_most_12_torch_calls(clock, masked, monkeypatch):
    # Meta tensors stand in for a GPU's. Slopes and frequencies are copied there, which counts.
    monkeypatch.setattr("mmfuse.backends.resolve_backend", lambda backend, **_: "triton")
    monkeypatch.setattr("mmfuse.prepared.compute_dtype", lambda x: x.dtype)
    inputs = (
        make_inputs() | {"times": torch.arange(70).to(clock)} | ({"mask": torch.rand(2, 70) < 0.8} if masked else {})
    )
    inputs |= {name: x.to("meta") for name, x in inputs.items() if name not in ("slopes", "frequencies")}
    inputs["q"].requires_grad_()
    names = calls_beside_launches(lambda: joint_attention(**inputs), monkeypatch)
    assert "aten.sort.stable" in names and len(names) <= 12, names


@pytest.mark.parametrize("packed", [False, True])
def test_a_prepared_call_makes_at_most_4_torch_calls(packed, monkeypatch):
    inputs = make_inputs(1, count=30) | {"mask": torch.rand(1, 70) < 0.8}
    if packed:
        inputs |= {"offsets": torch.tensor([0, 9, 70]), "query_offsets": torch.tensor([0, 20, 30])}
    inputs = {name: x.to(DEVICE) for name, x in inputs.items()}
    q, k, v = inputs.pop("q").requires_grad_(), inputs.pop("k")[:, :1], inputs.pop("v")[:, :1]
    attend = prepare_attention(**inputs, window=(1, 0), backend="triton")
    names = calls_beside_launches(lambda: attend(q, k, v, return_lse=True), monkeypatch)
    assert 0 < len(names) <= 4, names


@given(
    clock=st.sampled_from([(torch.float64, 1.8e9), (torch.float32, -50), (torch.int64, 18 * 10**17), (torch.int32, 7)]),
    count=st.sampled_from([70, 1, 2100]),
    rows=st.sampled_from([(2,), (1,), ()]),
    mask_columns=st.sampled_from([None, "all", 1]),
)
def test_the_kernels_make_the_timeline_that_torch_makes(clock, count, rows, mask_columns):
    (dtype, origin), frequencies = clock, rope_frequencies(6, 0.04).to(DEVICE)
    times = ((torch.rand(*rows, 2 * count, device=DEVICE).double() * 18_000).to(dtype) + origin)[..., ::2]
    mask = mask_columns and torch.rand(2, count if mask_columns == "all" else 1, device=DEVICE) < 0.7
    if mask is not None and rows == (2,):
        times = times.where(mask, math.nan if dtype.is_floating_point else torch.iinfo(dtype).min)
    found, order, lengths, *table, valid = torch.ops.mmfuse.triton_timeline(
        times, mask, frequencies.float(), frequencies
    )
    expected = align([Stamps("times", times, mask, dtype)], 25.0)[0][0].sort(stable=True)
    assert valid and torch.equal(found, expected.values) and torch.equal(order, expected.indices)
    assert lengths is None if mask is None else torch.equal(lengths, found.isfinite().sum(1))
    wanted = rope_table(found.nan_to_num(posinf=0.0), frequencies, torch.float64, DEVICE)
    torch.testing.assert_close([x.double() for x in table], wanted, atol=3.1e-8, rtol=0)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assertion ends the process's use of the GPU")
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("times", torch.tensor(math.nan).double(), "times must be finite"),
        ("times", torch.tensor(-math.inf).double(), "times must be finite"),
        ("times", torch.tensor(21_000.0), "too large for torch.float32"),
        ("times", torch.tensor(-(2**63)), "NaT"),
        ("slopes", torch.tensor(math.nan), "slopes and frequencies must be finite"),
        ("frequencies", torch.tensor(math.inf), "slopes and frequencies must be finite"),
    ],
)
def test_the_kernels_notice_one_bad_time_or_rate(name, value, message):
    inputs = make_inputs()
    inputs[name] = inputs[name].to(value.dtype)
    inputs[name].view(-1)[-1] = value
    with pytest.raises(ValueError, match=message):
        joint_attention(**inputs, backend="triton")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(axis):
    # The storage is 4 GB of address space, of which a CPU touches only the pages in use.
    inputs = make_inputs(3, 3, 3) | {"slopes": None}
    strides = [144, 48, 16, 1]
    strides[axis] = (1 << 30) + 512
    storage = torch.empty((1 << 31) + 4096, dtype=torch.float16, device=DEVICE)
    spread = {
        name: storage.as_strided((3, 3, 3, 16), strides, 1024 * index).copy_(inputs[name])
        for index, name in enumerate("qkv")
    }
    expected = run(joint_attention, inputs, torch.float16, backend="triton")
    assert_same(run(joint_attention, inputs | spread, torch.float16, backend="triton"), expected, tolerance=0)


@needs_gpu
def test_a_batch_beyond_the_grids_second_axis():
    inputs = make_inputs(66_000, 1, 3)
    assert_same(run(joint_attention, inputs, backend="triton"), run(formula, inputs, torch.float64), 1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current():
    inputs = {name: x.to("cuda:1") for name, x in make_inputs().items()}
    assert_same({"out": joint_attention(**inputs)}, {"out": formula(**inputs)})


def test_the_forward_pass_never_reads_a_value_on_the_host(monkeypatch):
    # Meta tensors have no values, so anything that would wait for a GPU raises.
    monkeypatch.setattr("mmfuse.backends.resolve_backend", lambda backend, **_: "triton")
    monkeypatch.setattr("mmfuse.fusion.compute_dtype", lambda x: x.dtype)
    dropout = ModalityDropout(0.2, keep_one=True)
    fusion = JointFusion({"a": 8, "b": 8}, time_unit=0.04, modality_dropout=dropout, learn_slopes=True, window=(2, 1))
    times, features = torch.rand(2, 300, device="meta").double(), torch.randn(2, 300, 8, device="meta")
    fused = fusion.to("meta")({"a": Stream(features, rate=50), "b": Stream(features, times, mask=times > 1)}, times)
    fused.sum().backward()
    assert all(p.grad.shape == p.shape for p in fusion.parameters())


@needs_gpu
def test_a_step_never_waits_for_the_gpu_and_replays_as_a_graph():
    fusion = JointFusion(
        {"a": 8, "b": 8}, time_unit=0.04, modality_dropout=0.2, learn_slopes=True, window=(2, 1)
    ).cuda()
    times = torch.rand(2, 300, device="cuda").double() * 6
    features = torch.randn(2, 300, 8, device="cuda")
    streams = {"a": Stream(features, rate=50), "b": Stream(features, times, mask=times > 1)}
    fusion(streams, times).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        fusion(streams, times).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            replayed = fusion.eval()(streams, times)
        features.normal_()
        graph.replay()
        torch.testing.assert_close(replayed, fusion(streams, times))


def test_real_audio_and_video_fuse_as_in_the_reference(data_dir):
    av = pytest.importorskip("av")
    whisper = pytest.importorskip("transformers").WhisperFeatureExtractor()
    from mmfuse_asd.video import read_audio

    path = data_dir / "grid/s2/swwp2s.mp4"
    log_mel = whisper(read_audio(path), sampling_rate=16000, padding=False, return_tensors="pt").input_features.mT
    with av.open(path) as container:
        frames = [
            (frame.time, frame.to_ndarray(width=16, height=16, format="gray")) for frame in container.decode(video=0)
        ]
    times = torch.tensor([time for time, _ in frames], dtype=torch.float64)
    pictures = torch.stack([torch.from_numpy(picture).flatten() / 255 for _, picture in frames])[None]
    assert (round(log_mel.shape[1], -2), len(times)) == (300, 75)

    results = []
    for backend, dtype in (("triton", torch.float32), ("reference", torch.float64)):
        torch.manual_seed(0)
        options = {"dim": 64, "heads": 2, "depth": 2, "learn_slopes": True, "backend": backend}
        fusion = JointFusion({"audio": 80, "video": 256}, time_unit=0.04, **options).to(DEVICE, dtype)
        inputs = {name: x.to(DEVICE, dtype).requires_grad_() for name, x in (("audio", log_mel), ("video", pictures))}
        streams = {"audio": Stream(inputs["audio"], rate=100), "video": Stream(inputs["video"], times.to(DEVICE))}
        fused = fusion(streams, times.to(DEVICE))
        leaves = inputs | dict(fusion.named_parameters())
        grads = torch.autograd.grad(fused.sin().sum(), list(leaves.values()))
        results.append({name: x.detach().double() for name, x in zip(["fused", *leaves], [fused, *grads], strict=True)})
    assert_same(*results)
