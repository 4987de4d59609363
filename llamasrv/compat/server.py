"""The settings of llama-cpp-python's server become those of `llamasrv serve`."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from llamasrv.compat.settings import FRESH_SEEDS, HARMLESS, REFUSED, RENAMED, Refusals, asking, load_options, typed
from llamasrv.errors import RequestError

_NETWORK = ("api_key", "root_path", "ssl_keyfile", "ssl_certfile")
_SPELLED = {"model_alias": "alias", "lora_path": "default_lora"}
_TOKENIZER = "The tokenizer in the GGUF is always used. For another template, give --chat-template."
_REFUSED: Refusals = {
    **REFUSED,
    "seed": (-1, "Send seed with each request."),
    "last_n_tokens_size": (64, "Send repeat_last_n with each request."),
    "chat_template_kwargs": (None, "Send chat_template_kwargs with each request."),
    "vocab_only": (False, "Any server has /extras/tokenize; in Python, use llamasrv.native.Model(vocab_only=True)."),
    "hf_tokenizer_config_path": (None, _TOKENIZER),
    "hf_pretrained_model_name_or_path": (None, _TOKENIZER),
    "cache_type": ("ram", "Prefixes are cached in memory: --cache-ram says how much."),
    "draft_model": ("prompt-lookup-decoding", "Prompt lookup is on by default. For a small model, use --draft."),
}
# Prefixes are always cached, drafts size themselves, no request interrupts another, and a model says if it embeds.
_HARMLESS = ("cache", "draft_model_num_pred_tokens", "interrupt_requests", "embedding")
_OTHERS = ("hf_model_repo_id", "cache_size", "disable_ping_events")

NAMES = (*RENAMED, *HARMLESS, *_NETWORK, *_SPELLED, *_REFUSED, *_HARMLESS, *_OTHERS)
_OF_THE_SERVER = ("host", "port", *_NETWORK, "interrupt_requests", "disable_ping_events")
_OF_A_MODEL = ("model", *(name for name in NAMES if name not in _OF_THE_SERVER))


def server_options(given: Mapping[str, Any], model: str | None) -> dict[str, Any]:
    """`given` has settings in `NAMES`. With a repository, `model` is a file's name or pattern in it."""
    kept = {_SPELLED.get(name, name): value for name, value in given.items() if name not in _HARMLESS}
    if str(kept.get("seed")) in map(str, FRESH_SEEDS):
        del kept["seed"]
    options = load_options(kept, _REFUSED)
    if "," in typed("api_key", str, options.get("api_key", "")):
        raise RequestError("api_key holds a comma, which would make two keys of it. Choose another key.", "api_key")
    if repository := options.pop("hf_model_repo_id", None):
        options["model"] = f"{repository}:{model}" if model else repository
        if "mmproj" in options:
            options["mmproj"] = f"{repository}:{options['mmproj']}"
    if "cache_size" in options:
        options["cache_ram"] = typed("cache_size", int, options.pop("cache_size")) // 2**20
    if typed("disable_ping_events", bool, options.pop("disable_ping_events", False)):
        options["ping_interval"] = 0
    return options


def config_file_options(document: Mapping[str, Any]) -> dict[str, Any]:
    """Its `--config_file`, as the document of a `--config` file."""
    top = _known(document, (*_OF_THE_SERVER, "models"))
    entries, models = typed("models", list[dict[str, Any]], top.pop("models", [])), {}
    if not entries:
        raise RequestError("models must list at least one model.", "models")
    for index, entry in enumerate(entries):
        try:
            name, table = _model(_known(entry, _OF_A_MODEL))
            if name in models:
                raise RequestError(f"Two models are named {name!r}. Give each its own model_alias.")
        except RequestError as error:
            raise RequestError(f"models[{index}]: {error}", error.param) from None
        models[name] = table
    return server_options(top, None) | {"models": models}


def _model(entry: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    location = typed("model", str, entry.get("model"))
    table = server_options(entry, location)
    if typed("embedding", bool, entry.get("embedding") or False):
        table = asking(table)
    return typed("model_alias", str, table.pop("alias", None) or location), table


def _known(table: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    for key in map(str, table):
        if key in _OF_A_MODEL and key not in names:
            raise RequestError(f"{key} is a setting of one model: move it into an item of models.", key)
        if key not in names:
            hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(key.lower(), names, 1))
            raise RequestError(f"{key[:200]!r} is not a setting that llama-cpp-python has here.{hint}", key)
    return dict(table)
