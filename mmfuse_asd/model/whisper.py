"""The audio encoder: the encoder of any Whisper model (Radford et al., 2023), frozen."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmfuse_asd.errors import InputError
from mmfuse_asd.model.encoders.base import PretrainedEncoder
from mmfuse_asd.model.encoders.logmel import HOP, WINDOW, LogMel
from mmfuse_asd.model.hub import find_folder
from mmfuse_asd.model.layers import unpack, zero_absent
from mmfuse_asd.model.tensors import check_tensors, read_safetensors

_LARGE = "openai/whisper-large-v3"
# With these, the paper's architecture builds offline when its weights are not wanted.
_LARGE_SIZES = {
    "num_mel_bins": 128,
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
}
_FILES = ["config.json", "model.safetensors", "model-*.safetensors"]


class WhisperEncoder(PretrainedEncoder):
    """Encodes audio at 50 tokens per second. Longer audio than Whisper's 30 s is encoded piece by piece.

    Args:
        model: A Hub id, or a folder as transformers saves it.
        revision: A branch, tag or commit of the Hub repository.
        pad: Pad to 30 s, as Whisper was trained. Without padding a 10 s clip costs under a third as much, but its
            features differ, so train and detect with the same choice.
        sizes: Fields of ``WhisperConfig`` for an encoder with random weights, in place of those of ``model``.
    """

    reads = "audio"
    hop = 2 * HOP

    def __init__(
        self,
        model: str = _LARGE,
        *,
        pretrained: bool = True,
        revision: str | None = None,
        pad: bool = True,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        from transformers import AttentionInterface, WhisperConfig
        from transformers.models.whisper import modeling_whisper

        super().__init__()
        self.pad, self.source = pad, {}
        if pretrained and sizes:
            raise InputError("audio_sizes describes a Whisper with random weights; it needs pretrained=False")
        if not pretrained and (sizes or model == _LARGE):
            settings = dict(sizes or _LARGE_SIZES)
        else:
            try:
                folder = find_folder(model, _FILES if pretrained else _FILES[:1], revision)
            except InputError as error:
                advice = "pass audio_model, or in a saved model's config.json edit the audio encoder's \"model\""
                raise InputError(f"cannot find the frozen Whisper ({advice}): {error}") from error
            settings = _read_config(folder)
            if Path(model).expanduser().is_dir():
                self.source = {"model": str(folder.absolute())}
        AttentionInterface.register("mmfuse_asd", _attend)
        config = WhisperConfig.from_dict(settings, attn_implementation="mmfuse_asd")
        with torch.device("meta" if pretrained else torch.get_default_device()):
            self.whisper = modeling_whisper.WhisperEncoder(config)
        if pretrained:
            self._load(folder)
        self.width, self.span = config.d_model, config.max_source_positions * self.hop
        self.log_mel = LogMel(config.num_mel_bins)
        self.requires_grad_(False).train()

    def _load(self, folder: Path) -> None:
        # transformers' own loader only logs a missing tensor and leaves it random, and it reads the decoder too.
        state = {
            name.removeprefix("model.").removeprefix("encoder."): value.float()
            for path in sorted(folder.glob("model-*.safetensors")) or [folder / "model.safetensors"]
            for name, value in read_safetensors(path, ("model.encoder.", "encoder.")).items()
        }
        check_tensors(state, self.whisper.state_dict(), f"the weights in {folder} do not fit its config.json")
        self.whisper.load_state_dict(state, assign=True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.whisper.eval()
        return self

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        tokens = mask[:, :: self.hop].shape[1]
        pieces = [
            self._encode_piece(waveform, present)
            for waveform, present in zip(inputs.split(self.span, 1), mask.split(self.span, 1), strict=True)
        ]
        return torch.cat(pieces, 1)[:, :tokens]

    def _encode_piece(self, waveform: Tensor, mask: Tensor) -> Tensor:
        """Encode at most 30 s, for the clips that reach this far."""
        present = mask[:, :: self.hop]
        tokens, rows = present.shape[1], present.any(1)
        if not rows.any():
            return self.whisper.conv1.weight.new_zeros(len(mask), tokens, self.width)
        waveform, present = waveform[rows], present[rows]
        length = self.span if self.pad else min(self.span, tokens * self.hop + WINDOW)
        mel = self.log_mel(F.pad(waveform, (0, length - waveform.shape[1]))).to(self.whisper.conv1.weight.dtype)
        if self.pad:
            return unpack(self.whisper(mel).last_hidden_state[:, :tokens], rows)
        inside = present.flip(1).cumsum(1).flip(1) > 0
        return unpack(self._encode_short(mel[..., : 2 * tokens], inside), rows)

    def _encode_short(self, mel: Tensor, inside: Tensor) -> Tensor:
        """Whisper's forward pass, which accepts only 30 s, for clips that each end where ``inside`` does."""
        whisper = self.whisper
        x = F.gelu(whisper.conv1(zero_absent(mel.mT, inside.repeat_interleave(2, 1)).mT))
        x = F.gelu(whisper.conv2(x)).mT.contiguous() + whisper.embed_positions.weight[: inside.shape[1]]
        keys = None if inside.all() else inside[:, None, None]
        for layer in whisper.layers:
            x = layer(x, keys)
        return whisper.layer_norm(x)


def _attend(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, keys: Tensor | None, *, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Attention as transformers calls it: ``[B, H, L, D]`` and a mask ``[B, 1, 1, L]`` to ``[B, L, H, D]``."""
    if not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, keys, scale=scaling).transpose(1, 2), None
    # Without AMX, the CPU's fused kernel is no faster in bfloat16 than in float32. Plain products are, and the
    # scores of one head fit the cache.
    mixed = torch.empty_like(q.transpose(1, 2), memory_format=torch.contiguous_format)
    for clip, head in product(*map(range, q.shape[:2])):
        seen = slice(None) if keys is None else keys[clip, 0, 0]
        scores = (q[clip, head] * scaling) @ k[clip, head, seen].T
        mixed[clip, :, head] = scores.softmax(-1) @ v[clip, head, seen]
    return mixed, None


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict) or settings.get("model_type") != "whisper":
        raise InputError(f"{path} does not describe a Whisper model")
    return settings
