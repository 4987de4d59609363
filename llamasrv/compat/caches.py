"""llama-cpp-python's caches and prompt lookup. llamasrv does their work itself, so they only hold their settings."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from llamasrv.errors import RequestError

_DEFAULT_BYTES = 2 << 30


@dataclass
class LlamaRAMCache:
    capacity_bytes: int = _DEFAULT_BYTES


@dataclass
class LlamaDiskCache:
    cache_dir: str | None = None
    """Unused: the entries go to llamasrv's cache folder."""
    capacity_bytes: int = _DEFAULT_BYTES


@dataclass
class LlamaPromptLookupDecoding:
    max_ngram_size: int = 2
    num_pred_tokens: int = 10


def is_named(given: object, kind: type) -> bool:
    """Return whether `given` is of the class `kind`, or of llama-cpp-python's class of that name."""
    return type(given).__name__ == kind.__name__


def disk_mib(cache: Any) -> int:
    """Return the disk space that the argument of `set_cache` asks for."""
    if is_named(cache, LlamaDiskCache):
        return math.ceil(int(cache.capacity_bytes) / 2**20)
    if cache is None or is_named(cache, LlamaRAMCache):
        return 0
    raise RequestError("set_cache takes a LlamaRAMCache or a LlamaDiskCache, and no cache of your own.", "cache")
