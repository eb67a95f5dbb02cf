"""The folder of a run: its settings, its log and its checkpoint, beside the files of the model."""

import csv
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout
from lightning.pytorch.plugins import TorchCheckpointIO

from mmfuse_asd.errors import InputError
from mmfuse_asd.files import atomic
from mmfuse_asd.model import ModelConfig
from mmfuse_asd.training.config import TrainConfig, load_config

FORMAT = 2
SETTINGS, CHECKPOINT, METRICS, _LOCK = "train.yaml", "checkpoint.pt", "metrics.csv", ".lock"
_COLUMNS = ("step", "epoch", "learning_rate", "loss", "contrastive_loss", "validation_map")
# These may change when a run is resumed. They do not affect its weights, or are checked through the checkpoint.
_FREE = {"root", "workers", "log_every", "checkpoint_every", "accelerator", "devices", "nodes"}
# Format 1 differs only in what the name "small" stood for: today's preset with these changes.
_SMALL_IN_FORMAT_1: dict[str, Any] = {
    "face": None,
    "face_synchrony": False,
    "face_size": 122,
    "box_scale": 1.0,
    "modality_dropout": {"audio": 0.15, "zeroed_audio": 0.1, "face": 0.0, "mouth": 0.05},
}


def earlier_small(checkpoint: Path, config: TrainConfig) -> ModelConfig | None:
    """Return the model of a run that began with the ``small`` of format 1, or None for any other run."""
    if "small" not in (config.preset, config.start_from):
        return None
    saved = CheckpointFiles().load_checkpoint(checkpoint)
    if saved["format"] > 1 and not saved["earlier small"]:
        return None
    return ModelConfig.preset("small", **_SMALL_IN_FORMAT_1).override(**config.model)


@contextmanager
def claim(out: Path, config: TrainConfig, resume: bool) -> Iterator[None]:
    """Hold a folder for one run. It must be new or empty, or with ``resume`` belong to the same settings."""
    if out.exists() and not (out / SETTINGS).exists():
        _require_empty(out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"another run is writing to {out}") from error
    with lock:
        if not (out / SETTINGS).exists():
            with atomic(out / SETTINGS) as path:
                path.write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False), encoding="utf-8")
        elif not resume:
            raise InputError(f"{out} holds a run already; continue it with --resume, or choose another --out")
        else:
            before, now = (c.model_dump(mode="json", exclude=_FREE) for c in (load_config(out / SETTINGS), config))
            if changed := [f"{key} was {json.dumps(before[key])}" for key in now if now[key] != before[key]]:
                raise InputError(f"cannot resume {out} with other settings: {'; '.join(changed)}")
        for leftover in out.glob(".partial-*"):  # From a run that was killed while it wrote.
            shutil.rmtree(leftover)
        yield


def _require_empty(out: Path) -> None:
    if out.is_file() or any(not path.name.startswith(".") for path in out.iterdir()):
        raise InputError(f"{out} exists and is not a run; choose a new or empty folder for --out")


def write_metrics(out: Path, rows: Sequence[Mapping[str, float]]) -> None:
    with atomic(out / METRICS) as path, path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows(rows)


class CheckpointFiles(TorchCheckpointIO):
    """Writes checkpoints whole or not at all, and reads nothing from them but tensors and plain values."""

    def __init__(self, earlier_small: bool = False) -> None:
        super().__init__()
        self._record = {"format": FORMAT, "earlier small": earlier_small}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # torch.save reports a full disk as an OSError only when it is given an open file.
        with atomic(path) as partial, partial.open("wb") as file:
            torch.save(checkpoint | self._record, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # Its kind depends on where the damage is.
            raise InputError(f"{path} is damaged, or holds more than tensors and plain values") from error
        if not isinstance(checkpoint, dict) or checkpoint.get("format") not in range(1, FORMAT + 1):
            raise InputError(f"{path} is not a checkpoint of format 1 to {FORMAT}, which this release reads")
        return checkpoint
