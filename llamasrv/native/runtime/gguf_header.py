"""Reads the sizes and types of a GGUF's tensors from its header, without loading the model."""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.runtime import logs


def _shard_paths(path: Path) -> list[Path]:
    """Return the existing files of a GGUF: all shards of a split one (`NAME-00001-of-00003.gguf`), or else itself."""
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        stem, count = split.groups()
        names = [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]
    else:
        names = [path.name]
    return [shard for shard in map(path.with_name, names) if shard.exists()]


def file_bytes(path: Path) -> int:
    """Return the size of a GGUF, with all shards of a split one together."""
    return sum(shard.stat().st_size for shard in _shard_paths(path))


class FileVersion(NamedTuple):
    """What changes when a file is replaced or written. It stands in for a hash, which would take minutes."""

    path: str
    inode: int
    size: int
    modified: int
    changed: int
    """Unlike the time of modification, this is not carried over by `cp -p`, `rsync` or an archive."""


def file_versions(path: Path) -> tuple[FileVersion, ...]:
    """Return the current version of each file of a GGUF."""
    versions = []
    for shard in _shard_paths(path):
        with suppress(FileNotFoundError):
            file = shard.stat()
            versions.append(
                FileVersion(str(shard.resolve()), file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
            )
    return tuple(versions)


class TensorInfo(NamedTuple):
    """A tensor's name, ggml type and size in bytes."""

    name: str
    type: int
    size: int


def tensor_bytes(path: Path) -> dict[str, int]:
    """Return the size of each tensor, by name."""
    return {tensor.name: tensor.size for tensor in _tensors(path)}


def bytes_by_type(path: Path) -> dict[int, int]:
    """Return the total size of the tensors of each ggml type."""
    sizes = Counter[int]()
    for tensor in _tensors(path):
        sizes[tensor.type] += tensor.size
    return sizes


def _tensors(path: Path) -> list[TensorInfo]:
    return _read_tensors(path, file_versions(path))


# One load asks several times, and parsing a header's vocabulary takes tens of milliseconds.
@lru_cache(maxsize=8)
def _read_tensors(path: Path, _versions: tuple[FileVersion, ...]) -> list[TensorInfo]:
    tensors = []
    for shard in _shard_paths(path):
        with logs.captured_errors() as errors:
            header = raw.gguf_init_from_file(os.fsencode(shard), raw.gguf_init_params(no_alloc=True))
        if not header:
            raise ModelError(f"Cannot load {shard}: {logs.reason(errors)}")
        for index in range(raw.gguf_get_n_tensors(header)):
            name = raw.gguf_get_tensor_name(header, index).decode(errors="replace")
            type_, size = raw.gguf_get_tensor_type(header, index), raw.gguf_get_tensor_size(header, index)
            tensors.append(TensorInfo(name, type_, size))
        raw.gguf_free(header)
    return tensors
