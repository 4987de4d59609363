"""llama-cpp-python's model settings, which are both arguments of `Llama` and flags of its server."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llamasrv.compat.formats import chat_template
from llamasrv.errors import RequestError
from llamasrv.native import raw

Refusals = Mapping[str, tuple[Any, str]]
"""By name: the one value that asks for nothing, and what to do in place of any other."""

FRESH_SEEDS = (-1, 0xFFFFFFFF)


def _type_name(number: int) -> str:
    """The number stays as it is where it names no type, for the option's own check to refuse."""
    names = (name for name in dir(raw) if name.startswith("GGML_TYPE_") and getattr(raw, name) == number)
    return next(names, str(number)).removeprefix("GGML_TYPE_").lower()


def _split_mode(mode: int | str) -> str:
    modes = {str(getattr(raw, name)): name for name in dir(raw) if name.startswith("LLAMA_SPLIT_MODE_")}
    return modes.get(str(mode), str(mode)).removeprefix("LLAMA_SPLIT_MODE_").lower()


def _shares(shares: str | list[float]) -> str | list[float]:
    """As a flag, they are words apart."""
    return ",".join(shares.replace(",", " ").split()) if isinstance(shares, str) else shares


def _zero_is_default(number: float) -> float | None:
    return number or None


# By its name there: the option here, the type there, and how the value changes.
RENAMED: dict[str, tuple[str, Any, Callable[[Any], Any] | None]] = {
    "n_ctx": ("n_ctx", int, _zero_is_default),
    "n_batch": ("n_batch", int, None),
    # There a batch is cut into passes of n_ubatch tokens. Here n_batch is the pass.
    "n_ubatch": ("n_batch", int, None),
    "n_threads": ("n_threads", int, lambda count: None if count in (0, -1) else count),
    "n_gpu_layers": ("n_gpu_layers", int, None),
    "split_mode": ("split_mode", int | str, _split_mode),
    "main_gpu": ("main_gpu", int, _zero_is_default),
    "tensor_split": ("tensor_split", str | list[float], _shares),
    "rpc_servers": ("rpc", str, None),
    "clip_model_path": ("mmproj", str, None),
    "use_mmap": ("mmap", bool, None),
    "use_mlock": ("mlock", bool, None),
    "flash_attn": ("flash_attn", bool, None),
    "rope_freq_base": ("rope_freq_base", float, _zero_is_default),
    "rope_freq_scale": ("rope_freq_scale", float, _zero_is_default),
    "type_k": ("type_k", int | str, lambda kind: _type_name(int(kind)) if str(kind).isdecimal() else kind),
    "type_v": ("type_v", int | str, lambda kind: _type_name(int(kind)) if str(kind).isdecimal() else kind),
    "chat_format": ("chat_template", str, chat_template),
}

# None of these can change a reply: logprobs always work, and llama.cpp's messages go to `logging`.
HARMLESS = ("verbose", "logits_all", "n_threads_batch", "no_perf", "mul_mat_q")

_YARN = "The model's own RoPE scaling is used: only rope_freq_base and rope_freq_scale can change it."
_DEFAULT = "llama.cpp's default is always used: leave it out."
REFUSED: Refusals = {
    "kv_overrides": (None, "Change the metadata in the file, with gguf-set-metadata."),
    "rope_scaling_type": (-1, _YARN),
    "yarn_ext_factor": (-1.0, _YARN),
    "yarn_attn_factor": (1.0, _YARN),
    "yarn_beta_fast": (32.0, _YARN),
    "yarn_beta_slow": (1.0, _YARN),
    "yarn_orig_ctx": (0, _YARN),
    "offload_kqv": (True, "The KV cache lives beside its layers: lower n_gpu_layers, or set type_k and type_v."),
    "lora_base": (None, "An adapter is applied to the model as it is, quantized or not: leave it out."),
    "numa": (False, "Start the process under numactl."),
}
REFUSED_IN_PYTHON: Refusals = {
    **REFUSED,
    "attention_type": (-1, _DEFAULT),
    "op_offload": (None, _DEFAULT),
    "swa_full": (None, "Sliding-window models reuse prefixes without it: leave it out."),
    "spm_infill": (False, "Write the model's fill-in-the-middle markers into the prompt."),
    "chat_handler": (None, "For a format, give chat_template, which is Jinja. For images, give mmproj, the projector."),
    "draft_model": (None, "Prompt lookup is on by default. For a small model, give draft with its name."),
    "tokenizer": (None, "The tokenizer in the GGUF is always used: leave it out."),
}


def typed(name: str, kind: Any, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise RequestError(f"{name}: {error.errors()[0]['msg']}", name) from None


def without_refused(given: Mapping[str, Any], refusals: Refusals) -> dict[str, Any]:
    for name, (neutral, advice) in refusals.items():
        value = given.get(name)
        if isinstance(value, str) and isinstance(neutral, int | float):
            value = typed(name, bool | float, value)
        if value not in (None, neutral):
            raise RequestError(f"{name} is not supported. {advice}", name)
    return {name: value for name, value in given.items() if name not in refusals and value is not None}


def load_options(given: Mapping[str, Any], refusals: Refusals) -> dict[str, Any]:
    """`given` as options of `LLM`. Other names pass through, for `LLM` to take or refuse."""
    options: dict[str, Any] = {}
    for name, value in without_refused(given, refusals).items():
        if name in RENAMED:
            ours, kind, change = RENAMED[name]
            value = typed(name, kind, value)
            value = change(value) if change else value
            options[ours] = min(value, options.get(ours, value)) if ours == "n_batch" else value
        elif name not in HARMLESS:
            options[name] = value
    return options


def asking(options: Mapping[str, Any]) -> dict[str, Any]:
    """For an embedding model, which lacks most options: less those that ask for nothing."""
    return {name: value for name, value in options.items() if value is not None and (name != "flash_attn" or value)}
