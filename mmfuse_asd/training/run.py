"""From settings to a trained model."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import Logger

from mmfuse_asd.data.store import Store
from mmfuse_asd.errors import InputError
from mmfuse_asd.evaluation.evaluate import check
from mmfuse_asd.model import ROAMASD, ModelConfig
from mmfuse_asd.training.batches import Batches
from mmfuse_asd.training.config import TrainConfig
from mmfuse_asd.training.folder import CHECKPOINT, CheckpointFiles, claim, earlier_small
from mmfuse_asd.training.module import Training, log


def train(
    config: TrainConfig,
    out: str | Path,
    *,
    resume: bool = False,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[lightning.Callback] = (),
) -> list[dict[str, float]]:
    """Train a model into a folder that :meth:`ROAMASD.from_pretrained` opens, and return the rows of its log.

    Args:
        config: The settings.
        out: A new or empty folder.
        resume: Continue the run in ``out``, if there is one. It ends with the weights of a run left alone.
        loggers: Lightning's, such as ``TensorBoardLogger``. They get the same rows.
        callbacks: Lightning's.
    """
    out = Path(out).expanduser()
    checkpoint = out / CHECKPOINT if resume and (out / CHECKPOINT).exists() else None
    earlier = earlier_small(checkpoint, config) if checkpoint else None
    model = _build_model(config, earlier)
    batches = Batches(config, model.config)
    validation = Store(config.locate(config.validation)) if config.validation else None
    if validation is not None:
        check(model.config, validation, allow_missing=True)
    module = Training(model, config, batches, validation, out)
    with ExitStack() as held:

        class Claim(lightning.Callback):
            # Only now is it known which process is the first of all nodes.
            def setup(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, stage: str) -> None:
                if trainer.is_global_zero:
                    held.enter_context(claim(module.out, config, resume))
                    _announce(module)

        try:
            trainer = lightning.Trainer(
                accelerator=config.accelerator,
                devices=config.devices,
                num_nodes=config.nodes,
                strategy="ddp" if module.ranks > 1 else "auto",
                precision=config.precision,
                gradient_clip_val=config.clip_norm,
                max_steps=module.steps,
                max_epochs=-1,
                use_distributed_sampler=False,
                logger=list(loggers) or False,
                callbacks=[Claim(), *callbacks],
                plugins=[CheckpointFiles(earlier_small=earlier is not None)],
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                default_root_dir=out,
            )
        except MisconfigurationException as error:
            raise InputError(str(error)) from error
        trainer.fit(module, ckpt_path=checkpoint, weights_only=True)
        if trainer.is_global_zero:
            _conclude(module.history)
    return module.history


def _build_model(config: TrainConfig, earlier: ModelConfig | None) -> ROAMASD:
    torch.manual_seed(config.seed)
    if earlier is not None:  # Its weights come from the checkpoint.
        model = ROAMASD(earlier)
    elif config.start_from:
        model = ROAMASD.from_pretrained(config.start_from, **config.model)
    else:
        model = ROAMASD(ModelConfig.preset(config.preset or "paper", **config.model))
    compared = ["audio", "mouth", *(["face"] if model.config.face_synchrony and model.config.face else [])]
    widths = {model.encoders[name].width if name in model.encoders else None for name in compared}
    if config.contrastive and widths != {model.config.dim}:
        raise InputError(f"contrastive needs {' and '.join(compared)} encoders of the width dim={model.config.dim}")
    if config.precision == "bf16-mixed":
        model.use_bfloat16()
    return model.train()


def _conclude(history: list[dict[str, float]]) -> None:
    if not (rows := [row for row in history if "validation_map" in row]):
        return
    best = max(reversed(rows), key=lambda row: row["validation_map"])
    if best["step"]:
        log.info("kept the model of step %d, whose validation mAP is %.4f", best["step"], best["validation_map"])
    else:
        log.warning("no step did better on the validation store, so the weights are still those of start_from")


def _announce(module: Training) -> None:
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    frames = sum(labelled for labelled, _ in module.batches.sizes)
    log.info("training %d parameters on %d frames for %d steps into %s", trained, frames, module.steps, module.out)
    for store in [*module.batches.stores, *filter(None, [module.validation])]:
        if store.missing:
            log.warning("%s lacks %d of its annotated videos; they are left out", store.folder, len(store.missing))
