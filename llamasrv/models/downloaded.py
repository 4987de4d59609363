"""Lists the models that are on this machine: those that llamasrv has converted, and the GGUFs in the Hub's cache."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llamasrv.models import files
from llamasrv.models.names import models_dir
from llamasrv.models.sources import Folder
from llamasrv.native.runtime.gguf_header import file_bytes


class Downloaded(NamedTuple):
    """A GGUF that loads with no download."""

    repository: str
    choice: str
    """Its quantization, or else its file name."""
    path: Path
    n_bytes: int

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.choice}"


def hub_cache() -> Path:
    """Return the folder in which the Hub's client keeps its downloads."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def downloaded_models() -> list[Downloaded]:
    """Return the models in both caches, by name. Of several versions of one, the newest stands for all."""
    by_age = sorted((*_converted(), *_in_hub_cache()), key=lambda model: model.path.stat().st_mtime)
    return sorted({model.name: model for model in by_age}.values())


def _converted() -> Iterator[Downloaded]:
    for path in models_dir().glob("hub/*/*/*.gguf"):
        if files.models_among([path.name]):
            repository, choice = f"{path.parts[-3]}/{path.parts[-2]}", path.stem.rpartition("-")[2]
            yield Downloaded(repository, choice, path, file_bytes(path))


def _in_hub_cache() -> Iterator[Downloaded]:
    for snapshot in hub_cache().glob("models--*/snapshots/*/"):
        repository = snapshot.parts[-3].removeprefix("models--").replace("--", "/", 1)
        names = files.models_among(Folder(snapshot).files)
        for name in names:
            if all((snapshot / shard).is_file() for shard in files.shard_names(name)):
                quantization = files.quantization(name)
                choice = quantization if quantization and files.matching(names, quantization) == [name] else name
                yield Downloaded(repository, choice, snapshot / name, file_bytes(snapshot / name))
