"""Reads the `lora` option, and gives each request the adapter that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamasrv import native
from llamasrv.errors import RequestError
from llamasrv.models.names import resolve_adapter
from llamasrv.native._adapter import Adapter, load_adapter
from llamasrv.native._options import split_commas

MOST_SCALE = 100


def by_name(given: Any) -> Any:
    """`NAME=FILE` items as a dictionary. A lone file goes by its own name, less the extension."""
    if isinstance(given, Mapping):
        return {name: os.fspath(file) if isinstance(file, os.PathLike) else file for name, file in given.items()}
    items = [given] if isinstance(given, os.PathLike) else split_commas(given)
    if not (isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items)):
        return given
    files: dict[str, str] = {}
    for item in map(os.fspath, items):
        name, _, file = item.partition("=") if "=" in item else (Path(_split_scale(item)[0]).stem, "", item)
        if not (name and file) or name in files:
            raise ValueError(f"{item!r} needs a name of its own and a file, as in sql=sql.gguf or sql=sql.gguf:0.5")
        files[name] = file
    return files


def _split_scale(given: str) -> tuple[str, float]:
    file, _, scale = given.rpartition(":")
    try:
        return (file, float(scale)) if file else (given, 1.0)
    except ValueError:
        return given, 1.0


class Adapters:
    def __init__(self, model: native.Model, given: Mapping[str, str]) -> None:
        self._loaded = {}
        for name, (file, scale) in zip(given, map(_split_scale, given.values()), strict=True):
            if not abs(scale) <= MOST_SCALE:
                raise RequestError(f"The scale of the adapter {name!r} must be within ±{MOST_SCALE}.", "lora")
            self._loaded[name] = load_adapter(model, resolve_adapter(file), scale)

    def choose(self, name: str | None, scale: float | None) -> Adapter | None:
        if name is None:
            if scale is not None:
                raise RequestError("lora_scale is given, but no adapter is chosen.", "lora_scale")
            return None
        if name not in self._loaded:
            known = ", ".join(self._loaded) or "none: give them to LLM as lora"
            raise RequestError(f"There is no adapter named {name[:100]!r}. Loaded: {known}.", "lora")
        adapter = self._loaded[name] if scale is None else self._loaded[name]._replace(scale=scale)
        # At no strength it is the plain model, whose batches and prefixes it may as well share.
        return adapter if adapter.scale else None
