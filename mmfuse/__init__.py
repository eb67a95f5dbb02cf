"""Fuse timestamped streams by joint attention."""

from mmfuse.attention import joint_attention, prepare_attention
from mmfuse.attribution import AttentionShares, attention_shares
from mmfuse.backends import resolve_backend
from mmfuse.batching import collate
from mmfuse.dropout import ModalityDropout, mask_scattered, mask_spans
from mmfuse.fusion import JointFusion
from mmfuse.interpolation import resample
from mmfuse.live import LiveFusion, LiveResult
from mmfuse.stream import Stream
from mmfuse.timing import alibi_slopes, apply_rope, rope_frequencies

__all__ = [
    "AttentionShares",
    "JointFusion",
    "LiveFusion",
    "LiveResult",
    "ModalityDropout",
    "Stream",
    "alibi_slopes",
    "apply_rope",
    "attention_shares",
    "collate",
    "joint_attention",
    "mask_scattered",
    "mask_spans",
    "prepare_attention",
    "resample",
    "resolve_backend",
    "rope_frequencies",
]
