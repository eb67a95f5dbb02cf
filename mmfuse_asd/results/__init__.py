"""Who spoke when, and the files that say so."""

from mmfuse_asd.results.person import Person
from mmfuse_asd.results.result import Progress, Result
from mmfuse_asd.results.subtitles import Cue, Subtitles
from mmfuse_asd.results.track import Track
from mmfuse_asd.results.transcription import transcribe
from mmfuse_asd.results.writers import FORMATS

__all__ = ["FORMATS", "Cue", "Person", "Progress", "Result", "Subtitles", "Track", "transcribe"]
