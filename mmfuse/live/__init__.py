"""Fuse streams as they arrive."""

from mmfuse.live.session import LiveFusion, LiveResult

__all__ = ["LiveFusion", "LiveResult"]
