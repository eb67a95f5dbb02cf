"""The ROAM-ASD model: tensors in, logits out."""

from mmfuse_asd.model.batch import collate, to_device
from mmfuse_asd.model.config import ModelConfig
from mmfuse_asd.model.encoders.base import Encoder, PretrainedEncoder, register_encoder
from mmfuse_asd.model.encoders.logmel import LogMel
from mmfuse_asd.model.roam import ROAMASD

__all__ = [
    "ROAMASD",
    "Encoder",
    "LogMel",
    "ModelConfig",
    "PretrainedEncoder",
    "collate",
    "register_encoder",
    "to_device",
]
