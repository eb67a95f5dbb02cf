import copy

import pytest
import torch

from mmfuse import JointFusion, Stream, onednn

pytestmark = pytest.mark.skipif(not onednn._AVX512, reason="needs oneDNN and AVX-512")


@pytest.fixture
def shapes(monkeypatch):
    """Prefer oneDNN on any processor that has it, and collect the shapes that it is given."""
    seen, linear = set(), onednn.linear

    def recorded(x, *rest):
        seen.add(x.shape)
        return linear(x, *rest)

    monkeypatch.setattr(onednn, "IS_FASTER", True)
    monkeypatch.setattr(onednn, "linear", recorded)
    return seen


@pytest.mark.parametrize("length", [64, 131])
def test_layers_give_the_output_and_both_derivatives_of_float64(shapes, length):
    torch.manual_seed(0)
    fusion = JointFusion({"a": 300}, time_unit=1, depth=2, backend="reference")
    features = torch.randn(300, length, 2).permute(2, 1, 0)

    def run(module):
        x = features.to(module.query.dtype).requires_grad_()
        out = module({"a": Stream(x, rate=1)}, torch.arange(7.0))[..., :9]
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        gradients = torch.autograd.grad(out.sum() + slope.square().sum(), list(module.parameters()))
        return out, slope, *gradients

    exact = run(copy.deepcopy(fusion).double())
    assert not shapes
    for ours, wanted in zip(run(fusion), exact, strict=True):
        assert (ours - wanted).norm() <= 1e-5 * wanted.norm()
    assert shapes


def test_changing_lengths_give_few_shapes(shapes):
    layer = onednn.Linear(256, 128)
    for rows in range(256, 512):
        assert layer(torch.zeros(rows, 256)).shape == (rows, 128)
    assert len(shapes) == 17


def test_autocast_keeps_its_type(shapes):
    with torch.autocast("cpu", torch.bfloat16):
        assert onednn.Linear(256, 256)(torch.zeros(256, 256)).dtype == torch.bfloat16
