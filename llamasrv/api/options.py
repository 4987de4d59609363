"""The options of an `LLM` and of its calls. The server's fields and the command line's flags come from these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SkipValidation, with_config

from llamasrv.api.adapters import MOST_SCALE, by_name
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native._options import STRICT_KEYS, CommaList
from llamasrv.native.context import ComputeOptions
from llamasrv.native.model import ModelOptions
from llamasrv.native.sampling import SamplingOptions

MOST_CHOICES = 2048
MOST_ALTERNATIVES = 100

StopString = Annotated[str, Field(max_length=4096)]
Alternatives = Annotated[int | None, Field(default=None, ge=0, le=MOST_ALTERNATIVES)]
Tool = Callable[..., Any] | Mapping[str, Any]
LoraScale = Annotated[
    float | None,
    Field(default=None, ge=-MOST_SCALE, le=MOST_SCALE, description="The adapter's strength. Default: its own."),
]


@with_config(STRICT_KEYS)
class LLMOptions(ModelOptions, ComputeOptions, total=False):
    n_parallel: Annotated[
        int | None,
        Field(
            default=None,
            ge=1,
            le=256,
            description="Requests that run at once. Default: 32, or 4 for recurrent and sliding-window models.",
        ),
    ]
    draft: Annotated[
        str,
        Field(
            default="ngram",
            description="Where drafts come from, joined by commas: ngram, a smaller model, layers:N; or none.",
        ),
    ]
    cache_ram: Annotated[
        int | None,
        Field(
            default=None,
            ge=0,
            description="MiB of RAM for prefixes evicted from the KV pool. Default: an eighth of memory, up to 4096.",
        ),
    ]
    stream_interval: Annotated[
        float,
        Field(default=50, ge=0, description="Tokens that come within this many ms are sent together; 0 sends each."),
    ]
    chat_template: Annotated[
        str | None, Field(default=None, description="A Jinja template, or its file. Default: the model's own.")
    ]
    lora: Annotated[
        dict[str, str],
        BeforeValidator(by_name),
        Field(default={}, description="LoRA adapters for requests to choose from, as NAME=FILE[:SCALE] and commas."),
    ]
    mmproj: Annotated[
        str | Path | None,
        Field(default=None, description="The projector for images, or none. Default: the one in the model's Hub repo."),
    ]
    image_hosts: Annotated[
        CommaList,
        Field(default=[], description="Hosts, joined by commas, that images may be fetched from. Default: none."),
    ]


@with_config(STRICT_KEYS)
class NamedModel(LLMOptions, total=False):
    """What a command line needs to load a model."""

    model: Annotated[str, Field(default=DEFAULT_MODEL, description="A GGUF file, a folder or a Hub repository.")]


@with_config(STRICT_KEYS)
class SharedOptions(SamplingOptions, total=False):
    """The options that are spelled the same in Python and over HTTP."""

    max_tokens: Annotated[int | None, Field(default=None, ge=0, description="Default: until the context is full.")]
    stop: Annotated[StopString | Annotated[list[StopString], Field(max_length=256)], Field(default=[])]
    n: Annotated[int, Field(default=1, ge=1, le=128, description="Choices to generate for each prompt.")]
    ignore_eos: Annotated[bool, Field(default=False, description="Never draw a token that ends the generation.")]
    cache_salt: Annotated[
        str | None,
        Field(default=None, max_length=1024, description="Caches and drafts are shared only under the same salt."),
    ]
    lora_scale: LoraScale


@with_config(STRICT_KEYS)
class GenerationOptions(SharedOptions, total=False):
    lora: Annotated[str | None, Field(default=None, description="The name of one of the LLM's adapters.")]
    logprobs: Alternatives
    prediction: Annotated[str | None, Field(default=None, description="Text that the reply will largely repeat.")]


@with_config(STRICT_KEYS)
class CompletionOptions(GenerationOptions, total=False):
    echo: Annotated[bool, Field(default=False, description="Start with the prompt, and with logprobs score it.")]


@with_config(STRICT_KEYS)
class TurnOptions(SharedOptions, total=False):
    """The options of a chat that are spelled the same in Python and over HTTP. The chat layer checks their content."""

    tool_choice: Annotated[str | dict[str, Any], Field(default="auto")]
    parallel_tool_calls: Annotated[bool, Field(default=True)]
    reasoning_effort: Annotated[str | None, Field(default=None)]
    reasoning_budget: Annotated[int | None, Field(default=None, ge=0, description="The most tokens of thinking.")]
    chat_template_kwargs: Annotated[dict[str, Any] | None, Field(default=None)]


@with_config(STRICT_KEYS)
class ChatOptions(GenerationOptions, TurnOptions, total=False):
    tools: Annotated[Sequence[SkipValidation[Tool]], Field(default=())]
