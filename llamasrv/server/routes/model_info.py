"""Finds out what a model is and what it can do, without loading its weights."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from llamasrv import LLM, native
from llamasrv.api.capabilities import capabilities
from llamasrv.api.input.templates import read_template
from llamasrv.errors import LlamasrvError
from llamasrv.models.projectors import find_projector
from llamasrv.models.resolution import local_file
from llamasrv.native.header import ModelKind, read_header
from llamasrv.native.runtime.gguf_header import file_bytes
from llamasrv.server.registry.entry import ModelEntry


@dataclass(frozen=True)
class ModelInfo:
    """What a GGUF's header and a model's settings say about it."""

    metadata: Mapping[str, str]
    n_params: int
    size: int
    modified: float
    template: str
    capabilities: tuple[str, ...]
    """In Ollama's words."""

    def digest(self, name: str) -> str:
        """Return an id that changes with the file. Hashing the weights would take minutes."""
        return hashlib.sha256(f"{name}\0{self.size}\0{self.modified}".encode(errors="replace")).hexdigest()


# Each model's description, with its count of loads at the time: the next load may find another file.
_known = WeakKeyDictionary[ModelEntry, tuple[int, ModelInfo]]()


async def model_info(model: ModelEntry) -> ModelInfo | None:
    """Return the model's description. It is None if the file is unreadable, or only a first load would find it."""
    loads, instance = model.loads, model.instance
    read_at, info = _known.get(model, (None, None))
    if read_at != loads:
        settings: Mapping[str, Any] = model.spec.settings
        if isinstance(instance, LLM):
            settings = {**instance.options, "model": instance.name}
        path = instance.model.path if instance else None
        # On the model's own thread, reading the header would wait for a load or a download.
        info = await asyncio.to_thread(_read, path, settings, embeds=model.embeds) or info
        if info:
            _known[model] = loads, info
    return info


def _read(path: Path | None, settings: Mapping[str, Any], *, embeds: bool | None) -> ModelInfo | None:
    try:
        if not (path := path or local_file(settings["model"])):
            return None
        embeds = read_header(path).kind is ModelKind.EMBEDDER if embeds is None else embeds
        with native.Model(path, vocab_only=True) as model:
            template = "" if embeds else read_template(settings["chat_template"]) or model.chat_template or ""
            can_see = not embeds and takes_images(settings["model"], path, settings["mmproj"])
            able = ("embedding",) if embeds else capabilities(model, template, can_see)
            return ModelInfo(model.metadata, model.n_params, file_bytes(path), path.stat().st_mtime, template, able)
    except (LlamasrvError, OSError):
        return None


def takes_images(name: str, path: Path, mmproj: str | Path | None) -> bool:
    """Return whether the model `name`, whose file is `path`, has a projector. One that is named is not downloaded."""
    return str(mmproj).lower() != "none" if mmproj else find_projector(name, path, None) is not None
