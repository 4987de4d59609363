"""Where models lie in llamasrv's cache and in the Hub's."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from llamasrv._cache import build_once, cache_dir

# Increase this whenever the cache's layout changes, or the converter would write something else for the same input.
CONVERTER_VERSION = 1
CONVERTER_INPUTS = (".safetensors", ".json", ".jinja", ".bin", ".model")
PROJECTOR = "mmproj-F16.gguf"
"""The file of a converted model's projector, beside the model."""


def models_dir() -> Path:
    """Return the folder in which converted models are cached."""
    return cache_dir() / "models" / f"v{CONVERTER_VERSION}"


def repository_dir(repository: str) -> Path:
    """Return the cache folder for a repository's converted models and pointer files."""
    return models_dir() / "hub" / repository


def hub_cache() -> Path:
    """Return the folder in which the Hub's client keeps its downloads."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def hub_file(path: Path) -> str:
    """Return the name that a file in the Hub's cache has in its repository."""
    return "/".join(path.parts[len(path.parts) - path.parts[::-1].index("snapshots") + 1 :])


def hub_repository(path: Path) -> str | None:
    """Return the repository that a file was downloaded from, or None if it is not in the Hub's cache."""
    snapshots = next((folder for folder in path.parents if folder.name == "snapshots"), None)
    return repository_of(snapshots.parent.name) if snapshots and snapshots.parent.name.startswith("models--") else None


def hub_folder(repository: str) -> Path:
    """Return a repository's folder in the Hub's cache."""
    return hub_cache() / f"models--{repository.replace('/', '--')}"


def repository_of(folder_name: str) -> str:
    return folder_name.removeprefix("models--").replace("--", "/", 1)


def read_pointer(pointer: Path) -> Path | None:
    """Return the download that a pointer file names. An empty file says that the repository has none."""
    return Path(os.fsdecode(target)) if (target := pointer.read_bytes()) else None


def write_pointer(pointer: Path, download: Path | None) -> None:
    """Note where the Hub's client has put a download, so that later starts need no network."""
    build_once(pointer, lambda scratch: scratch.write_bytes(os.fsencode(download or "")), lambda _: False)


def version_file(converted: Path) -> Path:
    """Return the file that says which version of a checkpoint `converted` was made from."""
    return converted.with_suffix(".version")


def receipt(download: Path) -> Path:
    """Return the file that exists if llamasrv, and not another program, put `download` in the Hub's cache."""
    return models_dir() / "receipts" / digest(download.resolve())


def digest(value: object) -> str:
    """Return a short hash of `value`, for use in a file name."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
