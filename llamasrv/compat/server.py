"""Translates the settings of llama-cpp-python's server to the options of `llamasrv serve`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llamasrv._options import did_you_mean
from llamasrv.compat.settings import (
    IGNORED,
    RENAMED,
    UNSUPPORTED,
    UnsupportedOptions,
    drop_unset,
    load_options,
    validate_as,
)
from llamasrv.errors import RequestError

_NETWORK = ("api_key", "root_path", "ssl_keyfile", "ssl_certfile")
_RENAMED = {"model_alias": "alias", "lora_path": "default_lora"}
_TOKENIZER = "The tokenizer in the GGUF is always used. For another template, give --chat-template."
_UNSUPPORTED: UnsupportedOptions = {
    **UNSUPPORTED,
    "last_n_tokens_size": (64, "Send repeat_last_n with each request."),
    "chat_template_kwargs": (None, "Send chat_template_kwargs with each request."),
    "vocab_only": (False, "Any server has /extras/tokenize; in Python, use llamasrv.native.Model(vocab_only=True)."),
    "hf_tokenizer_config_path": (None, _TOKENIZER),
    "hf_pretrained_model_name_or_path": (None, _TOKENIZER),
    "draft_model": ("prompt-lookup-decoding", "Prompt lookup is on by default. For a small model, use --draft."),
}
# Both caches are on anyway, draft length adapts, no request interrupts another, and embedding models are detected.
_IGNORED = ("cache", "cache_type", "draft_model_num_pred_tokens", "interrupt_requests", "embedding")
_SPECIAL_CASES = ("seed", "hf_model_repo_id", "cache_size", "disable_ping_events")

NAMES = (*RENAMED, *IGNORED, *_NETWORK, *_RENAMED, *_UNSUPPORTED, *_IGNORED, *_SPECIAL_CASES)
_SERVER_SETTINGS = ("host", "port", *_NETWORK, "interrupt_requests", "disable_ping_events")
_MODEL_SETTINGS = ("model", *(name for name in NAMES if name not in _SERVER_SETTINGS))


def server_options(given: Mapping[str, Any], model: str | None) -> dict[str, Any]:
    """Translate settings whose names are in `NAMES`. With a repository, `model` is a file name or pattern in it."""
    kept = {_RENAMED.get(name, name): value for name, value in given.items() if name not in _IGNORED}
    options = load_options(kept, _UNSUPPORTED)
    if "," in validate_as("api_key", str, options.get("api_key", "")):
        raise RequestError("api_key holds a comma, which would make two keys of it. Choose another key.", "api_key")
    if repository := options.pop("hf_model_repo_id", None):
        options["model"] = f"{repository}:{model}" if model else repository
        if "mmproj" in options:
            options["mmproj"] = f"{repository}:{options['mmproj']}"
    if "cache_size" in options:
        options["cache_ram"] = validate_as("cache_size", int, options.pop("cache_size")) // 2**20
    if validate_as("disable_ping_events", bool, options.pop("disable_ping_events", False)):
        options["ping_interval"] = 0
    return options


def config_file_options(document: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the contents of llama-cpp-python's `--config_file` to those of a `--config` file."""
    top = _check_keys(document, (*_SERVER_SETTINGS, "models"))
    entries, models = validate_as("models", list[dict[str, Any]], top.pop("models", [])), {}
    if not entries:
        raise RequestError("models must list at least one model.", "models")
    for index, entry in enumerate(entries):
        try:
            name, table = _model_entry(_check_keys(entry, _MODEL_SETTINGS))
            if name in models:
                raise RequestError(f"Two models are named {name!r}. Give each its own model_alias.")
        except RequestError as error:
            raise RequestError(f"models[{index}]: {error}", error.param) from None
        models[name] = table
    return server_options(top, None) | {"models": models}


def _model_entry(entry: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Translate one item of `models`, and return its name and options."""
    location = validate_as("model", str, entry.get("model"))
    table = server_options(entry, location)
    if validate_as("embedding", bool, entry.get("embedding") or False):
        table = drop_unset(table)
    return validate_as("model_alias", str, table.pop("alias", None) or location), table


def _check_keys(table: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Return a copy of `table`, or raise if it has a key that is not in `names`."""
    for key in map(str, table):
        if key in _MODEL_SETTINGS and key not in names:
            raise RequestError(f"{key} is a setting of one model: move it into an item of models.", key)
        if key not in names:
            hint = did_you_mean(key, names)
            raise RequestError(f"{key[:200]!r} is not a setting that llama-cpp-python has here.{hint}", key)
    return dict(table)
