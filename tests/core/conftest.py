from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from oracle import BACKENDS

from mmfuse import backends, onednn
from mmfuse.backends import blocks, fused


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Spare Triton's interpreter two chores that change no result and take most of its time."""
    if find_spec("triton") is None:
        yield
        return
    from triton.runtime import interpreter

    first_call = interpreter.InterpretedFunction.__call__

    def call(function, *args, **kwargs):  # it would patch the whole language again at each call within a kernel
        known = function.fn in function.rewritten_fn
        return function.rewrite()(*args, **kwargs) if known else first_call(function, *args, **kwargs)

    # Checks for overflow are computed for each integer operation, and never read.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call)
        patch.setattr(interpreter.interpreter_builder, "options", options)
        yield


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "fused":
        monkeypatch.setattr(blocks, "KEPT_SCORES", 0)
        monkeypatch.setattr(fused, "suits", lambda keys, device: keys > 0)
        monkeypatch.setattr(fused, "CALL_SCORES", 6000)
        return "chunked"
    if request.param not in ("blocks", "products"):
        return request.param
    monkeypatch.setattr(onednn, "IS_FASTER", request.param == "products")
    monkeypatch.setattr(blocks, "KEPT_SCORES", 0)
    monkeypatch.setattr(blocks, "BLOCK_SCORES", 4400)
    monkeypatch.setattr(blocks, "HEAD_SCORES", 1100)
    # Compiled code sends even the shortest samples through the loop.
    monkeypatch.setattr(backends, "blocks", SimpleNamespace(**vars(blocks) | {"is_short": lambda *sizes: False}))
    monkeypatch.setattr(blocks, "block_shape", lambda device: (48, 48))
    return "chunked"
