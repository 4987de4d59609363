"""Reads Ollama's store: a manifest for each name, which lists the blobs of its weights, prompt and parameters."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from llamasrv.errors import ModelError

MAX_TEXT_BYTES = 16 * 2**20

_LAYER = "application/vnd.ollama.image."
_DEFAULT_HOST, _DEFAULT_NAMESPACE = "registry.ollama.ai", "library"
# Ollama's own files of these families are not laid out as llama.cpp's. Each has its repository, and its usual size.
_ON_THE_HUB = {
    "gemma3": ("ggml-org/gemma-3-{}-it-GGUF", "4b"),
    "gemma3n": ("ggml-org/gemma-3n-{}-it-GGUF", "E4B"),
    "gpt-oss": ("ggml-org/gpt-oss-{}-GGUF", "20b"),
    "qwen2.5vl": ("ggml-org/Qwen2.5-VL-{}-Instruct-GGUF", "7B"),
}


@dataclass(frozen=True)
class Manifest:
    """One of Ollama's models."""

    name: str
    blobs: dict[str, Path] = field(compare=False)
    """Its files by their kind of layer, such as `model`, `projector`, `adapter`, `system` or `params`."""

    @property
    def weights(self) -> Path:
        if "model" not in self.blobs:
            raise ModelError(f"Ollama has no GGUF for {self.name}, which it runs in another way. {self.hub_advice}")
        return self.blobs["model"]

    @property
    def system_prompt(self) -> str | None:
        return _read(self.blobs["system"]) if "system" in self.blobs else None

    @property
    def parameters(self) -> dict[str, Any]:
        """Its Modelfile's `PARAMETER` lines."""
        return _read_object(self.blobs["params"]) if "params" in self.blobs else {}

    @property
    def hub_advice(self) -> str:
        """Say where the Hub has this model."""
        family, _, tag = self.name.rpartition("/")[2].partition(":")
        if family not in _ON_THE_HUB:
            return f"Use a GGUF from the Hub: https://huggingface.co/models?library=gguf&search={quote(family)}"
        repository, usual = _ON_THE_HUB[family]
        size = found[0] if (found := re.match(r"e?[\d.]+[bm]", tag)) else usual
        return f"Use the Hub's: {repository.format(size.upper() if usual.isupper() else size)}"


def manifest_files(store: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name that Ollama lists for each manifest in `store`, and the manifest's path."""
    for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
        yield _name(path), path


def is_manifest(path: Path) -> bool:
    return path.parts[-5:-4] == ("manifests",) and (path.parents[4] / "blobs").is_dir() and path.is_file()


def read_manifest(path: Path) -> Manifest:
    """Return the model that the manifest at `path` describes."""
    blobs: dict[str, Path] = {}
    layers = _read_object(path).get("layers")
    for layer in layers if isinstance(layers, list) else ():
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch("sha256:[0-9a-f]{64}", digest):
                blobs.setdefault(kind.removeprefix(_LAYER), path.parents[4] / "blobs" / digest.replace(":", "-"))
    return Manifest(_name(path), blobs)


def _name(path: Path) -> str:
    host, namespace, model, tag = path.parts[-4:]
    prefix = f"{host}/{namespace}/" if host != _DEFAULT_HOST else f"{namespace}/" * (namespace != _DEFAULT_NAMESPACE)
    return f"{prefix}{model}:{tag}"


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ModelError(f"Ollama's file {path} is larger than {MAX_TEXT_BYTES // 2**20} MiB.")
        return path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise ModelError(f"Cannot read Ollama's file {path}: {error.strerror}.") from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        if isinstance(document := json.loads(_read(path)), dict):
            return document
    except (ValueError, RecursionError):
        pass
    raise ModelError(f"Ollama's file {path} is damaged. Pull or create its model again.")
