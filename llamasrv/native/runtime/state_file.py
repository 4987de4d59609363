"""The format of a saved slot: a magic line, a JSON line, then llama.cpp's own bytes.

llama.cpp's bytes name neither their model nor their build, and it trusts them. So the JSON holds a checksum,
what they were computed with, and the tokens, from which any later release can compute them again.
"""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import RequestError
from llamasrv.native import raw

if TYPE_CHECKING:
    from llamasrv.native.context import Context

MAGIC = b"llamasrv-state\n"
VERSION = 1
SETTINGS = ("flash_attn", "type_k", "type_v", "rope_freq_base", "rope_freq_scale")


def identity(context: Context) -> str:
    # Size and time stand in for a hash of the weights: a false mismatch only costs a recomputation.
    file = context.model.path.stat()
    settings = [value for name, value in sorted(context.options.items()) if name in SETTINGS]
    facts = [raw.library.commit, str(context.model.path.resolve()), file.st_size, file.st_mtime_ns, settings]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _checksum(tokens: list[int], cache: NDArray[np.uint8]) -> str:
    digest = hashlib.sha256(json.dumps(tokens).encode())
    digest.update(cache.data)
    return digest.hexdigest()


def pack(tokens: list[int], made_with: str, cache: NDArray[np.uint8]) -> bytes:
    header = {"version": VERSION, "tokens": tokens, "made_with": made_with, "sha256": _checksum(tokens, cache)}
    return b"".join([MAGIC, json.dumps(header).encode(), b"\n", cache.data])


def unpack(saved: bytes, made_with: str) -> tuple[list[int], NDArray[np.uint8] | None]:
    """The tokens, and the cache if it is whole and fits this context."""
    if not saved.startswith(MAGIC):
        raise RequestError("These bytes are not a state saved by llamasrv.")
    try:
        end = saved.index(b"\n", len(MAGIC))
        header = json.loads(saved[len(MAGIC) : end])
        version, tokens = int(header["version"]), list(header["tokens"])
    except (ValueError, KeyError, TypeError):
        raise RequestError("This saved state is damaged: its tokens cannot be read.") from None
    if version > VERSION:
        raise RequestError(f"This state has format version {version}; upgrade llamasrv to restore it.")
    cache = np.frombuffer(saved, np.uint8, offset=end + 1)
    is_usable = header.get("made_with") == made_with and header.get("sha256") == _checksum(tokens, cache)
    return tokens, cache if is_usable else None
