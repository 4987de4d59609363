"""Lists the models that are on this machine: those that llamasrv has converted, and the GGUFs in the Hub's cache."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llamasrv._options import did_you_mean
from llamasrv.errors import ModelError
from llamasrv.models import files
from llamasrv.models.names import is_repository, split_choice
from llamasrv.models.paths import hub_cache, hub_folder, models_dir, read_pointer, repository_dir, repository_of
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


def downloaded_models() -> list[Downloaded]:
    """Return the models in both caches, by name. Of several versions of one, the newest stands for all."""
    return sorted({model.name: model for model in all_versions()}.values())


def all_versions(repository: str = "*/*") -> list[Downloaded]:
    """Return every version of every model in both caches, or of one repository, oldest first."""
    return sorted((*_converted(repository), *_in_hub_cache(repository)), key=lambda model: model.path.stat().st_mtime)


def converted_folders() -> list[Path]:
    """Return the GGUFs that were converted from local folders. They have no name but their path."""
    return sorted(path for path in models_dir().glob("folders/*/*/*.gguf") if files.models_among([path.name]))


def versions_of(name: str) -> list[Downloaded]:
    """Return every version of the one downloaded model that `name` means, in any letter case. Raises otherwise."""
    location, choice = split_choice(name)
    versions = all_versions()
    # A checkpoint's name also stands for the published GGUF that was fetched in its place.
    pointers = repository_dir(location).glob("*.path") if is_repository(location) else ()
    fetched = set(map(read_pointer, pointers))
    names = {
        model.name
        for model in versions
        if (model.repository.lower() == location.lower() or model.path in fetched)
        and (choice or model.choice).lower()
        in (model.choice.lower(), model.path.name.lower(), files.head_kind(model.choice))
    }
    if choice is None:  # A draft head is meant only if it is named, or if the repository has nothing else here.
        names = {name for name in names if not files.head_kind(name.partition(":")[2])} or names
    if not names:
        hint = did_you_mean(name, [model.name for model in versions] + [model.repository for model in versions])
        raise ModelError(f"{name} is not downloaded.{hint} `llamasrv list` shows what is.")
    if len(names) > 1:
        raise ModelError(f"{name} is downloaded in several types. Name one: {', '.join(sorted(names))}")
    return [model for model in versions if model.name in names]


def _converted(pattern: str) -> Iterator[Downloaded]:
    for path in models_dir().glob(f"hub/{pattern}/*.gguf"):
        if files.models_among([path.name]):
            repository, choice = f"{path.parts[-3]}/{path.parts[-2]}", path.stem.rpartition("-")[2]
            yield Downloaded(repository, choice, path, file_bytes(path))


def _in_hub_cache(pattern: str) -> Iterator[Downloaded]:
    for snapshot in hub_cache().glob(f"{hub_folder(pattern).name}/snapshots/*/"):
        repository = repository_of(snapshot.parts[-3])
        listing = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        names = files.models_among(listing)
        for name in (*names, *files.heads_among(listing)):
            if all((snapshot / shard).is_file() for shard in files.shard_names(name)):
                quantization = files.quantization(name)
                choice = quantization if quantization and files.matching(names, quantization) == [name] else name
                yield Downloaded(repository, choice, snapshot / name, file_bytes(snapshot / name))
