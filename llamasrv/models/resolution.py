"""Resolves a model's name to its GGUF file. Slow imports wait until something must be downloaded or converted."""

from __future__ import annotations

import os
import re
from pathlib import Path

from llamasrv._cache import announce, build_once
from llamasrv.errors import ModelError
from llamasrv.models import files, ollama, paths
from llamasrv.models.downloaded import all_versions
from llamasrv.models.names import DEFAULT_MODEL, is_repository, local_path, split_choice
from llamasrv.models.paths import digest, models_dir, read_pointer, repository_dir, write_pointer
from llamasrv.models.sources import Folder, Source
from llamasrv.models.stores import stored_model
from llamasrv.native.devices import machine

DEFAULT_TYPE = "Q8_0"
# The share of a machine's memory that weights may take. The KV cache and other programs need the rest.
MAX_MEMORY_SHARE = 0.8


def resolve(name: str | os.PathLike[str]) -> Path:
    """Return the GGUF file for `name`, downloading and converting it first if needed.

    `name` is a GGUF file, a model that Ollama or LM Studio has, a folder, or a Hub repository as `org/repo` or as a
    URL. The last two may end in `:Q4_K_M`.
    """
    text = os.fspath(name)
    if not text.strip():
        raise ModelError(f"The model's name is empty. Give a .gguf file, a folder or a name like {DEFAULT_MODEL}.")
    try:
        if file := local_file(name):
            return file
        location, choice = split_choice(text)
        path = local_path(location)
        if path.is_dir():
            return _from_folder(Folder(path), choice)
        if path.is_file():
            raise ModelError(f"{path} is a file, so there is nothing for a tag to choose. Leave that out.")
        if isinstance(name, str) and is_repository(location):
            return _from_hub(location, choice)
    except OSError as error:
        raise ModelError(f"Cannot read the model {text}: {error}") from error
    raise ModelError(_not_found(location))


def local_file(name: str | os.PathLike[str]) -> Path | None:
    """Return the GGUF of a name that is a file, or a model in another program's store."""
    path = model.location if (model := stored_model(name)) else local_path(os.fspath(name))
    if ollama.is_manifest(path):
        path = ollama.read_manifest(path).weights
    return files.checked(path) if model or path.is_file() else None


def resolve_adapter(name: str) -> Path:
    """Like `resolve`, for a LoRA adapter."""
    if (local_path(name) / "adapter_config.json").is_file() and not files.models_among(Folder(local_path(name)).files):
        raise ModelError(f"{name} is a PEFT adapter. Convert it with llama.cpp's convert_lora_to_gguf.py.")
    return resolve(name)


def cached(repository: str, choice: str | None) -> Path | None:
    """Return the GGUF that a name on the Hub resolved to before, if it is still there."""
    if (converted := _converted_path(repository_dir(repository), repository, choice)).is_file():
        return converted
    if not (pointer := _pointer(repository, choice)).is_file() or not (path := read_pointer(pointer)):
        return None
    return path if all(path.with_name(shard).is_file() for shard in files.shard_names(path.name)) else None


def _not_found(location: str) -> str:
    if "://" in location:
        return f"{location} is a URL, but not of a model on the Hugging Face Hub. Download the file first."
    path = local_path(location)
    advice = "Check the path, or give a name that `llamasrv list` shows, or a Hub repository: org/repo."
    return f"There is no model file or folder at {path}. {advice}"


def _from_folder(folder: Folder, choice: str | None) -> Path:
    """Return the folder's GGUF, or convert its checkpoint and delete conversions of its older versions."""
    if found := _existing_gguf(folder, choice):
        return found
    root = folder.root.resolve()
    cache_folder = models_dir() / "folders" / digest(root)
    inputs = [(file, (root / file).stat()) for file in folder.files if file.endswith(paths.CONVERTER_INPUTS)]
    version = digest([(file, stat.st_size, stat.st_mtime_ns) for file, stat in inputs])
    target = _converted_path(cache_folder / version, root.name, choice)
    if not target.is_file():
        _convert(folder, choice, target)
        for stale in cache_folder.glob("*/*"):
            if stale.parent != target.parent and stale.suffix != ".lock":
                stale.unlink(missing_ok=True)
    return target


def _from_hub(repository: str, choice: str | None) -> Path:
    if found := cached(repository, choice):
        return found
    if choice is None and (found := already_here(repository)):
        return found
    from llamasrv.models.hub import open_repository

    with open_repository(repository) as source:
        if found := _existing_gguf(source, choice) or _published_gguf(source, choice):
            write_pointer(_pointer(repository, choice), found)
            return found
        target = _convert(source, choice, _converted_path(repository_dir(repository), repository, choice))
        if version := getattr(source, "checkpoint_version", None):
            build_once(paths.version_file(target), lambda scratch: scratch.write_text(version), lambda _: False)
        return target


def _pointer(repository: str, choice: str | None) -> Path:
    return repository_dir(repository) / f"{digest(choice and choice.upper())}.path"


def already_here(repository: str) -> Path | None:
    """Return the best quantization of a repository that is on this machine, if it has only one model."""
    # A checkpoint's name may have led to the GGUFs of another repository.
    fetched = map(read_pointer, repository_dir(repository).glob("*.path"))
    repositories = {repository, *(paths.hub_repository(path) for path in fetched if path)}
    here = {model.path.name: model.path for name in repositories if name for model in all_versions(name)}
    models = files.models_among(here)
    return here[min(models, key=files.rank)] if models and files.are_one_model(models) else None


def _existing_gguf(source: Source, choice: str | None) -> Path | None:
    """Return the GGUF in `source` that matches `choice`, or None if the checkpoint must be converted."""
    models = files.models_among(source.files)
    if (heads := files.heads_among(source.files)) and (not models or files.head_kind(choice or "")):
        models = heads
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
    file = _choose(source, models, choice)
    shards = [source.fetch(shard) for shard in files.shard_names(file)]
    return files.checked(shards[0])


def _choose(source: Source, models: list[str], choice: str | None) -> str:
    """Return the file of `choice`, or else the best that fits this machine. Warns before a download that will not."""
    if not source.sizes:
        return files.choose(models, choice, source.name)
    limit = MAX_MEMORY_SHARE * (memory := machine.total_memory())
    # Of two files with equally good types, the larger is the more exact.
    largest_first = sorted(models, key=lambda model: -files.total_size(model, source.sizes))
    file = files.choose(models if choice else files.fitting(largest_first, source.sizes, limit), choice, source.name)
    if (size := files.total_size(file, source.sizes)) > limit:
        sizes = f"it has {size / 1e9:.1f} GB, and RAM and GPUs have {memory / 1e9:.1f} GB"
        announce(f"{source.name}/{file} will not fit this machine: {sizes}. It would be read from disk, slowly.")
    return file


def _published_gguf(source: Source, choice: str | None) -> Path | None:
    """Download the GGUF that a checkpoint's publisher or ggml-org made of it, if either has one of this type."""
    from llamasrv.models.convert import is_bert
    from llamasrv.models.hub import gguf_repositories

    if isinstance(source, Folder) or is_bert(source):  # A folder here is the Hub's cache, offline.
        return None
    for repository in gguf_repositories(source.name):
        models = files.models_among(repository.files)
        if not choice:
            models = files.fitting(models, repository.sizes, MAX_MEMORY_SHARE * machine.total_memory())
        found = files.matching(models, choice or DEFAULT_TYPE) or ([] if choice else files.matching(models, None))
        if len(found) == 1:
            try:
                return _existing_gguf(repository, found[0])
            except ModelError as error:
                announce(str(error))
    return None


def _converted_path(folder: Path, name: str, choice: str | None) -> Path:
    return folder / f"{name.rpartition('/')[2]}-{re.sub(r'[^A-Z0-9_]', '-', _file_type(choice))}.gguf"


def _file_type(choice: str | None) -> str:
    return (choice or DEFAULT_TYPE).upper()


def _convert(source: Source, choice: str | None, target: Path) -> Path:
    from llamasrv.models.convert import convert

    return convert(source, _file_type(choice), target)
