"""The interface that a local folder and a Hub repository share: a list of files, and a way to get one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from llamasrv.errors import ModelError

# Repositories keep quantizations and pooling settings one folder down. Going deeper could walk a whole disk.
_FOLDER_DEPTH = 1


class Source(Protocol):
    """A folder or repository that holds a model's files."""

    name: str
    files: list[str]
    """Relative paths, with forward slashes."""
    sizes: Mapping[str, int]
    """The bytes of each file that would have to be downloaded."""

    def fetch(self, file: str) -> Path:
        """Return the local path of `file`, downloading it if needed."""


class Folder:
    """A local folder as a `Source`."""

    def __init__(self, root: Path, name: str | None = None, depth: int = _FOLDER_DEPTH) -> None:
        self.root = root
        self.name = name or str(root)
        self.files = sorted(_list(root, depth))
        self.sizes: Mapping[str, int] = {}

    def fetch(self, file: str) -> Path:
        path = self.root / file
        if not path.is_file():
            raise ModelError(f"{self.name} lacks {file}: there is no such file in {self.root}. Download it again.")
        return path


def _list(folder: Path, depth: int) -> list[str]:
    files = []
    for entry in folder.iterdir():
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            files.append(entry.name)
        elif depth and os.access(entry, os.R_OK | os.X_OK):
            files += [f"{entry.name}/{name}" for name in _list(entry, depth - 1)]
    return files
