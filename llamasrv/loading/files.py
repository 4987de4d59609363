"""Finds every file that loads with a model, and reads their headers. It downloads and converts what is missing."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llamasrv._options import split_commas
from llamasrv.errors import ModelError, RequestError
from llamasrv.loading.options import LoadOptions, split_scale
from llamasrv.models import resolve
from llamasrv.models.downloaded import downloaded_models
from llamasrv.models.early_exit import first_layers
from llamasrv.models.projectors import find_projector
from llamasrv.models.resolution import resolve_adapter
from llamasrv.models.stores import manifest_of
from llamasrv.native import raw
from llamasrv.native.header import Header, ModelKind, read_header
from llamasrv.native.runtime.gguf_header import file_bytes

DRAFT_KEYWORDS = ("auto", "ngram", "recycle", "mtp", "layers", "none")
_FREE_DRAFTERS = ("ngram", "recycle")
_ADVICE = "draft takes auto, ngram, recycle, mtp, a drafter or layers:N, joined by commas; or none alone."
# A draft model is chosen unasked only if the target is this many times as large, and at least this large.
# Below that size a draft model's pass is mostly overhead.
MIN_SIZE_RATIO = 6
MIN_TARGET_BYTES = 512 * 2**20
# Only this many downloaded models are considered, since reading each one's header delays the start.
MAX_PAIRING_CANDIDATES = 8


class Drafter(NamedTuple):
    """A source of draft tokens, by its name in the `draft` option."""

    name: str
    header: Header | None = None
    """Its own file, which `ngram`, `recycle` and `mtp` lack."""
    is_automatic: bool = False
    """Whether `auto` chose it, so that the model runs without it if it cannot load."""


@dataclass(frozen=True)
class ModelFiles:
    """A model, and all that takes memory beside it."""

    header: Header
    kind: ModelKind
    projector: Path | None = None
    projector_bytes: int = 0
    adapter_bytes: int = 0
    drafters: tuple[Drafter, ...] = ()
    pairable: Drafter | None = None
    """A smaller model of the same vocabulary, which drafts if there is memory to spare."""

    @property
    def has_mtp(self) -> bool:
        """Whether the model's own MTP layers are loaded."""
        return any(drafter.name == "mtp" for drafter in self.drafters)


def find(name: str | os.PathLike[str], options: LoadOptions, *, embeds: bool = False) -> ModelFiles:
    """Return the files of the model `name`. With `embeds` it is to make embeddings, whatever it was made for."""
    raw.library.load()  # A broken library should not come to light only after a long download.
    header = model_header(name, options["override_kv"])
    if header.kind is ModelKind.HEAD:
        advice = "Give it as draft, beside the model that it was made for."
        raise ModelError(f"{name} ({header.architecture}) is a draft head. {advice}")
    if embeds or header.kind is ModelKind.EMBEDDER:
        return ModelFiles(header, ModelKind.EMBEDDER)
    adapter_bytes = sum(file_bytes(resolve_adapter(split_scale(given)[0])) for given in options["lora"].values())
    if header.kind is ModelKind.DIFFUSION:
        return ModelFiles(header, header.kind, adapter_bytes=adapter_bytes)
    projector = find_projector(name, header.path, options["mmproj"])
    sizes = file_bytes(projector) if projector else 0, adapter_bytes
    return ModelFiles(header, header.kind, projector, *sizes, *_drafters(header, options["draft"]))


def model_header(name: str | os.PathLike[str], override_kv: Mapping[str, Any] | None = None) -> Header:
    """Return the header of the model `name`. If that is a file which only Ollama can run, the error names another."""
    path = resolve(name)
    try:
        return read_header(path, override_kv)
    except ModelError as error:
        if override_kv or not (manifest := manifest_of(name)):
            raise
        raise ModelError(
            f"llama.cpp cannot run Ollama's file of {manifest.name}. {manifest.hub_advice} ({error})"
        ) from None


def wants_drafter(path: Path) -> bool:
    """Return whether a model is large enough to gain from a drafter, and `auto` finds none."""
    if file_bytes(path) < MIN_TARGET_BYTES:
        return False
    with suppress(ModelError):
        header = read_header(path)
        return header.kind is ModelKind.GENERATOR and not (header.has_mtp or _pairable(header))
    return False


@contextmanager
def naming_drafter(name: str) -> Iterator[None]:
    """Say in a `ModelError` which drafter it is about."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot draft from {name!r}: {error} ({_ADVICE})") from None


def _drafters(target: Header, draft: str) -> tuple[tuple[Drafter, ...], Drafter | None]:
    """Return the drafters that `draft` names, with those that run a model last, and a model that could be paired."""
    names = list(
        dict.fromkeys(name.lower() if name.lower() in DRAFT_KEYWORDS else name for name in split_commas(draft))
    )
    if names == ["none"]:
        return (), None
    drafters, pairable = [_named(target, name) for name in names if name != "auto"], None
    if "auto" in names:
        automatic = [name for name in _FREE_DRAFTERS if name not in names]
        if all(drafter.name in _FREE_DRAFTERS for drafter in drafters):
            automatic += ["mtp"] * target.has_mtp
            pairable = None if target.has_mtp else _pairable(target)
        drafters = [*(Drafter(name, is_automatic=True) for name in automatic), *drafters]
    return tuple(sorted(drafters, key=lambda drafter: drafter.name not in _FREE_DRAFTERS)), pairable


def _named(target: Header, name: str) -> Drafter:
    kind, _, layers = name.lower().partition(":")
    if kind in ("", "none") or (kind == "layers" and not layers.isdecimal()):
        raise RequestError(f"Cannot draft from {name!r}: {_ADVICE}", "draft")
    with naming_drafter(name):
        if name == "mtp" and not target.has_mtp:
            raise ModelError(f"{target.path.name} has no MTP layers that llama.cpp can run.")
        if name in DRAFT_KEYWORDS:
            return Drafter(name)
        header = read_header(first_layers(target, int(layers)) if kind == "layers" else resolve(name))
        if not (header.kind is ModelKind.HEAD or _can_draft(header)):
            raise ModelError("a draft model must generate text and be able to rewind.")
        return Drafter(name, header)


def _can_draft(header: Header) -> bool:
    return header.kind is ModelKind.GENERATOR and not header.is_recurrent


def _pairable(target: Header) -> Drafter | None:
    """Return the smallest downloaded model of the target's vocabulary, if there is one small enough to pay."""
    if target.n_bytes < MIN_TARGET_BYTES:
        return None
    with suppress(OSError):
        small = (other for other in downloaded_models() if other.n_bytes <= target.n_bytes / MIN_SIZE_RATIO)
        for other in sorted(small, key=lambda other: other.n_bytes)[:MAX_PAIRING_CANDIDATES]:
            with suppress(ModelError):
                header = read_header(other.path)
                is_alike = len({"tokenizer.chat_template" in one.metadata for one in (header, target)}) == 1
                if is_alike and _can_draft(header) and target.contents.has_tokens_of(header.contents):
                    return Drafter(other.name, header, is_automatic=True)
    return None
