import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and a working directory in which no name is a path."""
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"
