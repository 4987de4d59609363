"""Resolves a model's name to its GGUF file. Slow imports wait until something must be downloaded or converted."""

from __future__ import annotations

import os
import re
from pathlib import Path

from llamasrv._cache import announce
from llamasrv.errors import ModelError
from llamasrv.models import files
from llamasrv.models.paths import digest, models_dir, read_pointer, repository_dir, write_pointer
from llamasrv.models.sources import Folder, Source

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DEFAULT_TYPE = "Q8_0"

_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_WEIGHT_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors")
_CONVERTER_INPUTS = (".safetensors", ".json", ".jinja", ".bin", ".model")


def resolve(name: str | os.PathLike[str]) -> Path:
    """Return the GGUF file for `name`, downloading and converting it first if needed.

    `name` is a GGUF file, a folder, or a Hub repository as `org/repo`. The last two may end in `:Q4_K_M`.
    """
    text = os.fspath(name)
    if not text.strip():
        raise ModelError(f"The model's name is empty. Give a .gguf file, a folder or a name like {DEFAULT_MODEL}.")
    try:
        location, choice = split_choice(text)
        path = local_path(location)
        if path.is_dir():
            return _from_folder(Folder(path), choice)
        if path.is_file():
            if choice:
                raise ModelError(f"{path} is a file, so there is nothing for :{choice} to choose. Leave it out.")
            return files.checked(path)
        if isinstance(name, str) and is_repository(location):
            return _from_hub(location, choice)
    except OSError as error:
        raise ModelError(f"Cannot read the model {text}: {error}") from error
    raise ModelError(_not_found(location))


def resolve_adapter(name: str) -> Path:
    """Like `resolve`, for a LoRA adapter."""
    if (local_path(name) / "adapter_config.json").is_file() and not files.models_among(Folder(local_path(name)).files):
        raise ModelError(f"{name} is a PEFT adapter. Convert it with llama.cpp's convert_lora_to_gguf.py.")
    return resolve(name)


def is_repository(location: str) -> bool:
    """Whether `location` has the form `org/repo` and does not look like a weights file."""
    return bool(_REPOSITORY.fullmatch(location)) and not location.lower().endswith(_WEIGHT_SUFFIXES)


def local_path(location: str) -> Path:
    """Return `location` as an absolute path, with `~` expanded."""
    # Symlinks are not resolved: in the Hub's cache, only the links have the file names by which shards are found.
    return Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 - Path.expanduser raises for an unknown user


def split_choice(text: str) -> tuple[str, str | None]:
    """Split `location:choice`, as in `org/repo:Q4_K_M`. An existing path that contains a colon is not split."""
    location, _, choice = text.rpartition(":")
    if (
        location
        and not local_path(text).exists()
        and (_REPOSITORY.fullmatch(location) or local_path(location).exists())
    ):
        return location, choice or None
    return text, None


def _not_found(location: str) -> str:
    if "://" in location:
        return f"{location} is a URL. Name a Hub repository as org/repo or org/repo:Q4_K_M, or download the file first."
    path = local_path(location)
    return f"There is no model file or folder at {path}. Check the path, or name a Hub repository: org/repo."


def _from_folder(folder: Folder, choice: str | None) -> Path:
    """Return the folder's GGUF, or convert its checkpoint and delete conversions of its older versions."""
    if found := _existing_gguf(folder, choice):
        return found
    root = folder.root.resolve()
    cache_folder = models_dir() / "folders" / digest(root)
    inputs = [(file, (root / file).stat()) for file in folder.files if file.endswith(_CONVERTER_INPUTS)]
    version = digest([(file, stat.st_size, stat.st_mtime_ns) for file, stat in inputs])
    target = _converted_path(cache_folder / version, root.name, choice)
    if not target.is_file():
        _convert(folder, choice, target)
        for stale in cache_folder.glob("*/*"):
            if stale.parent != target.parent and stale.suffix != ".lock":
                stale.unlink(missing_ok=True)
    return target


def _from_hub(repository: str, choice: str | None) -> Path:
    cache_folder = repository_dir(repository)
    target = _converted_path(cache_folder, repository.partition("/")[2], choice)
    if target.is_file():
        return target
    pointer = cache_folder / f"{digest(choice and choice.upper())}.path"
    if pointer.is_file():
        cached = read_pointer(pointer)
        if cached and all(cached.with_name(shard).is_file() for shard in files.shard_names(cached.name)):
            return cached
        pointer.unlink(missing_ok=True)
    from llamasrv.models.hub import open_repository

    with open_repository(repository) as source:
        if found := _existing_gguf(source, choice) or _published_gguf(source, choice):
            write_pointer(pointer, found)
            return found
        return _convert(source, choice, target)


def _existing_gguf(source: Source, choice: str | None) -> Path | None:
    """Return the GGUF in `source` that matches `choice`, or None if the checkpoint must be converted."""
    models = files.models_among(source.files)
    convertible = "config.json" in source.files and any(file.endswith(".safetensors") for file in source.files)
    if convertible and not files.matching(models, choice):
        return None
    if not models:
        if "config.json" in source.files:
            return None  # The converter can name the architecture, and say what is missing.
        raise ModelError(
            f"{source.name} holds no model: no GGUF file, and no config.json with safetensors. "
            "Name the folder or repository that has them."
        )
    shards = [source.fetch(shard) for shard in files.shard_names(files.choose(models, choice, source.name))]
    return files.checked(shards[0])


def _published_gguf(source: Source, choice: str | None) -> Path | None:
    """Download the GGUF that a checkpoint's publisher or ggml-org made of it, if either has one of this type."""
    from llamasrv.models.convert import is_bert
    from llamasrv.models.hub import gguf_repositories

    if isinstance(source, Folder) or is_bert(source):  # A folder here is the Hub's cache, offline.
        return None
    for repository in gguf_repositories(source.name):
        models = files.models_among(repository.files)
        found = files.matching(models, choice or DEFAULT_TYPE) or ([] if choice else files.matching(models, None))
        if len(found) == 1:
            try:
                return _existing_gguf(repository, found[0])
            except ModelError as error:
                announce(str(error))
    return None


def _converted_path(folder: Path, name: str, choice: str | None) -> Path:
    return folder / f"{name}-{re.sub(r'[^A-Z0-9_]', '-', _file_type(choice))}.gguf"


def _file_type(choice: str | None) -> str:
    return (choice or DEFAULT_TYPE).upper()


def _convert(source: Source, choice: str | None, target: Path) -> Path:
    from llamasrv.models.convert import convert

    return convert(source, _file_type(choice), target)
