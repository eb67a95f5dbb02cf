"""From tracks and voices to people."""

from mmfuse_asd.people.matching import Matcher

__all__ = ["Matcher"]
