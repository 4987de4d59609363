"""The shared table of token recycling on disk. It holds only what the model wrote by itself."""

from __future__ import annotations

import hashlib
import logging
import threading
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llamasrv._cache import build_once, cache_dir
from llamasrv.errors import ModelError
from llamasrv.native.speculative.recycling import Table
from llamasrv.native.weights import Weights

logger = logging.getLogger("llamasrv.engine")

# Increase this whenever `recycling.c` changes its entries or its hash.
FORMAT_VERSION = 1
# 14.7 MB, which is room for all the contexts of a whole fill.
N_ENTRIES = 2**18


@dataclass
class Progress:
    """How much has gone into a table."""

    prompts: int = 0
    tokens: int = 0
    seconds: float = 0


class TableFile:
    """One model's file. Its quantizations share it."""

    def __init__(self, model: Weights) -> None:
        identity = model.architecture, model.metadata.get("general.name"), model.n_layer, model.n_embd, model.vocab.size
        name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        self.path = cache_dir() / "recycling" / f"v{FORMAT_VERSION}" / f"{name}.npz"

    def load(self) -> tuple[Table | None, Progress]:
        """Return the table, or None if there is none or it is damaged. It is then filled again."""
        table = Table(N_ENTRIES)
        try:
            with np.load(self.path) as saved:
                table.data[:] = saved["entries"]
                prompts, tokens, seconds = saved["progress"].tolist()
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            return None, Progress()
        return table, Progress(int(prompts), int(tokens), seconds)

    def save(self, table: Table, progress: Progress) -> threading.Thread:
        """Start to write a copy of the table, on a thread of its own so that no request waits for the disk."""
        write = partial(_write, table.data.copy(), np.array([progress.prompts, progress.tokens, progress.seconds]))
        thread = threading.Thread(target=self._replace, args=[write], name="llamasrv-table", daemon=False)
        thread.start()
        return thread

    def _replace(self, write: partial[None]) -> None:
        try:
            build_once(self.path, write, is_built=lambda _: False)
        except ModelError as error:
            logger.warning("The token recycling table will be filled again at the next start. %s", error)


def _write(entries: NDArray[np.uint8], progress: NDArray[np.float64], path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, entries=entries, progress=progress)
