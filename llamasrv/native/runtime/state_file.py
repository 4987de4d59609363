"""The format of a saved slot: a magic line, a JSON line, then llama.cpp's own bytes.

llama.cpp's bytes name neither their model nor their build, and it trusts them. So the JSON holds a checksum,
what they were computed with, and the tokens, from which any later release can compute them again.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native.runtime.gguf_header import FileVersion

MAGIC = b"llamasrv-state\n"
VERSION = 1
SETTINGS = ("flash_attn", "type_k", "type_v", "rope_freq_base", "rope_freq_scale")
# These count only when they are set, which keeps the digest of a state that was saved before they existed.
OPTIONAL_SETTINGS = ("override_kv", "rope_scaling", "yarn_")


def identity(loaded: Sequence[FileVersion], options: Mapping[str, object]) -> str:
    """Return a digest of the build, the weights and the context options that KV bytes depend on.

    `loaded` are the files as they were when the weights were read, or none if that is not known. Weights that cannot
    be identified get a digest that matches no other, which only costs a recomputation.
    """
    if not loaded or any(map(_is_overwritten, loaded)):
        return secrets.token_hex(32)
    settings = [value for name, value in sorted(options.items()) if name in SETTINGS]
    optional = {name: value for name, value in options.items() if name.startswith(OPTIONAL_SETTINGS)}
    settings += [[name, value] for name, value in sorted(optional.items()) if value not in (None, {})]
    facts = [raw.library.commit, loaded, settings]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _is_overwritten(loaded: FileVersion) -> bool:
    """Return whether the file has since been written in place, which changes memory-mapped weights too."""
    try:
        file = Path(loaded.path).stat()
    except OSError:
        return False
    return file.st_ino == loaded.inode and (file.st_size, file.st_mtime_ns) != (loaded.size, loaded.modified)


def _checksum(tokens: list[int], cache: NDArray[np.uint8]) -> str:
    digest = hashlib.sha256(json.dumps(tokens).encode())
    digest.update(cache.data)
    return digest.hexdigest()


def pack(tokens: list[int], made_with: str, cache: NDArray[np.uint8]) -> bytes:
    """Return the bytes of a saved slot. `made_with` is from `identity`."""
    header = {"version": VERSION, "tokens": tokens, "made_with": made_with, "sha256": _checksum(tokens, cache)}
    return b"".join([MAGIC, json.dumps(header).encode(), b"\n", cache.data])


def unpack(saved: bytes, made_with: str) -> tuple[list[int], NDArray[np.uint8] | None]:
    """Return the tokens, and the KV cache if it is intact and was made with the same `identity`."""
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
