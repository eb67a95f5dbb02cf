"""Active speaker detection: who in a video is speaking, and when."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

_NEEDED = ("ai_edge_litert", "av", "cv2", "rich", "safetensors", "typer")
if _missing := [name for name in _NEEDED if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"mmfuse_asd needs the [asd] extra ({', '.join(_missing)} not found): "
        "run pip install '.[asd]' in a clone of mmfuse"
    )

if TYPE_CHECKING:
    from mmfuse_asd.detector import SpeakerDetector
    from mmfuse_asd.errors import InputError
    from mmfuse_asd.model import ROAMASD
    from mmfuse_asd.people import Matcher
    from mmfuse_asd.results import Person, Result, Track
    from mmfuse_asd.session import LiveFace, LiveFrame, LiveSession

__all__ = [
    "ROAMASD",
    "InputError",
    "LiveFace",
    "LiveFrame",
    "LiveSession",
    "Matcher",
    "Person",
    "Result",
    "SpeakerDetector",
    "Track",
]

# Loaded on first use, so that the command line starts without torch.
_MODULES = {
    "InputError": "errors",
    "LiveFace": "session",
    "LiveFrame": "session",
    "LiveSession": "session",
    "Matcher": "people",
    "Person": "results",
    "ROAMASD": "model",
    "Result": "results",
    "SpeakerDetector": "detector",
    "Track": "results",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
