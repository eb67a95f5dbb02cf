"""From clips to speaking probabilities."""

from mmfuse_asd.scoring.windows import cut_to_cell, score_clips

__all__ = ["cut_to_cell", "score_clips"]
