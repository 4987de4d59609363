"""Sizes a diffusion model, and refuses the options that cannot apply to one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llamasrv.errors import RequestError
from llamasrv.loading.options import LoadOptions
from llamasrv.native.context import DEFAULT_CONTEXT

DEFAULT_BLOCK_SIZE = 32
OWN_OPTIONS = ("diffusion_block_size", "diffusion_steps", "diffusion_threshold")
_NO_CACHE = "it has no KV cache"
_NOT_IN_ORDER = "it does not sample its tokens in order"
# For each option, the values that ask for nothing, and why no other can apply.
_REFUSED_AT_LOAD: dict[str, tuple[tuple[object, ...], str]] = {
    "draft": (("auto", "none"), _NOT_IN_ORDER),
    "max_rollback": ((0,), _NO_CACHE),
    "type_k": (("f16",), _NO_CACHE),
    "type_v": (("f16",), _NO_CACHE),
    "mmproj": (("none",), "it takes no images"),
}
_NEUTRAL_IN_CALLS = {
    "logits_processor": None,
    "repeat_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "dry_multiplier": 0,
    "mirostat": 0,
    "logprobs": None,
    "prediction": None,
    "reasoning_budget": None,
}


def sizes(options: LoadOptions, n_ctx_train: int) -> tuple[int, dict[str, Any]]:
    """Return the context length, which is also the batch size, and the options of its blocks."""
    for name, (neutral, reason) in _REFUSED_AT_LOAD.items():
        if (value := options.get(name)) is not None and str(value).lower() not in map(str, neutral):
            raise _refusal(name, reason)
    limits = [limit for limit in (options["n_ctx"], options["max_model_len"]) if limit]
    n_ctx = min(limits, default=min(options["n_batch"] or DEFAULT_CONTEXT, n_ctx_train))
    if (options["n_batch"] or n_ctx) < n_ctx:
        raise RequestError(
            f"A diffusion model computes all of its context at once: n_batch must be {n_ctx}.", "n_batch"
        )
    block_size = options["diffusion_block_size"] or DEFAULT_BLOCK_SIZE
    steps = options["diffusion_steps"] or block_size
    if steps > block_size:
        raise RequestError(f"diffusion_steps exceeds diffusion_block_size, {block_size}.", "diffusion_steps")
    return n_ctx, {"diffusion_block_size": block_size, "diffusion_steps": steps}


def check_unused(options: LoadOptions, name: str) -> None:
    """Raise if an option of diffusion models was given for another model."""
    for option in OWN_OPTIONS:
        if options.get(option) is not None:
            raise RequestError(f"{option} is for diffusion models, and {name} is not one.", option)


def check_call(options: Mapping[str, Any], constrained_by: str | None = None) -> None:
    """Raise for an option of a call that cannot apply. `constrained_by` names the one that needs a grammar, if any."""
    for name, neutral in _NEUTRAL_IN_CALLS.items():
        if options.get(name, neutral) != neutral:
            raise _refusal(name, _NOT_IN_ORDER)
    if constrained_by:
        raise _refusal(constrained_by, f"{_NOT_IN_ORDER}, as a grammar needs")


def usable_sampling(recommended: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a GGUF's recommended sampling settings that apply."""
    return {name: value for name, value in recommended.items() if name not in _NEUTRAL_IN_CALLS}


def _refusal(name: str, reason: str) -> RequestError:
    return RequestError(f"{name} cannot apply to a diffusion model: {reason}. Leave it out.", name)
