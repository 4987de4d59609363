"""The settings of llama-cpp-python's server become those of `llamasrv serve`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llamasrv.compat.settings import HARMLESS, REFUSED, RENAMED, Refusals, load_options, typed
from llamasrv.errors import RequestError

_SPELLED = {"model_alias": "alias", **{name: name for name in ("api_key", "root_path", "ssl_keyfile", "ssl_certfile")}}
_TOKENIZER = "The tokenizer in the GGUF is always used. For another template, give --chat-template."
_REFUSED: Refusals = {
    **REFUSED,
    "config_file": (None, "Start one server for each model, with flags or LLAMASRV_* variables."),
    "seed": (-1, "Send seed with each request."),
    "last_n_tokens_size": (64, "Send repeat_last_n with each request."),
    "chat_template_kwargs": (None, "Send chat_template_kwargs with each request."),
    "vocab_only": (False, "Any server has /extras/tokenize; in Python, use llamasrv.native.Model(vocab_only=True)."),
    "rpc_servers": (None, "A model runs on one machine: leave it out."),
    "clip_model_path": (None, "Only text is supported."),
    "hf_tokenizer_config_path": (None, _TOKENIZER),
    "hf_pretrained_model_name_or_path": (None, _TOKENIZER),
    "cache_type": ("ram", "Prefixes are cached in memory: --cache-ram says how much."),
    "draft_model": ("prompt-lookup-decoding", "Prompt lookup is on by default. For a small model, use --draft."),
}
# Prefixes are always cached, drafts size themselves, no request interrupts another, and a model says if it embeds.
_HARMLESS = ("cache", "draft_model_num_pred_tokens", "interrupt_requests", "embedding")

NAMES = (*RENAMED, *HARMLESS, *_SPELLED, *_REFUSED, *_HARMLESS, "hf_model_repo_id", "cache_size", "disable_ping_events")


def server_options(given: Mapping[str, str], model: str | None) -> dict[str, Any]:
    """`given` has the text of each flag in `NAMES`. With a repository, `model` is a file's name or pattern in it."""
    kept = {_SPELLED.get(name, name): text for name, text in given.items() if name not in _HARMLESS}
    options = load_options(kept, _REFUSED)
    if "," in options.get("api_key", ""):
        raise RequestError("api_key holds a comma, which would make two keys of it. Choose another key.", "api_key")
    if repository := options.pop("hf_model_repo_id", None):
        options["model"] = f"{repository}:{model}" if model else repository
    if "cache_size" in options:
        options["cache_ram"] = typed("cache_size", int, options.pop("cache_size")) // 2**20
    if typed("disable_ping_events", bool, options.pop("disable_ping_events", False)):
        options["ping_interval"] = 0
    return options
