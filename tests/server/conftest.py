import pytest

from tests.support.tiny_models import DENSE, KINDS, write_tiny_model


@pytest.fixture
def tiny_embedder(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "embedding", ("llama", {"pooling_type": 1}, lambda _: DENSE))
    return write_tiny_model(tmp_path / "e.gguf", "embedding")
