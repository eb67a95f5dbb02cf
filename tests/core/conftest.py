import pytest
from oracle import BACKENDS

from mmfuse.backends import blocks, chunked


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param != "blocks":
        return request.param
    monkeypatch.setattr(chunked, "BLOCK_SCORES", -1)
    monkeypatch.setattr(blocks, "BLOCK_SCORES", 4000)
    monkeypatch.setattr(blocks, "chunk_rows", lambda device: 24)
    return "chunked"
