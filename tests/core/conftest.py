from types import SimpleNamespace

import pytest
from oracle import BACKENDS

from mmfuse import backends, onednn
from mmfuse.backends import blocks, fused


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
