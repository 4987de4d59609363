"""Loads the LoRA adapters, and gives each request the adapter that it names."""

from __future__ import annotations

from collections.abc import Mapping

from llamasrv import native
from llamasrv.errors import RequestError
from llamasrv.loading.options import split_scale
from llamasrv.models.resolution import resolve_adapter
from llamasrv.native.lora import Adapter, load_adapter

MAX_SCALE = 100
# The name of the adapter that is part of a model, as in Ollama's store. It is on for requests that name no other.
OWN_ADAPTER = ""


class Adapters:
    """The LoRA adapters of one model, by name."""

    def __init__(self, model: native.Model, given: Mapping[str, str]) -> None:
        self._loaded = {}
        for name, (file, scale) in zip(given, map(split_scale, given.values()), strict=True):
            if not abs(scale) <= MAX_SCALE:
                raise RequestError(f"The scale of the adapter {name!r} must be within ±{MAX_SCALE}.", "lora")
            self._loaded[name] = load_adapter(model, resolve_adapter(file), scale)

    def choose(self, name: str | None, scale: float | None) -> Adapter | None:
        """Return the adapter that a request names, at its scale, or None for the base model."""
        if name is None and OWN_ADAPTER in self._loaded:
            name = OWN_ADAPTER
        if name is None:
            if scale is not None:
                raise RequestError("lora_scale is given, but no adapter is chosen.", "lora_scale")
            return None
        if name not in self._loaded:
            known = ", ".join(self._loaded) or "none: give them to LLM as lora"
            raise RequestError(f"There is no adapter named {name[:100]!r}. Loaded: {known}.", "lora")
        adapter = self._loaded[name] if scale is None else self._loaded[name]._replace(scale=scale)
        # At a scale of 0 it is the base model, whose batches and cached prefixes it can share.
        return adapter if adapter.scale else None
