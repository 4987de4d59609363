"""Reads a transformers checkpoint: its settings, and its tensors a few rows at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic
import safetensors
from numpy.typing import NDArray

from llamasrv.errors import ModelError
from llamasrv.models.sources import Source

Floats = NDArray[np.float32]
Metadata = dict[str, Any]
Settings = TypeVar("Settings", bound=pydantic.BaseModel)

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_BLOCK_VALUES = 1 << 20
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class UnsupportedError(Exception):
    """Why a checkpoint cannot be converted, as a clause. The pipeline adds the model's name and advice."""


class HandOverError(UnsupportedError):
    """A sound checkpoint that llama.cpp's converter either converts rightly or refuses, where ours cannot."""


@dataclass(frozen=True)
class Tensor:
    """A tensor of the GGUF, not yet read. `blocks` yields its rows in order, in groups."""

    name: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[Floats]]
    keep_f32: bool = False
    """Stays float32, whatever the file's type."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def blocks(self, rows_multiple: int = 1) -> Iterator[Floats]:
        """Yield the rows as float32, in groups whose size is a multiple of `rows_multiple`."""
        # The safetensors library cannot hand bfloat16 to NumPy, so the bytes are read here.
        height, width = self.shape[0], math.prod(self.shape[1:])
        step = max(1, _BLOCK_VALUES // width // rows_multiple) * rows_multiple
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, height, step):
                values = np.fromfile(file, _STORED_AS[self.dtype], min(step, height - start) * width)
                if self.dtype == "BF16":
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                yield values.astype(np.float32, copy=False).reshape(-1, *self.shape[1:])


class CheckpointWeights:
    """The tensors of a checkpoint. An architecture takes those it knows, and any left over are an error."""

    def __init__(self, source: Source) -> None:
        self.remaining: dict[str, StoredTensor] = {}
        for file in weight_files(source):
            self.remaining |= _list_tensors(source.fetch(file))
        self.has_bfloat16 = any(stored.dtype == "BF16" for stored in self.remaining.values())

    def take(self, name: str, *shape: int) -> StoredTensor:
        """Remove and return the tensor `name`, checking its shape and type."""
        stored = self.remaining.pop(name, None)
        if stored is None:
            raise UnsupportedError(f"its weights lack {name}")
        if stored.shape != shape:
            raise UnsupportedError(f"{name} has the shape {stored.shape}, but config.json implies {shape}")
        if stored.dtype not in _STORED_AS:
            raise HandOverError(f"{name} is stored as {stored.dtype}, not as one of {', '.join(_STORED_AS)}")
        return stored

    def copy(self, target: str, name: str, *shape: int, keep_f32: bool = False) -> Tensor:
        """Take the tensor `name`, and return it unchanged as the GGUF tensor `target`."""
        return Tensor(target, shape, self.take(name, *shape).blocks, keep_f32)

    def finish(self, *ignored: str) -> None:
        """Check that every tensor was taken, except those whose names contain one of `ignored`."""
        if unknown := [name for name in self.remaining if not any(part in name for part in ignored)]:
            raise UnsupportedError(f"it has tensors that its architecture does not, such as {unknown[0]}")


def weight_files(source: Source) -> list[str]:
    """Return the names of the checkpoint's safetensors files."""
    if _SINGLE in source.files:
        return [_SINGLE]
    if _INDEX not in source.files:
        raise UnsupportedError(f"it has neither {_SINGLE} nor {_INDEX}")
    shards = sorted(set(read_settings(source, _INDEX, _Index).weight_map.values()))
    if missing := [shard for shard in shards if shard not in source.files]:
        raise ModelError(f"{source.name} is incomplete: it lacks {', '.join(missing)}. Download it again.")
    return shards


class _Index(pydantic.BaseModel):
    weight_map: dict[str, str]


def _list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safetensors.safe_open(path, "numpy"):
            pass  # Opening checks that the header is sound, and that the file is as long as it says.
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is not a whole safetensors file ({error}). Download it again; in a Git clone, run `git lfs pull`."
        ) from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


def read_settings(source: Source, file: str, kind: type[Settings]) -> Settings:
    """Read and validate the JSON in `file`. A missing file reads as an empty object, for optional settings."""
    present = file in source.files
    try:
        return kind.model_validate(json.loads(source.fetch(file).read_bytes()) if present else {})
    except pydantic.ValidationError as error:
        if not present:
            raise UnsupportedError(f"it has no {file}") from error
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        if first["type"] == "missing":
            raise UnsupportedError(f"its {file} lacks {place}") from error
        raise UnsupportedError(f"in {file}, {place} is {first['input']!r:.60}: {first['msg']}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{file} of {source.name} is not valid JSON: {error}. Repair it or download it again."
        ) from error
