"""Turns what a Modelfile says of one of Ollama's models into the options of an `LLM`."""

from __future__ import annotations

import logging
import os
from functools import cache
from typing import Any

from llamasrv._options import checked_given, only
from llamasrv.api.input.adapters import OWN_ADAPTER
from llamasrv.api.input.defaults import RequestDefaults, with_defaults
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError, RequestError
from llamasrv.loading.files import model_header
from llamasrv.models.stores import manifest_of

logger = logging.getLogger("llamasrv")


def with_manifest(name: str | os.PathLike[str], options: LLMOptions) -> LLMOptions:
    """Return `options` with the system prompt, parameters and adapter of the model `name`, where they set none."""
    if not (manifest := manifest_of(name)):
        return options
    parameters = manifest.parameters
    limit, n_ctx = parameters.pop("num_predict", None), parameters.pop("num_ctx", None)
    given: dict[str, Any] = {**only(RequestDefaults, parameters), "system_prompt": manifest.system_prompt}
    try:
        defaults = checked_given(RequestDefaults, given | {"max_tokens": _positive(limit)})
    except RequestError as error:
        raise ModelError(f"Ollama's {manifest.name} has a parameter that cannot be used. {error}") from None
    if unused := [*sorted(parameters.keys() - given.keys()), *["MESSAGE"] * ("messages" in manifest.blobs)]:
        _warn_once(manifest.name, ", ".join(unused))
    merged: Any = {**options, "defaults": with_defaults(options["defaults"], defaults)}
    if adapter := manifest.blobs.get("adapter"):
        merged["lora"] = {OWN_ADAPTER: str(adapter), **options["lora"]}
    if _positive(n_ctx) and not (options["n_ctx"] or options["max_model_len"]):
        merged["max_model_len"] = min(n_ctx, model_header(name, options["override_kv"]).n_ctx_train)
    return only(LLMOptions, merged)


def _positive(count: object) -> int | None:
    """Return a count, or None for the numbers by which Ollama means no limit."""
    return count if isinstance(count, int) and count > 0 else None


@cache
def _warn_once(name: str, settings: str) -> None:
    logger.warning("These settings of Ollama's %s have no effect here: %s.", name, settings)
