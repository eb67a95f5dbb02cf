"""Settings for training runs that take a moment."""

from tiny import FACE, tiny_config

from mmfuse_asd.training.config import TrainConfig

LIGHT = {"width": 8, "hidden": 4, "depth": 1, "augment": True, "dropout": 0.1}
SIZES = {"dim": 8, "depth": 1, "heads": 2, "ffn_dim": 8, "head_dim": 4, "head_heads": 2, "head_ffn_dim": 4}


def light_model(**overrides):
    """The settings of a model shaped like `small`."""
    encoders = {"audio": {"name": "logmel", "bins": 4, **LIGHT}, "face": None, "mouth": {"name": "landmarks", **LIGHT}}
    return tiny_config(**encoders, **SIZES, synchrony=True, frame_rate=25).override(**overrides)


def pixel_model(**overrides):
    """Face crops through BatchNorms, and lip landmarks, which need no frozen weights."""
    return light_model(face=FACE, synchrony=False, frame_rate=None).override(**overrides)


def quick_config(store, model, **settings):
    defaults = {"steps": 6, "batch_frames": 100, "warmup_steps": 2, "learning_rate": 1e-2, "validate_every": 100}
    hardware = {"precision": "32-true", "accelerator": "cpu", "workers": 0}
    return TrainConfig(train=store.folder, model=model.to_dict(), **defaults | hardware | settings)
