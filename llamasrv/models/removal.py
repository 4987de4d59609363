"""Deletes downloaded and converted models from llamasrv's cache and from the Hub's."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from llamasrv.errors import ModelError
from llamasrv.models import files
from llamasrv.models.downloaded import converted_folders, versions_of
from llamasrv.models.names import local_path
from llamasrv.models.paths import hub_cache, hub_folder, models_dir, receipt
from llamasrv.models.stores import stored_model


def files_of(name: str) -> tuple[list[Path], list[Path]]:
    """Return the files that deleting the model `name` removes, and the weights that it was converted from.

    A projector goes with the last model that uses it. A file outside both caches is the user's own, and is refused.
    """
    if (path := local_path(name)) in converted_folders():
        return _with_projectors([path], path.parent), []
    if path.exists():
        raise ModelError(f"{path} is your own file or folder, and only what `llamasrv list` names is deleted.")
    if stored := stored_model(name):
        raise ModelError(f"{name} is in another program's store, where nothing is deleted: {stored.location}")
    versions = versions_of(name)
    shards = [model.path.with_name(shard) for model in versions for shard in files.shard_names(model.path.name)]
    repository, path = versions[0].repository, versions[0].path
    if path.is_relative_to(models_dir()):
        return _with_projectors(shards, path.parent), checkpoint_files(repository)
    return _with_projectors(shards, hub_folder(repository)), []


def checkpoint_files(repository: str) -> list[Path]:
    """Return the weights, other than GGUFs, that the Hub's cache has of a repository."""
    patterns = "snapshots/*/*.safetensors", "snapshots/*/pytorch_model*.bin"
    return [file for pattern in patterns for file in hub_folder(repository).glob(pattern) if file.is_file()]


def from_other_programs(paths: Iterable[Path]) -> list[Path]:
    """Return those of `paths` that are in the Hub's cache, but are not known to be llamasrv's downloads."""
    return [path for path in paths if path.is_relative_to(hub_cache()) and not receipt(path).exists()]


def total_bytes(paths: Iterable[Path]) -> int:
    """Return the disk space of files, counting once those that are links to the same."""
    return sum(file.stat().st_size for file in {path.resolve() for path in paths})


def delete(paths: list[Path]) -> None:
    """Delete files. In the Hub's cache each is a link, whose blob goes too unless another link still needs it."""
    for path in paths:
        blob = path.resolve()
        path.unlink(missing_ok=True)
        snapshots = next((folder for folder in path.parents if folder.name == "snapshots"), None)
        is_cached_blob = snapshots and blob.is_relative_to(snapshots.parents[1].resolve())
        if snapshots and is_cached_blob and not _is_linked(blob, snapshots.parents[1]):
            blob.unlink(missing_ok=True)
        if not blob.exists():
            receipt(blob).unlink(missing_ok=True)


def _is_linked(blob: Path, hub_cache: Path) -> bool:
    return any(link.is_symlink() and link.resolve() == blob for link in hub_cache.glob("*/snapshots/**/*"))


def _with_projectors(model_files: list[Path], folder: Path) -> list[Path]:
    others = [path for path in folder.rglob("*.gguf") if path not in model_files and path.is_file()]
    projectors = [path for path in others if files.projectors_among([path.name])]
    return model_files if files.models_among(path.name for path in others) else model_files + projectors
