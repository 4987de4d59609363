"""From a model's name to its GGUF file. Heavy imports wait until something must be downloaded or converted."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from llamasrv._cache import build_once
from llamasrv.errors import ModelError
from llamasrv.models import files
from llamasrv.models.cache import models_dir
from llamasrv.models.sources import Folder, Source

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_TYPE = "Q8_0"

_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_WEIGHT_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors")
_CONVERTER_INPUTS = (".safetensors", ".json", ".jinja")


def resolve(name: str | os.PathLike[str]) -> Path:
    """The GGUF file for `name`, downloaded and converted first if need be.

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
    """As `resolve`, for a LoRA adapter."""
    if (local_path(name) / "adapter_config.json").is_file() and not files.models_among(Folder(local_path(name)).files):
        raise ModelError(f"{name} is a PEFT adapter. Convert it with llama.cpp's convert_lora_to_gguf.py.")
    return resolve(name)


def is_repository(location: str) -> bool:
    return bool(_REPOSITORY.fullmatch(location)) and not location.lower().endswith(_WEIGHT_SUFFIXES)


def hub_home(repository: str) -> Path:
    """The folder of what is kept about a repository."""
    return models_dir() / "hub" / repository


def local_path(location: str) -> Path:
    # Not resolved: in the Hub's cache, only the links have the names by which shards find each other.
    return Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 - Path.expanduser raises for an unknown user


def split_choice(text: str) -> tuple[str, str | None]:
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
    if found := _ready_made(folder, choice):
        return found
    root = folder.root.resolve()
    home = models_dir() / "folders" / digest(root)
    inputs = [(file, (root / file).stat()) for file in folder.files if file.endswith(_CONVERTER_INPUTS)]
    version = digest([(file, stat.st_size, stat.st_mtime_ns) for file, stat in inputs])
    target = _converted(home / version, root.name, choice)
    if not target.is_file():
        _convert(folder, choice, target)
        for stale in home.glob("*/*"):
            if stale.parent != target.parent and stale.suffix != ".lock":
                stale.unlink(missing_ok=True)
    return target


def _from_hub(repository: str, choice: str | None) -> Path:
    home = hub_home(repository)
    target = _converted(home, repository.partition("/")[2], choice)
    if target.is_file():
        return target
    # A GGUF download stays in the Hub's cache. A note of its path spares later starts the client and the network.
    note = home / f"{digest(choice and choice.upper())}.path"
    if note.is_file():
        noted = Path(os.fsdecode(note.read_bytes()))
        if all(noted.with_name(shard).is_file() for shard in files.shard_names(noted.name)):
            return noted
        note.unlink(missing_ok=True)
    from llamasrv.models.hub import open_repository

    with open_repository(repository) as source:
        if found := _ready_made(source, choice):
            build_once(note, lambda scratch: scratch.write_bytes(os.fsencode(found)))
            return found
        return _convert(source, choice, target)


def _ready_made(source: Source, choice: str | None) -> Path | None:
    """The GGUF that `choice` means in `source`, or None if it is for the converter to make."""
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


def _converted(folder: Path, name: str, choice: str | None) -> Path:
    return folder / f"{name}-{re.sub(r'[^A-Z0-9_]', '-', _type(choice))}.gguf"


def _type(choice: str | None) -> str:
    return (choice or DEFAULT_TYPE).upper()


def _convert(source: Source, choice: str | None, target: Path) -> Path:
    from llamasrv.models.convert import convert

    return convert(source, _type(choice), target)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
