"""What a module computes is decided by what it saves; and it works inside transformers and Lightning."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, load_file, save

from mmfuse import JointFusion, ModalityDropout, Stream, collate

SETTINGS = {"time_unit": 0.04, "dim": 16, "heads": 2, "depth": 2}


def make_fusion(**options):
    return JointFusion({"audio": 3, "left.imu": 16}, **SETTINGS | options)


def fuse(fusion, **arguments):
    torch.manual_seed(5)
    times = torch.arange(12) * round(fusion.time_unit) if fusion.time_unit > 1 else torch.arange(12) / 25
    return fusion.eval()({"audio": Stream(torch.randn(2, 12, 3), times)}, times[::2], **arguments)


@pytest.mark.parametrize(
    "other",
    [
        {"heads": 4},
        {"time_unit": 1},
        {"window": (1, 0)},
        {"slopes": [1, 2]},
        {"rope_base": None},
        {"joint_queries": False},
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_weights_are_refused_by_a_module_that_would_compute_something_else(other, strict):
    model, state = torch.nn.Sequential(make_fusion(**other)), torch.nn.Sequential(make_fusion()).state_dict()
    before = fuse(model[0])
    with pytest.raises(ValueError, match=f"saved with {next(iter(other))}=.*from_state_dict"):
        model.load_state_dict(state, strict=strict)
    assert torch.equal(fuse(model[0]), before)


def test_settings_that_change_no_result_may_differ():
    saved = make_fusion()
    other = make_fusion(dropout=0.3, modality_dropout=0.5, backend="reference", slopes=saved.slopes.float())
    other.load_state_dict(saved.state_dict())
    torch.testing.assert_close(fuse(other), fuse(saved))


@pytest.mark.parametrize(
    "options",
    [
        {
            "window": (math.inf, 0),
            "slopes": [3.0, 0.1],
            "rope_base": 50,
            "ffn_dim": np.int64(7),
            "joint_queries": False,
        },
        {"time_unit": np.timedelta64(1, "h"), "window": (np.timedelta64(3, "h"), 0), "slopes": [1, 2]},
        {"learn_slopes": True, "modality_dropout": ModalityDropout({"audio": 0.25}, keep_one=True), "query_dim": 2},
    ],
)
def test_a_module_is_rebuilt_from_what_it_saved(options):
    model = torch.nn.ModuleDict({"fusion": make_fusion(**options)})
    state = load(save(model.state_dict()))
    rebuilt = JointFusion.from_state_dict(state, "fusion.")
    asked = {"query_features": torch.ones(2, 2)} if "query_dim" in options else {}
    assert torch.equal(fuse(rebuilt, **asked), fuse(model["fusion"], **asked))
    assert repr(rebuilt) == repr(model["fusion"])
    with pytest.raises(ValueError, match=r"try a prefix among \['fusion.'\]"):
        JointFusion.from_state_dict(state)


def test_the_settings_survive_casts_and_averages_and_damage_is_named():
    states = [make_fusion(window=(0.3, 0)).state_dict() for _ in range(3)]
    mean = {key: (sum(state[key] for state in states) / 3).bfloat16() for key in states[0]}
    rebuilt = JointFusion.from_state_dict(mean)
    assert (rebuilt.window, rebuilt.query.dtype) == ((0.3, 0), torch.bfloat16)
    with pytest.raises(ValueError, match="damaged"):
        rebuilt.load_state_dict(mean | {"_extra_state": mean["_extra_state"][:-5]})


def test_a_state_dict_of_format_1_loads_and_gives_its_numbers():
    stored = load_file(Path(__file__).with_name("format_1.safetensors"))
    audio, imu, mask, times, fused = (stored.pop(f"test.{name}") for name in ("audio", "imu", "mask", "times", "fused"))
    fusion = make_fusion(learn_slopes=True, window=(0.3, 0))
    fusion.load_state_dict(stored)
    found = fusion({"audio": Stream(audio, rate=50), "left.imu": Stream(imu, times, mask=mask)}, times)
    torch.testing.assert_close(found, fused)
    with pytest.raises(ValueError, match="build the module yourself"):
        JointFusion.from_state_dict(stored)


def test_reset_parameters_fills_every_weight():
    with torch.device("meta"):
        fusion = make_fusion(learn_slopes=True, query_dim=2)
    for weight in fusion.to_empty(device="cpu").parameters():
        weight.detach().fill_(math.nan)
    fusion.reset_parameters()
    assert all(weight.isfinite().all() for weight in fusion.parameters())
    torch.testing.assert_close(fusion.slopes.double(), make_fusion().slopes, rtol=1e-5, atol=0)


@pytest.mark.parametrize("resets", [False, True])
def test_inside_a_transformers_model(tmp_path, monkeypatch, resets):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "fused"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config, heads=2):
            super().__init__(config)
            self.head = torch.nn.Linear(16, 1)
            self.fusion = heads and make_fusion(learn_slopes=True, heads=heads)
            self.post_init()

        def _init_weights(self, module):
            if resets and isinstance(module, JointFusion):
                module.reset_parameters()
            super()._init_weights(module)

    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *x, **options: empty_like(*x, **options).fill_(math.nan))
    Model(Config(), heads=None).save_pretrained(tmp_path / "backbone")
    model = Model.from_pretrained(tmp_path / "backbone")
    monkeypatch.undo()
    assert fuse(model.fusion).isfinite().all()
    assert 0.005 < model.fusion.query.std() < 0.05
    torch.testing.assert_close(model.fusion.slopes.double(), make_fusion().slopes, rtol=1e-5, atol=0)

    model.fusion.log_slopes.detach().add_(1)
    model.save_pretrained(tmp_path / "trained")
    assert torch.equal(fuse(Model.from_pretrained(tmp_path / "trained").fusion), fuse(model.fusion))
    with pytest.raises(ValueError, match="saved with heads=2"):
        Model.from_pretrained(tmp_path / "trained", heads=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)])
def test_lightning_may_cast_the_model_and_the_batch(precision, dtype):
    lightning = pytest.importorskip("lightning")
    times = 1.8e9 + torch.arange(9).double() / 25
    samples = [
        {"streams": {"audio": Stream(torch.randn(1, n, 3), times[:n])}, "query_times": times[:n]} for n in (9, 4)
    ]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fusion = make_fusion()

        def predict_step(self, batch):
            return self.fusion(**batch)

    model = Model()
    expected = model.predict_step(collate(samples))
    trainer = lightning.Trainer(precision=precision, logger=False, enable_progress_bar=False, devices=1)
    (fused,) = trainer.predict(model, torch.utils.data.DataLoader(samples, 2, collate_fn=collate))
    assert fused.dtype == dtype
    assert (fused - expected).norm() < 0.02 * expected.norm()


def test_a_soup_may_mix_dropouts_and_precisions_but_no_settings_that_change_results():
    def soup(*options):
        states = [make_fusion(**own).state_dict() for own in options]
        return {key: sum(state[key].bfloat16() for state in states) / len(states) for key in states[0]}

    mixed = JointFusion.from_state_dict(soup({"dropout": 0.25}, {"dropout": 0.125, "modality_dropout": 0.75}, {}))
    assert (mixed.layers[0].dropout.p, mixed.modality_dropout.p) == (0.125, {"audio": 0.25, "left.imu": 0.25})
    with pytest.raises(ValueError, match="an average of different ones"):
        JointFusion.from_state_dict(soup({"time_unit": 1}, {"time_unit": 3}))
