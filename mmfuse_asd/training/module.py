"""The Lightning module: loss, optimiser, validation and what a checkpoint holds."""

import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import lightning
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mmfuse_asd.data.store import Store
from mmfuse_asd.errors import InputError
from mmfuse_asd.evaluation.evaluate import figures, predict
from mmfuse_asd.model import ROAMASD, to_device
from mmfuse_asd.model.synchrony import contrastive_loss, joined
from mmfuse_asd.training.batches import Batches
from mmfuse_asd.training.calibration import fit_calibration
from mmfuse_asd.training.config import TrainConfig
from mmfuse_asd.training.folder import CHECKPOINT, write_metrics

log = logging.getLogger("mmfuse_asd.training")


class Training(lightning.LightningModule):
    """Trains a model and keeps its best state in ``out``.

    To Lightning the whole run is one epoch. Each step's batch and random numbers follow from the step's number, so a
    checkpoint needs no state of the loader or of any generator.

    Attributes:
        history: The rows of ``metrics.csv``.
    """

    def __init__(
        self, model: ROAMASD, config: TrainConfig, batches: Batches, validation: Store | None, out: Path
    ) -> None:
        super().__init__()
        self.model, self.config, self.batches, self.validation, self.out = model, config, batches, validation, out
        self.ranks = config.devices * config.nodes
        self.steps = config.steps or math.ceil(config.epochs * batches.per_epoch / self.ranks)
        self.validate_every = config.validate_every or math.ceil(batches.per_epoch / self.ranks)
        self.history: list[dict[str, float]] = []
        self._losses: list[Tensor] = []
        # Validation needs the plain scores, so the calibration is set aside until the model is saved.
        self._calibration = tuple(model.calibration.tolist())
        reset_calibration(model)
        self._anchors = [parameter.detach().clone() for parameter in self._trained()] if config.anchor else []

    def _trained(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def train_dataloader(self) -> Iterator[dict[str, Tensor]]:
        numbers = range(self.global_step * self.ranks + self.global_rank, self.steps * self.ranks, self.ranks)
        for batch in DataLoader(
            _Guarded(self.batches),
            batch_size=None,
            sampler=numbers,
            num_workers=self.config.workers,
            worker_init_fn=_start_worker,
            pin_memory=self.device.type == "cuda",
        ):
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> dict[str, Tensor]:
        return to_device(batch, device)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return torch.optim.AdamW(self._trained(), weight_decay=self.config.weight_decay, foreach=True)

    def on_train_start(self) -> None:
        self._anchors = [anchor.to(self.device) for anchor in self._anchors]
        if self.global_step:
            if self.trainer.is_global_zero:
                log.info("resuming after step %d", self.global_step)
        elif self.config.start_from and self.validation is not None:
            # If fine-tuning only does harm, the model that it started from is kept.
            self._record({"step": 0, "epoch": 0} | self._validate())

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        seed = np.random.SeedSequence([self.config.seed, 2, self.global_step, self.global_rank])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self.trainer.optimizers[0].param_groups[0]["lr"] = learning_rate(self.config, self.global_step + 1, self.steps)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        model, labels = self.model, batch["labels"]
        video = {key: batch.get(key) for key in ("frame_mask", "face", "face_mask", "mouth", "mouth_mask")}
        streams = model.encode_audio(batch.get("waveform"), batch.get("audio_start", 0.0), batch.get("audio_mask"))
        streams |= model.encode_video(batch["times"], **video)
        loss = contrast = torch.zeros((), device=self.device)
        if self.config.cross_entropy:
            logits = model(times=batch["times"], frame_mask=batch["frame_mask"], encoded=streams)
            total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=-1, reduction="sum")
            loss = total / (labels >= 0).sum().clamp(min=1)
        else:
            loss = sum((parameter.flatten()[:0].sum() for parameter in self.parameters()), loss)  # DDP waits for all.
        if self.config.contrastive and "audio" in streams and (views := model.lip_views(streams)):
            # Each view must do alone, too, or the weaker one would lean on the other.
            views += [joined(*views)] if len(views) > 1 else []
            losses = [contrastive_loss(streams["audio"], view, batch["lags"], labels == 1) for view in views]
            contrast = torch.stack(losses).mean()
        self._losses.append(torch.stack([loss, contrast]).detach())
        return self.config.cross_entropy * loss + self.config.contrastive * contrast

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        step, config = self.global_step, self.config
        if self._anchors:
            pull = min(1, config.anchor * learning_rate(config, step, self.steps))
            for parameter, anchor in zip(self._trained(), self._anchors, strict=True):
                parameter.data.lerp_(anchor, pull)
        validating = step % self.validate_every == 0 or step == self.steps
        saving = validating or step % config.checkpoint_every == 0
        if not (saving or step % config.log_every == 0):
            return
        loss, contrast = self.trainer.strategy.reduce(torch.stack(self._losses).mean(0)).tolist()
        self._losses.clear()
        if not math.isfinite(loss + contrast):
            raise InputError(f"the loss is not finite by step {step}; try a lower learning_rate or another precision")
        row = {
            "step": step,
            "epoch": step * self.ranks / self.batches.per_epoch,
            "learning_rate": learning_rate(config, step, self.steps),
            "loss": loss,
        } | ({"contrastive_loss": contrast} if config.contrastive else {})
        if validating:
            row |= self._validate()
        self._record(row)
        if saving:
            self.trainer.save_checkpoint(self.out / CHECKPOINT, weights_only=False)

    def _record(self, row: dict[str, float]) -> None:
        step = int(row["step"])
        self.history.append(row)
        if self.trainer.is_global_zero:
            write_metrics(self.out, self.history)
            figures = "  ".join(f"{name} {value:.4g}" for name, value in row.items() if name != "step")
            log.info("step %d/%d  %s", step, self.steps, figures)
            for logger in self.loggers:
                logger.log_metrics(row, step)

    def _validate(self) -> dict[str, float]:
        """Score the validation store, and save the model unless an earlier one did better."""
        calibration, row = self._calibration, {}
        if self.validation is not None:
            if self.ranks > 1:
                # Each rank scores a share, and must do so with the BatchNorm statistics that are saved.
                for buffer in self.model.buffers():
                    dist.broadcast(buffer, 0)
            rows = predict(self.model.eval(), self.validation)
            self.model.train()
            row["validation_map"] = figures(self.validation, rows).map
            if any(row["validation_map"] < earlier.get("validation_map", 0) for earlier in self.history):
                return row
            if self.config.calibrate:
                calibration = fit_calibration(rows["label"].to_numpy(), rows["score"].to_numpy())
        if self.trainer.is_global_zero:
            self.model.calibration.copy_(torch.tensor(calibration))
            self.model.save_pretrained(self.out)
            reset_calibration(self.model)
        return row

    def _circumstances(self) -> dict[str, Any]:
        return {"ranks": self.ranks, "labelled and speaking frames": self.batches.sizes}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.model.trained_state()
        checkpoint |= {"history": self.history, "circumstances": self._circumstances()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, value in self._circumstances().items():
            if (before := checkpoint["circumstances"][name]) != value:
                raise InputError(f"cannot resume {self.out}: its {name} were {before} and are now {value}")
        self.history = checkpoint["history"]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.model.load_trained_state(state_dict)


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """Return the rate of a step, counted from 1."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    left = (1 + math.cos(math.pi * (step - config.warmup_steps) / (steps - config.warmup_steps))) / 2
    return config.final_learning_rate + (config.learning_rate - config.final_learning_rate) * left


def reset_calibration(model: ROAMASD) -> None:
    model.calibration.copy_(torch.tensor([1.0, 0.0]))


class _Guarded(Dataset):
    """Hands over an error about a file as it is. The loader would wrap it in a worker's traceback."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __getitem__(self, number: int) -> dict[str, Tensor] | Exception:
        try:
            return self.batches[number]
        except (InputError, OSError) as error:
            return error


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
