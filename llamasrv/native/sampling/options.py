"""The options of a sampler, with llama-server's defaults. `sampler.py` says how to add one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Literal, cast

from pydantic import AfterValidator, BeforeValidator, Field

from llamasrv._options import INT32_MAX, StrictDict, checked, from_json
from llamasrv.errors import RequestError
from llamasrv.native import raw

Probability = Annotated[float, Field(ge=0, le=1)]
Window = Annotated[int, Field(ge=-1, le=INT32_MAX)]
# llama.cpp and its clients ask for a random seed with either.
RANDOM_SEEDS = (-1, raw.LLAMA_DEFAULT_SEED)
# Low enough to forbid a token, yet finite, so that a grammar which allows nothing else can still end.
BANNED_BIAS = -1e9
Seed = Annotated[
    int | None,
    Field(default=None, ge=-(2**63), lt=2**64, description="Default, and with -1: fresh entropy."),
    AfterValidator(lambda seed: None if seed in RANDOM_SEEDS else seed),
]


class SamplerChainOptions(StrictDict, total=False):
    """The sampling options that many requests can share."""

    temperature: Annotated[float, Field(default=0.8, ge=0, le=100, description="0 is greedy sampling.")]
    top_k: Annotated[int, Field(default=40, ge=-1, le=INT32_MAX, description="0 or -1 keeps every token.")]
    top_p: Annotated[Probability, Field(default=0.95)]
    min_p: Annotated[Probability, Field(default=0.05)]
    typical_p: Annotated[Probability, Field(default=1.0)]
    top_n_sigma: Annotated[
        float,
        Field(
            default=-1.0,
            ge=-1,
            le=100,
            description="Keep logits within this many standard deviations of the highest; 0 or -1 keeps all.",
        ),
    ]
    repeat_penalty: Annotated[float, Field(default=1.0, ge=0.01, le=100)]
    frequency_penalty: Annotated[float, Field(default=0.0, ge=-2, le=2)]
    presence_penalty: Annotated[float, Field(default=0.0, ge=-2, le=2)]
    repeat_last_n: Annotated[Window, Field(default=64, description="Tokens that the penalties see; -1 is all.")]
    dry_multiplier: Annotated[float, Field(default=0.0, ge=0, le=100, description="0 switches DRY off.")]
    dry_base: Annotated[float, Field(default=1.75, ge=1, le=100)]
    dry_allowed_length: Annotated[int, Field(default=2, ge=0, le=INT32_MAX)]
    dry_penalty_last_n: Annotated[Window, Field(default=64, description="Tokens that DRY sees; -1 is all.")]
    dry_sequence_breakers: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=40, pattern=r"^[^\x00]*$")]],
        Field(default=["\n", ":", '"', "*"], max_length=raw.LLAMA_DRY_MAX_SEQ_BREAKERS),
        BeforeValidator(from_json),
    ]
    xtc_probability: Annotated[Probability, Field(default=0.0, description="0 switches XTC off.")]
    xtc_threshold: Annotated[Probability, Field(default=0.1)]
    mirostat: Annotated[
        Literal[0, 1, 2], BeforeValidator(from_json), Field(default=0, description="Replaces the filters and XTC.")
    ]
    mirostat_tau: Annotated[float, Field(default=5.0, ge=0, le=100)]
    mirostat_eta: Annotated[Probability, Field(default=0.1)]


class SamplingOptions(SamplerChainOptions, total=False):
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=BANNED_BIAS, le=-BANNED_BIAS)]],
        Field(default={}, description="Added to logits, by token."),
    ]
    seed: Seed


_METADATA_NAMES = {"temp": "temperature", "penalty_last_n": "repeat_last_n", "penalty_repeat": "repeat_penalty"}


def recommended_sampling(metadata: Mapping[str, str]) -> SamplingOptions:
    """Return the sampling settings in a GGUF's metadata, less any that are invalid or unknown here."""
    found = {}
    for key, value in metadata.items():
        if key.startswith("general.sampling."):
            name = key.removeprefix("general.sampling.")
            name = _METADATA_NAMES.get(name, name)
            with suppress(RequestError):
                found[name] = dict(checked(SamplingOptions, {name: value}))[name]
    return cast(SamplingOptions, found)
