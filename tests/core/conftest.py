import pytest
from oracle import BACKENDS

from mmfuse.backends import blocks


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param != "blocks":
        return request.param
    monkeypatch.setattr(blocks, "BLOCK_SCORES", 600)
    monkeypatch.setattr(blocks, "chunk_rows", lambda device: 24)
    return "chunked"
