"""Reads a GGUF's tensors and a sample of its tokens from its header, without loading the model."""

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

MAX_PADDING_TOKENS = 512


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


class Contents(NamedTuple):
    """What a GGUF holds."""

    architecture: str
    sizes: dict[str, int]
    """The bytes of each tensor, by name."""
    types: dict[str, int]
    """The ggml type of each tensor, by name."""
    bytes_by_type: dict[int, int]
    """The total size of the tensors of each ggml type."""
    n_vocab: int
    token_sample: dict[int, bytes]
    """The texts of up to 2,048 tokens, by id."""

    @property
    def has_mtp_weights(self) -> bool:
        return any(".nextn.eh_proj." in name for name in self.sizes)

    @property
    def lacks_trunk(self) -> bool:
        """Whether it has MTP layers alone."""
        return self.has_mtp_weights and not any(name.startswith("blk.0.") for name in self.sizes)

    def has_tokens_of(self, other: Contents) -> bool:
        """Return whether two vocabularies agree, on a sample. Their sizes may differ by unused padding tokens."""
        agree = all(other.token_sample.get(token, text) == text for token, text in self.token_sample.items())
        return agree and abs(self.n_vocab - other.n_vocab) <= MAX_PADDING_TOKENS


def read_contents(path: Path) -> Contents:
    """Read a GGUF, with all shards of a split one. llama.cpp may abort on a damaged file."""
    return _read_contents(path, file_versions(path))


# One load asks several times, and parsing a header's vocabulary takes tens of milliseconds.
@lru_cache(maxsize=8)
def _read_contents(path: Path, _versions: tuple[FileVersion, ...]) -> Contents:
    architecture, sizes, types, by_type, n_vocab, sample = "", {}, {}, Counter[int](), 0, {}
    for shard in _shard_paths(path):
        with logs.captured_errors() as errors:
            header = raw.gguf_init_from_file(os.fsencode(shard), raw.gguf_init_params(no_alloc=True))
        if not header:
            raise ModelError(logs.reason(errors))
        for index in range(raw.gguf_get_n_tensors(header)):
            name = raw.gguf_get_tensor_name(header, index).decode(errors="replace")
            sizes[name], types[name] = raw.gguf_get_tensor_size(header, index), raw.gguf_get_tensor_type(header, index)
            by_type[types[name]] += sizes[name]
        if (key := _find(header, b"general.architecture", raw.GGUF_TYPE_STRING)) is not None:
            architecture = raw.gguf_get_val_str(header, key).decode(errors="replace")
        key = _find(header, b"tokenizer.ggml.tokens", raw.GGUF_TYPE_ARRAY)
        if key is not None and raw.gguf_get_arr_type(header, key) == raw.GGUF_TYPE_STRING:
            n_vocab = raw.gguf_get_arr_n(header, key)
            # The stride is a power of two, so that vocabularies of different sizes have samples in common.
            tokens = range(0, n_vocab, 1 << (n_vocab // 2048).bit_length())
            sample = {token: raw.gguf_get_arr_str(header, key, token) for token in tokens}
        raw.gguf_free(header)
    return Contents(architecture, sizes, types, by_type, n_vocab, sample)


def _find(header: int, name: bytes, kind: int) -> int | None:
    key = raw.gguf_find_key(header, name)
    return key if key >= 0 and raw.gguf_get_kv_type(header, key) == kind else None
