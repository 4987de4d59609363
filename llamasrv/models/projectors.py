"""Finds the projector, the second GGUF file that lets a model see."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from llamasrv._cache import build_once
from llamasrv.errors import ModelError
from llamasrv.models import files
from llamasrv.models.cache import models_dir
from llamasrv.models.names import digest, hub_home, is_repository, local_path, split_choice
from llamasrv.models.sources import Folder, Source

# They are small beside their models, and lose more by quantization.
PREFERRED = ("F16", "BF16", "F32", "Q8_0")


def find_projector(name: str | os.PathLike[str], model: Path, given: str | Path | None) -> Path | None:
    """`given`, which is a file, a folder, a repository or `none`; or else the one that came with the model `name`."""
    if given is None:
        location, _ = split_choice(os.fspath(name))
        is_converted = model.is_relative_to(models_dir())
        return None if is_converted or local_path(location).is_file() else _within(location, None)
    if str(given).lower() == "none":
        return None
    location, choice = split_choice(str(given))
    if local_path(location).is_file():
        return files.checked(local_path(location))
    if (local_path(location).is_dir() or is_repository(location)) and (found := _within(location, choice)):
        return found
    raise ModelError(f"There is no projector at {given}. Give an mmproj GGUF, or a folder or repository that has one.")


def _within(location: str, choice: str | None) -> Path | None:
    if local_path(location).is_dir():
        return _fetch(Folder(local_path(location)), choice)
    # As for the model, a note spares later starts the network. An empty one says that there is no projector.
    note = hub_home(location) / f"projector-{digest(choice and choice.upper())}.path"
    if note.is_file():
        if not (noted := os.fsdecode(note.read_bytes())) or Path(noted).is_file():
            return Path(noted) if noted else None
        note.unlink(missing_ok=True)
    from llamasrv.models.hub import open_repository

    with open_repository(location) as source:
        try:
            found = _fetch(source, choice)
        except ModelError as error:
            raise ModelError(f"{error} To do without images, set mmproj to none.") from error
        if not isinstance(source, Folder):  # Offline, the files at hand may not be all that there are.
            with suppress(ModelError):
                build_once(note, lambda scratch: scratch.write_bytes(os.fsencode(found or "")))
        return found


def _fetch(source: Source, choice: str | None) -> Path | None:
    names = [file for file in source.files if PurePosixPath(file.lower()).match("*mmproj*.gguf")]
    if not names:
        return None
    choice = choice or next((kind for kind in PREFERRED if files.matching(names, kind)), None)
    return files.checked(source.fetch(files.choose(names, choice, source.name)))
