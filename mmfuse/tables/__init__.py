"""From pandas frames to streams, and from fused vectors back to a frame."""

from importlib.util import find_spec

if find_spec("pandas") is None:
    raise ModuleNotFoundError(
        "mmfuse.tables needs the [tables] extra: run pip install '.[tables]' in a clone of mmfuse"
    )

from mmfuse.tables.encoder import Encoder
from mmfuse.tables.rows import Rows
from mmfuse.tables.samples import Samples

__all__ = ["Encoder", "Rows", "Samples"]
