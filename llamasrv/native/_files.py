"""What a GGUF holds, read without loading it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from llamasrv.errors import ModelError
from llamasrv.native import _log, raw


def _parts(path: Path) -> list[Path]:
    split = re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", path.name)
    names = [f"{split[1]}-{n + 1:05}{split[2]}" for n in range(int(split[3]))] if split else [path.name]
    return [part for part in map(path.with_name, names) if part.exists()]


def file_bytes(path: Path) -> int:
    """The size of a GGUF, all parts of a split one together."""
    return sum(part.stat().st_size for part in _parts(path))


def tensor_bytes(path: Path) -> dict[str, int]:
    """The size of each tensor, by name."""
    sizes = {}
    for part in _parts(path):
        with _log.captured_errors() as errors:
            header = raw.gguf_init_from_file(os.fsencode(part), raw.gguf_init_params(no_alloc=True))
        if not header:
            raise ModelError(f"Cannot load {part}: {_log.reason(errors)}")
        for index in range(raw.gguf_get_n_tensors(header)):
            name = raw.gguf_get_tensor_name(header, index).decode(errors="replace")
            sizes[name] = raw.gguf_get_tensor_size(header, index)
        raw.gguf_free(header)
    return sizes
