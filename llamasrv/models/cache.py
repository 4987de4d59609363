"""Where converted models are kept."""

from __future__ import annotations

from pathlib import Path

from llamasrv._cache import cache_dir

# Raise this whenever the layout changes, or the converter would write something else for the same input.
CONVERTER_VERSION = 1


def models_dir() -> Path:
    return cache_dir() / "models" / f"v{CONVERTER_VERSION}"
