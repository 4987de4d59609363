"""llama-cpp-python's model settings, which are both arguments of `Llama` and flags of its server."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import StrictBool, StrictFloat, StrictInt, TypeAdapter, ValidationError

from llamasrv.compat.formats import chat_template
from llamasrv.errors import RequestError
from llamasrv.native import raw

UnsupportedOptions = Mapping[str, tuple[Any, str]]
"""Maps an option to its only accepted value, which has no effect, and the advice to give for any other."""


def _type_name(number: int) -> str:
    """Return the name of a ggml type. An unknown number is returned as text, for the option's validation to reject."""
    names = (name for name in dir(raw) if name.startswith("GGML_TYPE_") and getattr(raw, name) == number)
    return next(names, str(number)).removeprefix("GGML_TYPE_").lower()


def _cache_type(kind: int | str) -> int | str:
    """Accept a KV cache type by its name or its ggml number."""
    return _type_name(int(kind)) if str(kind).isdecimal() else kind


def _split_mode(mode: int | str) -> str:
    modes = {str(getattr(raw, name)): name for name in dir(raw) if name.startswith("LLAMA_SPLIT_MODE_")}
    return modes.get(str(mode), str(mode)).removeprefix("LLAMA_SPLIT_MODE_").lower()


def _tensor_split(shares: str | list[float]) -> str | list[float]:
    """Join the space-separated values of the flag with commas."""
    return ",".join(shares.replace(",", " ").split()) if isinstance(shares, str) else shares


def _zero_is_default(number: float) -> float | None:
    return number or None


def _rope_scaling(kind: int | str) -> str:
    kinds = {str(getattr(raw, f"LLAMA_ROPE_SCALING_TYPE_{name}")): name for name in ("NONE", "LINEAR", "YARN")}
    return kinds.get(str(kind), str(kind)).lower()


def _overrides(given: Mapping[str, object] | list[str] | str) -> dict[str, object] | list[str]:
    """Convert `Llama`'s dictionary, or the server's `KEY=TYPE:VALUE` items, which a flag joins with spaces."""
    if isinstance(given, Mapping):
        return {key: f"str:{value}" if isinstance(value, str) else value for key, value in given.items()}
    items = re.split(r" (?=[^ =]+=)", given) if isinstance(given, str) else given
    return [re.sub(r"^([^=]+=bool:)(.*)", _spell_bool, item) for item in items]


def _spell_bool(item: re.Match[str]) -> str:
    return item[1] + ("true" if item[2].lower() in ("true", "1") else "false")


# llama-cpp-python's name -> (our name, its type in llama-cpp-python, a function that converts the value).
RENAMED: dict[str, tuple[str, Any, Callable[[Any], Any] | None]] = {
    "n_ctx": ("n_ctx", int, _zero_is_default),
    "n_batch": ("n_batch", int, None),
    # Our n_batch is the size of one forward pass, which llama-cpp-python calls n_ubatch. The smaller of the two wins.
    "n_ubatch": ("n_batch", int, None),
    "n_threads": ("n_threads", int, lambda count: None if count in (0, -1) else count),
    "n_gpu_layers": ("n_gpu_layers", int, None),
    "split_mode": ("split_mode", int | str, _split_mode),
    "main_gpu": ("main_gpu", int, _zero_is_default),
    "tensor_split": ("tensor_split", str | list[float], _tensor_split),
    "rpc_servers": ("rpc", str, None),
    "clip_model_path": ("mmproj", str, None),
    "use_mmap": ("mmap", bool, None),
    "use_mlock": ("mlock", bool, None),
    "flash_attn": ("flash_attn", bool, None),
    "rope_freq_base": ("rope_freq_base", float, _zero_is_default),
    "rope_freq_scale": ("rope_freq_scale", float, _zero_is_default),
    "rope_scaling_type": ("rope_scaling", int | str, _rope_scaling),
    "yarn_orig_ctx": ("yarn_orig_ctx", int, None),
    "yarn_ext_factor": ("yarn_ext_factor", float, None),
    "yarn_attn_factor": ("yarn_attn_factor", float, None),
    "yarn_beta_fast": ("yarn_beta_fast", float, None),
    "yarn_beta_slow": ("yarn_beta_slow", float, None),
    "kv_overrides": (
        "override_kv",
        dict[str, StrictBool | StrictInt | StrictFloat | str] | list[str] | str,
        _overrides,
    ),
    "type_k": ("type_k", int | str, _cache_type),
    "type_v": ("type_v", int | str, _cache_type),
    "chat_format": ("chat_template", str, chat_template),
}

# llama-cpp-python's defaults, and llama.cpp's -1, which leave the matter to the model.
_MODEL_DECIDES: dict[str, tuple[object, ...]] = {
    "rope_scaling_type": (-1, "-1"),
    "yarn_orig_ctx": (0,),
    "yarn_ext_factor": (-1,),
    "yarn_attn_factor": (1, -1),
    "yarn_beta_fast": (32, -1),
    "yarn_beta_slow": (1, -1),
}

# None of these can change a reply: logprobs always work, and llama.cpp's messages go to `logging`.
IGNORED = ("verbose", "logits_all", "n_threads_batch", "no_perf", "mul_mat_q")
# llama-cpp-python ignores the first three too, which LangChain passes. `swa_full` only makes prefixes reusable.
IGNORED_IN_PYTHON = ("n_parts", "f16_kv", "device", "swa_full")

_DEFAULT = "llama.cpp's default is always used: leave it out."
UNSUPPORTED: UnsupportedOptions = {
    "offload_kqv": (True, "The KV cache lives beside its layers: lower n_gpu_layers, or set type_k and type_v."),
    "lora_base": (None, "An adapter is applied to the model as it is, quantized or not: leave it out."),
    "numa": (False, "Start the process under numactl."),
}
UNSUPPORTED_IN_PYTHON: UnsupportedOptions = {
    **UNSUPPORTED,
    "attention_type": (-1, _DEFAULT),
    "op_offload": (True, _DEFAULT),
    "spm_infill": (False, "The prefix always comes first. For another order, write the markers into the prompt."),
    "chat_handler": (None, "For a format, give chat_template, which is Jinja. For images, give mmproj, the projector."),
    "draft_model": (None, "Prompt lookup is on by default. For a small model, give draft with its name."),
    "tokenizer": (None, "The tokenizer in the GGUF is always used: leave it out."),
}


def validate_as(name: str, kind: Any, value: Any) -> Any:
    """Convert `value` to the type `kind`, or raise `RequestError` about the option `name`."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise RequestError(f"{name}: {error.errors()[0]['msg']}", name) from None


def drop_unsupported(given: Mapping[str, Any], unsupported: UnsupportedOptions) -> dict[str, Any]:
    """Return `given` without None values and unsupported options. Raise if one of those would have an effect."""
    for name, (neutral, advice) in unsupported.items():
        value = given.get(name)
        if isinstance(value, str) and isinstance(neutral, int | float):
            value = validate_as(name, bool | float, value)
        if value not in (None, neutral):
            raise RequestError(f"{name} is not supported. {advice}", name)
    return {name: value for name, value in given.items() if name not in unsupported and value is not None}


def load_options(given: Mapping[str, Any], unsupported: UnsupportedOptions) -> dict[str, Any]:
    """Translate `given` to options of `LLM`. Unknown names are left for `LLM` to validate."""
    options: dict[str, Any] = {}
    for name, value in drop_unsupported(given, unsupported).items():
        if name in RENAMED:
            ours, kind, convert = RENAMED[name]
            value = validate_as(name, kind, value)
            if value in _MODEL_DECIDES.get(name, ()):
                continue
            value = convert(value) if convert else value
            options[ours] = min(value, options.get(ours, value)) if ours == "n_batch" else value
        elif name not in IGNORED:
            options[name] = value
    return options


def drop_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop None values and `flash_attn=False`, because an embedding model rejects most options."""
    return {name: value for name, value in options.items() if value is not None and (name != "flash_attn" or value)}
