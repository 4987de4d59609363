"""Resolves a model's name to the path of a GGUF file: local files, the Hugging Face Hub, and conversion."""

from llamasrv._cache import cache_dir
from llamasrv.models.names import DEFAULT_MODEL
from llamasrv.models.resolution import resolve

__all__ = ["DEFAULT_MODEL", "cache_dir", "resolve"]
