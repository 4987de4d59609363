"""The options of an `LLM` and of its calls. The server's fields and the command line's flags come from these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Required, TypedDict

from pydantic import Field, SkipValidation

from llamasrv._options import CommaList, StrictDict, checked, checked_given
from llamasrv.api.input.adapters import MAX_SCALE
from llamasrv.api.input.callbacks import LogitsProcessor
from llamasrv.api.input.defaults import Defaults, RequestDefaults, with_defaults
from llamasrv.chat.tools import ToolFormatName
from llamasrv.errors import RequestError
from llamasrv.loading.options import LoadOptions
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native.sampling.options import SamplingOptions

MAX_CHOICES = 2048
MAX_TOP_LOGPROBS = 100
MAX_INFILL_FILES = 10_000

StopString = Annotated[str, Field(max_length=4096)]
Alternatives = Annotated[int | None, Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)]
ReturnProgress = Annotated[bool, Field(default=False, description="Stream how far the prompt has been computed.")]
Tool = Callable[..., Any] | Mapping[str, Any]
LoraScale = Annotated[
    float | None,
    Field(default=None, ge=-MAX_SCALE, le=MAX_SCALE, description="The adapter's strength. Default: its own."),
]


class LLMOptions(LoadOptions, total=False):
    """The options with which an `LLM` loads and runs its model."""

    stream_interval: Annotated[
        float,
        Field(default=50, ge=0, description="Tokens that come within this many ms are sent together; 0 sends each."),
    ]
    chat_template: Annotated[
        str | None, Field(default=None, description="A Jinja chat template, or its file. Default: the model's own.")
    ]
    tool_format: Annotated[
        ToolFormatName | None,
        Field(default=None, description="The syntax of tool calls. Default: the one that the chat template has."),
    ]
    image_hosts: Annotated[
        CommaList,
        Field(default=[], description="Hosts, joined by commas, that images may be fetched from. Default: none."),
    ]
    defaults: Annotated[Defaults, Field(default={}, description="What calls get for the options that they leave out.")]


class LLMKeywords(LLMOptions, RequestDefaults, total=False):
    """The keyword arguments of `LLM`: its options, and each key of `defaults` by itself."""

    system: str | None


def gather_defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` with its request defaults, such as `temperature`, checked and moved into its `defaults`."""
    loose = {name: value for name, value in table.items() if name in RequestDefaults.__annotations__}
    if not loose:
        return dict(table)
    gathered = checked_given(LLMOptions, {"defaults": table.get("defaults")}).get("defaults", {})
    rest = {name: value for name, value in table.items() if name not in loose}
    return rest | {"defaults": with_defaults(checked_given(RequestDefaults, loose), gathered)}


def llm_options(keywords: LLMKeywords) -> LLMOptions:
    """Validate the keyword arguments of `LLM`, and fill in the defaults."""
    given: dict[str, Any] = dict(keywords)
    if (system := given.pop("system", None)) is not None and given.setdefault("system_prompt", system) != system:
        raise RequestError("system and system_prompt are one option. Give one of them.", "system")
    return checked(LLMOptions, gather_defaults(given), list(LLMKeywords.__annotations__))


class NamedModel(LLMOptions, total=False):
    """What a command line needs to load a model."""

    model: Annotated[str, Field(default=DEFAULT_MODEL, description="A GGUF file, a folder or a Hub repository.")]


class SharedOptions(SamplingOptions, total=False):
    """The options that are spelled the same in Python and over HTTP."""

    max_tokens: Annotated[int | None, Field(default=None, ge=0, description="Default: until the context is full.")]
    stop: Annotated[StopString | Annotated[list[StopString], Field(max_length=256)], Field(default=[])]
    n: Annotated[int, Field(default=1, ge=1, le=128, description="Choices to generate for each prompt.")]
    ignore_eos: Annotated[bool, Field(default=False, description="Never sample a token that ends the generation.")]
    cache_salt: Annotated[
        str | None,
        Field(default=None, max_length=1024, description="Only requests with the same salt share cached prompts."),
    ]
    cache_prompt: Annotated[
        bool, Field(default=True, description="Reuse a cached prefix. If false, the whole prompt is computed.")
    ]
    lora_scale: LoraScale


class GenerationOptions(SharedOptions, total=False):
    """The options of every call that generates, as Python spells them."""

    lora: Annotated[str | None, Field(default=None, description="The name of one of the LLM's adapters.")]
    logprobs: Alternatives
    return_progress: ReturnProgress
    prediction: Annotated[
        str | None, Field(default=None, description="Predicted output: text that the reply will largely repeat.")
    ]
    logits_processor: Annotated[
        SkipValidation[LogitsProcessor | Sequence[LogitsProcessor] | None],
        Field(default=None, description="Functions of the tokens so far and the logits, which return new logits."),
    ]


class InfillFile(StrictDict, total=False):
    """Another file, or a part of one, that the model sees while it fills in the middle."""

    filename: Annotated[str, Field(default="tmp")]
    text: Required[str]


class CompletionOptions(GenerationOptions, total=False):
    """The keyword arguments of `LLM.complete`."""

    echo: Annotated[bool, Field(default=False, description="Include the prompt, and any logprobs for it.")]
    suffix: Annotated[
        str | None, Field(default=None, description="Fill in the middle: the text that follows the completion.")
    ]
    infill_context: Annotated[
        list[InfillFile],
        Field(default=[], max_length=MAX_INFILL_FILES, description="Other files for the model to see, with `suffix`."),
    ]


class ChatFormatOptions(SharedOptions, total=False):
    """The options of a chat that are spelled the same in Python and over HTTP. The chat layer checks their content."""

    tool_choice: Annotated[str | dict[str, Any], Field(default="auto")]
    parallel_tool_calls: Annotated[bool, Field(default=True)]
    reasoning_effort: Annotated[str | None, Field(default=None)]
    reasoning_budget: Annotated[int | None, Field(default=None, ge=0, description="The most reasoning tokens.")]
    chat_template_kwargs: Annotated[dict[str, Any] | None, Field(default=None)]
    continue_final_message: Annotated[
        bool, Field(default=False, description="Continue the last message, the assistant's, instead of starting one.")
    ]


class ScoreOptions(TypedDict, total=False):
    """The keyword arguments of `LLM.score`. Each means what it does in `ChatOptions`. The last three need messages."""

    logprobs: int
    lora: str | None
    lora_scale: float | None
    cache_salt: str | None
    system: str | None
    reasoning_effort: str | None
    chat_template_kwargs: dict[str, Any] | None


class ChatOptions(GenerationOptions, ChatFormatOptions, total=False):
    """The keyword arguments of `LLM.chat`."""

    system: Annotated[
        str | None, Field(default=None, description="The system message. An empty one turns the default off.")
    ]
    tools: Annotated[Sequence[SkipValidation[Tool]], Field(default=())]
