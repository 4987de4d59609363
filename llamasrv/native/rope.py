"""The options that change a model's rotary position embedding (RoPE), as to extend its context with YaRN."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from llamasrv._options import INT32_MAX, StrictDict
from llamasrv.native import raw
from llamasrv.native.runtime import logs

MAX_CONTEXT = 2**26
_YARN_FACTORS = ("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow")


class RopeOptions(StrictDict, total=False):
    rope_freq_base: Annotated[
        float | None, Field(default=None, gt=0, description="RoPE base frequency. Default: the model's.")
    ]
    rope_freq_scale: Annotated[
        float | None,
        Field(
            default=None, gt=0, description="RoPE frequency scale: 1/N for N times the context. Default: the model's."
        ),
    ]
    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None,
        BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
        Field(default=None, description="How RoPE is scaled: none, linear or yarn. Default: the model's."),
    ]
    yarn_orig_ctx: Annotated[
        int | None,
        Field(default=None, ge=1, le=INT32_MAX, description="YaRN: the unscaled context length. Default: the model's."),
    ]
    yarn_ext_factor: Annotated[
        float | None,
        Field(default=None, ge=0, le=100, description="YaRN: the extrapolation mix; 0 interpolates. Default: 1."),
    ]
    yarn_attn_factor: Annotated[
        float | None,
        Field(default=None, gt=0, le=100, description="YaRN: the attention's magnitude, if yarn_ext_factor is 0."),
    ]
    yarn_beta_fast: Annotated[
        float | None, Field(default=None, gt=0, le=1e6, description="YaRN: the low correction dimension, usually 32.")
    ]
    yarn_beta_slow: Annotated[
        float | None, Field(default=None, gt=0, le=1e6, description="YaRN: the high correction dimension, usually 1.")
    ]


def apply(options: Mapping[str, Any], params: Any) -> None:
    """Copy checked `RopeOptions` into llama.cpp's context parameters, whose defaults mean "as the model says"."""
    for name in ("rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", *_YARN_FACTORS):
        if options[name] is not None:
            setattr(params, name, options[name])
    if options["rope_scaling"]:
        params.rope_scaling_type = getattr(raw, f"LLAMA_ROPE_SCALING_TYPE_{options['rope_scaling'].upper()}")


def warn_of_unused(options: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Log each of the checked `RopeOptions` that llama.cpp is going to disregard, given the others."""
    scaling, mix = options["rope_scaling"] or _stored(metadata, "type"), options["yarn_ext_factor"]
    if scaling == "yarn" if mix is None else mix > 0:
        unused = {"yarn_attn_factor": "llama.cpp computes it from rope_freq_scale, unless yarn_ext_factor is 0"}
    else:
        names = ("yarn_beta_fast", "yarn_beta_slow", *(["yarn_orig_ctx"] if scaling != "yarn" else []))
        unused = dict.fromkeys(names, "it needs rope_scaling to be yarn, and yarn_ext_factor above 0")
    if scaling == "none":
        unused["rope_freq_scale"] = "it needs rope_scaling to be linear or yarn"
    for name, reason in unused.items():
        if options[name] is not None:
            logs.logger.warning("%s has no effect: %s.", name, reason)


def scaled_context(n_ctx_train: int, options: Mapping[str, Any], metadata: Mapping[str, str]) -> int:
    """Return the context length that a model handles: the trained one, unless `options` ask for YaRN and a scale."""
    if options.get("rope_scaling") != "yarn" or not (scale := options.get("rope_freq_scale")):
        return n_ctx_train
    stored = _stored(metadata, "original_context_length")
    original = options.get("yarn_orig_ctx") or (int(stored) if stored.isdecimal() else 0) or n_ctx_train
    return int(max(2, min(original / scale, MAX_CONTEXT)))


def _stored(metadata: Mapping[str, str], key: str) -> str:
    return metadata.get(f"{metadata.get('general.architecture')}.rope.scaling.{key}", "")
