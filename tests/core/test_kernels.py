"""What only the Triton kernels could get wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import DEVICE, assert_exact, assert_same, formula, make_inputs, run

from mmfuse import JointFusion, ModalityDropout, Stream, joint_attention
from mmfuse.backends.triton import tiles

pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.mark.parametrize(
    "setting",
    [
        "--cards 80 86 90 --dtypes bfloat16 --dims 64 --variants layer",
        "--cards 80 --dtypes float32 --dims 16 --variants bare",
        "--cards 86 --dtypes float32 --dims 128 --variants op",
        "--cards 90 --dtypes float16 --dims 48 --variants everything",
    ],
)
def test_kernels_compile_once_fit_the_card_and_do_not_spill(setting):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compile_kernels", *setting.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "key_gradients" in done.stdout


TILINGS = {*tiles._HOPPER.values(), *tiles._COMPACT.values()}


def test_tiles_divide_the_padding():
    for tiling in TILINGS:
        assert all(128 % size == 0 for kernel in tiling for size in (kernel.rows, kernel.columns))


@pytest.mark.parametrize("sizes", [((128, 64), (64, 64), (64, 32)), ((32, 16), (16, 16), (128, 16))])
def test_tile_sizes_do_not_change_the_result(sizes, monkeypatch):
    tiling = tiles.Tiling(*(tiles.Tiles(rows, columns, 4, 2) for rows, columns in sizes))
    for table in (tiles._HOPPER, tiles._COMPACT):
        monkeypatch.setitem(table, (4, 32), tiling)
    inputs = make_inputs(1, 1, 330, count=200, seconds=40)
    assert_exact(inputs | {"mask": torch.rand(1, 330) < 0.9, "window": (20, 3)}, "triton")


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
