"""Reads the `lora` option, and gives each request the adapter that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamasrv.native._options import split_commas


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
