"""Finds a vision model's multimodal projector (mmproj), the second GGUF file that encodes images."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from llamasrv.errors import ModelError
from llamasrv.models import files, paths
from llamasrv.models.names import is_repository, local_path, split_choice
from llamasrv.models.sources import Folder, Source
from llamasrv.models.stores import manifest_of, stored_model


def find_projector(name: str | os.PathLike[str], model: Path, given: str | Path | None) -> Path | None:
    """Return the projector to load for the model `name`, which resolved to `model`, or None.

    `given` is a file, a folder, a repository or `none`. Without it, the model's own folder or repository is searched.
    """
    if given is None:
        return _own_projector(name, model)
    if str(given).lower() == "none":
        return None
    location, choice = split_choice(str(given))
    if local_path(location).is_file():
        return files.checked(local_path(location))
    if (local_path(location).is_dir() or is_repository(location)) and (found := _find_in(location, choice, None)):
        return found
    raise ModelError(f"There is no projector at {given}. Give an mmproj GGUF, or a folder or repository that has one.")


def projector_beside(model: Path) -> Path | None:
    """Return the model's projector, if that is in the same folder. Nothing is downloaded."""
    found = files.projector_of(model.name, Folder(model.parent, depth=0).files)
    return model.with_name(found) if found else None


def _own_projector(name: str | os.PathLike[str], model: Path) -> Path | None:
    if manifest := manifest_of(name):
        return manifest.blobs.get("projector")
    if stored := stored_model(name):
        return stored.projector
    if model.is_relative_to(paths.models_dir()):
        return converted if (converted := model.with_name(paths.PROJECTOR)).is_file() else None
    location, _ = split_choice(os.fspath(name))
    if (path := local_path(location)).exists():
        return None if path.is_file() else _find_in(location, None, model.relative_to(path).as_posix())
    # A checkpoint's name may have led to a GGUF in another repository.
    return _find_in(paths.hub_repository(model) or location, None, paths.hub_file(model))


def _find_in(location: str, choice: str | None, model: str | None) -> Path | None:
    """Return the projector in a folder or repository, or None if it has none. `model` is the file that it must suit."""
    if local_path(location).is_dir():
        return _fetch(Folder(local_path(location)), choice, model)
    pointer = paths.repository_dir(location) / f"projector-{paths.digest(model or (choice and choice.upper()))}.path"
    if pointer.is_file() and (not (cached := paths.read_pointer(pointer)) or cached.is_file()):
        return cached
    from llamasrv.models.hub import open_repository

    with open_repository(location) as source:
        try:
            found = _fetch(source, choice, model)
        except ModelError as error:
            raise ModelError(f"{error} To do without images, set mmproj to none.") from error
        if not isinstance(source, Folder):  # Offline, the cached files may be incomplete.
            with suppress(ModelError):
                paths.write_pointer(pointer, found)
        return found


def _fetch(source: Source, choice: str | None, model: str | None) -> Path | None:
    if not (names := files.projectors_among(source.files)):
        return None
    if model:
        file = files.projector_of(model, source.files)
    else:
        file = files.choose(names, choice or files.quantization(names[0]), source.name)
    return files.checked(source.fetch(file)) if file else None
