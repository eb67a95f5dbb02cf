"""Memory, long inputs, and what each back end needs installed."""

import subprocess
import sys
import weakref

import pytest
import torch
from oracle import DEVICE, assert_same, formula, make_inputs
from torch.utils._python_dispatch import TorchDispatchMode

from mmfuse import JointFusion, Stream, joint_attention


class PeakMemory(TorchDispatchMode):
    """The most bytes of tensors alive at once, inside our own operators too."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mmfuse":
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = operator(*args, **kwargs or {})
        for tensor in torch.utils._pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def training_peak(backend, seconds):
    # Slopes so flat that nothing is skipped: the worst case.
    options = {"dim": 16, "heads": 1, "depth": 2, "slopes": [1e-6], "learn_slopes": True}
    fusion = JointFusion({"audio": 16}, time_unit=0.04, backend=backend, **options).to(DEVICE)
    audio = Stream(torch.randn(1, int(100 * seconds), 16), rate=100).to(DEVICE)
    with PeakMemory() as memory:
        fusion({"audio": audio}, torch.arange(25 * seconds, device=DEVICE) / 25).sum().backward()
    return memory.peak


def test_training_memory_at_most_doubles_when_length_doubles(monkeypatch):
    monkeypatch.setattr("mmfuse.backends.blocks.block_shape", lambda device: (512, 2048))
    assert training_peak("chunked", 48) <= 2 * training_peak("chunked", 24)
    assert training_peak("reference", 8) > 3 * training_peak("reference", 4)


def test_the_kernels_memory_at_most_doubles_when_length_doubles():
    pytest.importorskip("triton")
    assert training_peak("triton", 2.04) <= 2.01 * training_peak("triton", 1.02)


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak memory from /proc")
def test_ten_minutes_pass_through_four_layers_in_under_3_gb():
    # Steep slopes keep this quick. Memory does not depend on them, as blocks have a fixed size.
    status = python("""
import torch
from mmfuse import JointFusion, Stream
rates = {"audio": 50, "face": 25, "mouth": 25}
fusion = JointFusion(dict.fromkeys(rates, 256), time_unit=0.04, slopes=[25.0] * 4)
streams = {name: Stream(torch.randn(1, 600 * rate, 256), rate=rate) for name, rate in rates.items()}
with torch.no_grad():
    assert fusion(streams, torch.arange(15000) / 25).isfinite().all()
print(open("/proc/self/status").read())
""")
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < 3e9


@pytest.mark.parametrize("backend", ["chunked", "triton"])
def test_rows_past_two_to_the_sixteenth(backend):
    if backend == "triton" and DEVICE.type != "cuda":
        pytest.skip("too long for the interpreter")
    inputs = {name: x.to(DEVICE) for name, x in make_inputs(1, 1, 70_000, seconds=3600).items()}
    rows = inputs["times"][0].argsort()[[0, 65_535, 65_536, 65_537, 69_999]]
    sampled = {"q": inputs["q"][:, :, rows], "query_times": inputs["times"][:, rows]}
    exact = formula(**{name: x.double() for name, x in (inputs | sampled).items()})
    assert_same({"out": joint_attention(**inputs, backend=backend)[:, :, rows].double()}, {"out": exact})


def test_the_core_trains_without_triton_and_loads_nothing_heavy():
    loaded = python("""
import sys
sys.modules["triton"] = None
import torch, mmfuse
fusion = mmfuse.JointFusion({"a": 2}, time_unit=1, dim=8)
fusion({"a": mmfuse.Stream(torch.randn(1, 900, 2), rate=1)}, torch.arange(5.0)).sum().backward()
assert mmfuse.resolve_backend(device="cuda") == "chunked"
print(*sys.modules)
""").split()
    assert not {"mmfuse_asd", "torch._dynamo", "xformers"} & set(loaded)
