"""Finds the models in other programs' folders, under the names that those give them. Nothing there is ever written."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from llamasrv._options import as_text
from llamasrv.errors import ModelError
from llamasrv.models import files, ollama
from llamasrv.models.names import local_path, plain
from llamasrv.models.paths import hub_repository
from llamasrv.models.sources import Folder

# This reaches a quantization's folder in LM Studio's tree and in the Hub's cache.
TREE_DEPTH = 4
USUAL_FOLDERS = {
    "Ollama": ("$OLLAMA_MODELS", "~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama"),
    "LM Studio": ("~/.lmstudio/models", "~/.cache/lm-studio/models"),
    "LLAMASRV_MODELS_DIR": ("$LLAMASRV_MODELS_DIR",),
}


class StoredModel(NamedTuple):
    """A model in a folder of models."""

    name: str
    location: Path
    """Its GGUF, or Ollama's manifest of it. Either is a name that loads it."""
    projector: Path | None = None
    """The projector beside a GGUF. A manifest names its own."""


def models_in(folder: Path) -> list[StoredModel]:
    """Return the models that are complete in Ollama's store, or in a tree of GGUFs."""
    for store in (folder, folder / "models", folder / ".ollama" / "models"):
        if (store / "manifests").is_dir():
            return [StoredModel(name, path) for name, path in ollama.manifest_files(store) if _has_weights(path)]
    listing = Folder(folder, depth=TREE_DEPTH).files
    return list(_tree_models(folder, frozenset(name for name in listing if name.lower().endswith(".gguf"))))


def usual_models() -> Iterator[tuple[str, StoredModel]]:
    """Yield the models in the places where Ollama and LM Studio keep theirs, each with its owner. None comes twice."""
    seen = set()
    for owner, folders in USUAL_FOLDERS.items():
        for folder in map(os.path.expandvars, folders):
            with suppress(OSError):
                for model in models_in(local_path(folder)) if folder else ():
                    if model.name not in seen:
                        seen.add(model.name)
                        yield owner, model


def stored_model(name: str | os.PathLike[str]) -> StoredModel | None:
    """Return the model that `name` means in the usual places. An existing path comes first, and so means none."""
    if not isinstance(name, str) or os.path.exists(local_path(name)):  # noqa: PTH110 - Path.exists raises for a long name
        return None
    models = {model.name: model for _, model in usual_models()}
    return models[found] if (found := meant_by(name, models)) else None


def manifest_of(name: str | os.PathLike[str]) -> ollama.Manifest | None:
    """Return Ollama's manifest, if `name` is one of its models or a manifest's path."""
    path = model.location if (model := stored_model(name)) else local_path(os.fspath(name))
    return ollama.read_manifest(path) if ollama.is_manifest(path) else None


def meant_by(asked: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that `asked` means, in any letter case, with or without `:latest` and `@q4_k_m`."""
    if asked in names:
        return asked
    wanted = plain(asked)
    same = [name for name in names if plain(name) == wanted]
    variants = [name for name in names if plain(name).partition("@")[0] == wanted]
    return next(iter(same or sorted(variants, key=files.rank)), None)


def _has_weights(manifest: Path) -> bool:
    try:
        return ollama.read_manifest(manifest).weights.is_file()
    except ModelError:
        return False


@lru_cache(maxsize=8)
def _tree_models(root: Path, listing: frozenset[str]) -> tuple[StoredModel, ...]:
    """Return the models among the files below `root`. Each gets the best name that no other could have."""
    by_home = defaultdict[PurePosixPath, list[str]](list)
    for file in listing:
        by_home[files.home(file)].append(file)
    candidates: dict[str, list[str]] = {}
    for neighbours in by_home.values():
        models = [name for name in files.models_among(neighbours) if listing.issuperset(files.shard_names(name))]
        is_one = files.are_one_model(models)
        candidates |= {model: _names(root, model, has_folder_to_itself=is_one) for model in models}
    counts = Counter(name for names in candidates.values() for name in set(map(plain, names)))
    found = []
    for model, names in candidates.items():
        name = next((name for name in names if counts[plain(name)] == 1), model)
        projector = files.projector_of(model, by_home[files.home(model)])
        found.append(StoredModel(as_text(name), root / model, root / projector if projector else None))
    return tuple(sorted(found, key=lambda model: model.name))


def _names(root: Path, model: str, *, has_folder_to_itself: bool) -> list[str]:
    """Return the names that a model could have, best first: llama-server's for a file or a folder, or LM Studio's."""
    home, quantization = files.home(model), files.quantization(model)
    if repository := hub_repository(root / model):
        return [f"{repository}:{quantization or files.stem(model)}"]
    if not (home.parts and has_folder_to_itself):
        return [files.stem(model)]
    name = re.sub("-gguf$", "", home.name.lower()) if len(home.parts) > 1 else home.name
    variant = f"{name}@{(quantization or files.stem(model)).lower()}"
    owner = home.parent.name.lower()
    return [name, variant] if len(home.parts) == 1 else [name, variant, f"{owner}/{name}", f"{owner}/{variant}"]
