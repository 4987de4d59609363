"""Reads the `lora` option, and gives each request the adapter that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamasrv import native
from llamasrv._options import split_commas
from llamasrv.errors import RequestError
from llamasrv.models.names import resolve_adapter
from llamasrv.native.lora import Adapter, load_adapter

MAX_SCALE = 100


def by_name(given: Any) -> Any:
    """Parse `NAME=FILE` items into a dictionary. A file without a name is named after its stem."""
    if isinstance(given, Mapping):
        return {name: os.fspath(file) if isinstance(file, os.PathLike) else file for name, file in given.items()}
    items = [given] if isinstance(given, os.PathLike) else split_commas(given)
    if not (isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items)):
        return given
    files: dict[str, str] = {}
    for item in map(os.fspath, items):
        if "=" in item:
            name, _, file = item.partition("=")
        else:
            path, _ = split_scale(item)
            name, file = Path(path).stem, item
        if not (name and file) or name in files:
            raise ValueError(f"{item!r} needs a name of its own and a file, as in sql=sql.gguf or sql=sql.gguf:0.5")
        files[name] = file
    return files


def split_scale(given: str) -> tuple[str, float]:
    """Split `FILE:SCALE`. The scale defaults to 1."""
    file, _, scale = given.rpartition(":")
    try:
        return (file, float(scale)) if file else (given, 1.0)
    except ValueError:
        return given, 1.0


class Adapters:
    """The LoRA adapters of one model, by name."""

    def __init__(self, model: native.Model, given: Mapping[str, str]) -> None:
        self._loaded = {}
        for name, (file, scale) in zip(given, map(split_scale, given.values()), strict=True):
            if not abs(scale) <= MAX_SCALE:
                raise RequestError(f"The scale of the adapter {name!r} must be within ±{MAX_SCALE}.", "lora")
            self._loaded[name] = load_adapter(model, resolve_adapter(file), scale)

    def choose(self, name: str | None, scale: float | None) -> Adapter | None:
        """Return the adapter that a request names, at its scale, or None for the base model."""
        if name is None:
            if scale is not None:
                raise RequestError("lora_scale is given, but no adapter is chosen.", "lora_scale")
            return None
        if name not in self._loaded:
            known = ", ".join(self._loaded) or "none: give them to LLM as lora"
            raise RequestError(f"There is no adapter named {name[:100]!r}. Loaded: {known}.", "lora")
        adapter = self._loaded[name] if scale is None else self._loaded[name]._replace(scale=scale)
        # At a scale of 0 it is the base model, whose batches and cached prefixes it can share.
        return adapter if adapter.scale else None
