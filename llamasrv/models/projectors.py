"""Finds a vision model's multimodal projector (mmproj), the second GGUF file that encodes images."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from llamasrv.errors import ModelError
from llamasrv.models import files, paths
from llamasrv.models.names import is_repository, local_path, split_choice
from llamasrv.models.sources import Folder, Source

# Projectors are small compared with their models, and lose more from quantization.
PREFERRED = ("F16", "BF16", "F32", "Q8_0")


def find_projector(name: str | os.PathLike[str], model: Path, given: str | Path | None) -> Path | None:
    """Return the projector to load for the model `name`, which resolved to `model`, or None.

    `given` is a file, a folder, a repository or `none`. Without it, the model's own folder or repository is searched.
    """
    if given is None:
        location, _ = split_choice(os.fspath(name))
        if model.is_relative_to(paths.models_dir()):
            return converted if (converted := model.with_name(paths.PROJECTOR)).is_file() else None
        if local_path(location).exists():
            return None if local_path(location).is_file() else _find_in(location, None)
        # A checkpoint's name may have led to a GGUF in another repository.
        return _find_in(paths.hub_repository(model) or location, None)
    if str(given).lower() == "none":
        return None
    location, choice = split_choice(str(given))
    if local_path(location).is_file():
        return files.checked(local_path(location))
    if (local_path(location).is_dir() or is_repository(location)) and (found := _find_in(location, choice)):
        return found
    raise ModelError(f"There is no projector at {given}. Give an mmproj GGUF, or a folder or repository that has one.")


def _find_in(location: str, choice: str | None) -> Path | None:
    """Return the projector in a folder or repository, or None if it has none."""
    if local_path(location).is_dir():
        return _fetch(Folder(local_path(location)), choice)
    pointer = paths.repository_dir(location) / f"projector-{paths.digest(choice and choice.upper())}.path"
    if pointer.is_file():
        if not (cached := paths.read_pointer(pointer)) or cached.is_file():
            return cached
        pointer.unlink(missing_ok=True)
    from llamasrv.models.hub import open_repository

    with open_repository(location) as source:
        try:
            found = _fetch(source, choice)
        except ModelError as error:
            raise ModelError(f"{error} To do without images, set mmproj to none.") from error
        if not isinstance(source, Folder):  # Offline, the cached files may be incomplete.
            with suppress(ModelError):
                paths.write_pointer(pointer, found)
        return found


def _fetch(source: Source, choice: str | None) -> Path | None:
    names = [file for file in source.files if PurePosixPath(file.lower()).match("*mmproj*.gguf")]
    if not names:
        return None
    choice = choice or next((kind for kind in PREFERRED if files.matching(names, kind)), None)
    return files.checked(source.fetch(files.choose(names, choice, source.name)))
