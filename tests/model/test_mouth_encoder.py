import json
import zlib

import numpy as np
import pytest
import torch
from tiny import MOUTH
from torch import nn

from mmfuse_asd.errors import InputError
from mmfuse_asd.model.mouth import MouthEncoder

SIZES = {key: value for key, value in MOUTH.items() if key != "name"}


def golden_weight(key, shape):
    """The weight that the upstream model held when it made the golden vectors."""
    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith("running_var"):
        value = 1 + 0.25 * abs(z)
    elif key.endswith(("pos_bias_u", "pos_bias_v")):
        value = 0.5 * z
    elif len(shape) == 1:
        value = key.endswith(".weight") + 0.1 * z
    else:
        value = z / np.sqrt(np.prod(shape[1:]))
    if key.startswith("proj_encoder."):
        value *= 0.05
    if key.endswith(("w_2.weight", "linear_out.weight", "pointwise_cov2.weight")):
        value *= 0.5
    return torch.from_numpy(value.astype(np.float32))


def test_full_size_encoder_reproduces_upstream_outputs(data_dir, tmp_path):
    reference = data_dir.parent / "reference"
    shapes = json.loads((reference / "auto_avsr_keys.json").read_text())
    path = tmp_path / "vsr.pth"
    torch.save({key: golden_weight(key, shape) for key, shape in shapes.items()}, path)
    encoder = MouthEncoder(str(path)).eval()
    path.unlink()
    golden = {name: torch.from_numpy(value) for name, value in np.load(reference / "auto_avsr_golden.npz").items()}
    present = torch.ones(1, 40, dtype=torch.bool)
    with torch.no_grad():
        found = {"frontend": encoder.frontend.over_clips(golden["input"][:, :, 0], present[:, :12])}
        found["proj"] = encoder.proj_encoder(found["frontend"])
        found["output"] = encoder((golden["input"][:, :, 0] * 0.165 + 0.421) * 255, present[:, :12])
        found["enc_output"] = encoder.encoder(golden["enc_input"], present)
    for name, value in found.items():
        torch.testing.assert_close(value, golden[name], atol=1e-4, rtol=0)


def test_layer_norms_have_upstream_epsilon():
    # The golden vectors are blind to it.
    encoder = MouthEncoder(pretrained=False, **SIZES)
    assert {module.eps for module in encoder.modules() if isinstance(module, nn.LayerNorm)} == {1e-12}


def old_layout(state):
    renames = {"frontend.": "encoder.frontend.", "proj_encoder.": "encoder.embed.0."}
    return {
        next((new + key.removeprefix(old) for old, new in renames.items() if key.startswith(old)), key): value
        for key, value in state.items()
    }


def lightning_layout(state):
    return {"epoch": 3, "state_dict": {f"model.{key}": value for key, value in state.items()}}


@pytest.mark.parametrize("layout", [dict, old_layout, lightning_layout])
def test_every_layout_loads_the_same_weights(layout, mouth_state, tmp_path):
    torch.save(layout(mouth_state), tmp_path / "vsr.pth")
    loaded = MouthEncoder(str(tmp_path / "vsr.pth"), lora_rank=0, **SIZES).state_dict()
    assert set(mouth_state) - set(loaded) == {"decoder.embed.0.weight", "ctc.ctc_lo.weight"}
    for key, value in loaded.items():
        assert torch.equal(value.flatten(), mouth_state[key].flatten())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("encoder.after_norm.bias"), "1 missing, such as encoder.after_norm.bias"),
        (lambda state: state.update({"frontend.relu.weight": torch.ones(1)}), "1 unexpected, such as frontend.relu"),
        (lambda state: state.update({"proj_encoder.bias": torch.ones(3)}), r"is \[3\] instead of \[16\]"),
        (lambda state: state.update({"epoch": 3}), "not a state dict"),
        (lambda state: state.update({"code": nn.Linear(1, 1)}), "something other than PyTorch tensors"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, message, mouth_state, tmp_path):
    change(mouth_state)
    torch.save(mouth_state, tmp_path / "vsr.pth")
    with pytest.raises(InputError, match=message):
        MouthEncoder(str(tmp_path / "vsr.pth"), **SIZES)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named(kept, mouth_file):
    data = mouth_file.read_bytes()
    mouth_file.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(InputError, match=r"vsr\.pth is truncated"):
        MouthEncoder(str(mouth_file), **SIZES)


def test_a_saved_download_page_is_not_taken_for_a_checkpoint(mouth_file):
    mouth_file.write_text("<!DOCTYPE html><title>Virus scan warning</title>")
    with pytest.raises(InputError, match="something other than PyTorch tensors"):
        MouthEncoder(str(mouth_file), **SIZES)


@pytest.mark.parametrize("weights", [None, "nowhere.pth"])
def test_frozen_weights_are_never_random_by_accident(weights):
    with pytest.raises(InputError, match=r"set mouth_weights .*to vsr_trlrs2lrs3vox2avsp_base"):
        MouthEncoder(weights, **SIZES)


@pytest.mark.parametrize("update_norms", [False, True])
def test_norm_statistics_move_only_when_asked_and_are_then_saved(update_norms):
    encoder = MouthEncoder(pretrained=False, update_norms=update_norms, **SIZES).train()
    before = {name: value.clone() for name, value in encoder.named_buffers()}
    encoder(torch.randint(256, (2, 4, 88, 88), dtype=torch.uint8), torch.ones(2, 4, dtype=torch.bool))
    moved = {name for name, value in encoder.named_buffers() if not torch.equal(value, before[name])}
    assert moved == (set(before) if update_norms else set())
    assert not moved & set(encoder.frozen_state())
