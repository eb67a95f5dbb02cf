"""Who spoke when, and the files that say so."""

from mmfuse_asd.results.result import FORMATS, Progress, Result
from mmfuse_asd.results.track import Track

__all__ = ["FORMATS", "Progress", "Result", "Track"]
