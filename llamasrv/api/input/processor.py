"""Turns a caller's messages and options into frozen requests, so that all bad input fails before anything runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter

from llamasrv import chat, native
from llamasrv.api import lengths
from llamasrv.api.adapters import Adapters
from llamasrv.api.options import MOST_CHOICES, ChatOptions, CompletionOptions, GenerationOptions
from llamasrv.api.reading import Reading
from llamasrv.api.results import T
from llamasrv.api.vision import Vision
from llamasrv.chat import Output as Form
from llamasrv.chat import Turn
from llamasrv.chat.format import Screen
from llamasrv.engine.reply import Prompt, Request
from llamasrv.engine.worker import Engine
from llamasrv.errors import RequestError
from llamasrv.native._options import checked, only
from llamasrv.native.sampling import SamplingOptions, recommended_sampling

Messages = str | Sequence[Mapping[str, Any]]
TextOrIds = str | Sequence[int]
Prompts = TextOrIds | Sequence[TextOrIds]
Output = type[T] | Mapping[str, Any] | chat.Output | None

# Low enough to forbid a token, yet finite, so that a grammar which allows nothing else can still end.
NEVER = -1e9
MOST_MESSAGES = 10_000
# A prediction is cut to the context, so more than this for each of its tokens need not be tokenized.
_PREDICTED_CHARACTERS = 8


def as_messages(messages: Messages) -> Sequence[Mapping[str, Any]]:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


class Preparer:
    """Runs on callers' threads, any number at once."""

    def __init__(
        self,
        model: native.Model,
        chat_format: chat.ChatFormat,
        engine: Engine,
        adapters: Adapters,
        vision: Vision | None,
    ) -> None:
        self.format = chat_format
        self._adapters = adapters
        self._vision = vision
        self._vocab = model.vocab
        self._recommended = recommended_sampling(model.metadata)
        self._n_ctx = engine.stepper.scheduler.pool.capacity
        self._engine = engine

    def chat(self, messages: Messages, output: Output[T], given: ChatOptions) -> Reading[T]:
        options = self._checked(ChatOptions, given)
        form, parse = _read_output(output)
        turn = self._turn(messages, form, options, partial(lengths.screen, n_ctx=self._n_ctx, param="messages"))
        request = self._request(self._prompt(turn, options), "messages", options)
        request = replace(request, constraint=turn.constraint, visible=turn.visible)
        return Reading(self._engine.prepare(_choices([request], options["n"])), options["n"], parse, turn.parser)

    def batch(self, conversations: Iterable[Messages], output: Output[T], given: ChatOptions) -> list[Reading[T]]:
        if isinstance(conversations, str):
            raise RequestError("batch takes a list of strings or of conversations, not one string.", "conversations")
        return [self.chat(messages, output, given) for messages in conversations]

    def prompt_tokens(self, messages: Messages, given: ChatOptions) -> list[int]:
        options = checked(ChatOptions, given)
        return list(self._prompt(self._turn(messages, None, options), options).tokens)

    def _prompt(self, turn: Turn, options: ChatOptions) -> Prompt:
        if not turn.images:
            return Prompt(turn.tokens)
        if self._vision is None:
            place, advice = turn.images[0][1].place, "If it can see, load it with its projector as mmproj."
            raise RequestError(f"{place} is an image, and this model takes only text. {advice}", place)
        return self._vision.prompt(turn, options["cache_salt"])

    def _turn(self, messages: Messages, form: Form | None, options: ChatOptions, screen: Screen | None = None) -> Turn:
        self._engine.check()
        if isinstance(messages, list | tuple) and len(messages) > MOST_MESSAGES:
            raise RequestError(
                f"A conversation may have {MOST_MESSAGES:,} messages, not {len(messages):,}.", "messages"
            )
        shape = chat.ChatOptions(
            tools=[chat.function_tool(tool).definition if callable(tool) else tool for tool in options["tools"]],
            tool_choice=options["tool_choice"],
            parallel_tool_calls=options["parallel_tool_calls"],
            output=form,
            reasoning_effort=options["reasoning_effort"],
            reasoning_budget=options["reasoning_budget"],
            chat_template_kwargs=options["chat_template_kwargs"],
        )
        return self.format.prepare(as_messages(messages), shape, screen)

    def completion(self, prompts: Prompts, output: Output[T], given: CompletionOptions) -> Reading[T]:
        options = self._checked(CompletionOptions, given)
        form, parse = _read_output(output)
        if form and options["echo"]:
            parse = None
        listed = _as_list(prompts)
        if len(listed) * options["n"] > MOST_CHOICES:
            raise RequestError(f"One request may have {MOST_CHOICES} choices in all; split it.", "prompt")
        constraint = self.format.constrain(form) if form else None
        requests = [self._request(Prompt(self._tokens(prompt)), "prompt", options) for prompt in listed]
        requests = [replace(request, constraint=constraint, score_prompt=options["echo"]) for request in requests]
        echoes = [p if isinstance(p, str) else self._vocab.decode(p, special=True) for p in listed if options["echo"]]
        return Reading(self._engine.prepare(_choices(requests, options["n"])), options["n"], parse, echoes=echoes)

    def _checked(self, kind: type[T], given: Mapping[str, Any]) -> T:
        self._engine.check()
        return checked(kind, {**self._recommended, **{k: v for k, v in given.items() if v is not None}})

    def _tokens(self, prompt: TextOrIds) -> list[int]:
        vocab = self._vocab
        if isinstance(prompt, str):
            # A raw prompt is its own template, so its markers count, as in llama-server.
            encode = partial(vocab.encode, parse_special=True)
            lengths.screen(prompt, encode, n_ctx=self._n_ctx, param="prompt")
            tokens = encode(prompt)
            if vocab.adds_bos and tokens[:2] == [vocab.bos, vocab.bos]:
                del tokens[0]
        else:
            try:
                tokens = vocab.check(prompt)
            except RequestError as error:
                raise RequestError(str(error), "prompt") from None
        if not tokens and vocab.bos is None:
            raise RequestError("The prompt is empty, and this model has no token to begin with.", "prompt")
        return tokens or [cast(int, vocab.bos)]

    def _request(self, prompt: Prompt, param: str, options: GenerationOptions) -> Request:
        room, asked = self._n_ctx - len(prompt.tokens), options["max_tokens"]
        if room < (asked != 0):
            raise lengths.overflow(self._n_ctx, str(len(prompt.tokens)), param)
        sampling = only(SamplingOptions, options)
        if options["ignore_eos"]:
            sampling["logit_bias"] = sampling["logit_bias"] | dict.fromkeys(self._vocab.eog, NEVER)
        stop, predicted = options["stop"], (options["prediction"] or "")[: self._n_ctx * _PREDICTED_CHARACTERS]
        return Request(
            prompt,
            sampling,
            room if asked is None else min(room, asked),
            stop=list(filter(None, [stop] if isinstance(stop, str) else stop)),
            logprobs=options["logprobs"],
            prediction=self._vocab.encode(predicted, add_special=False)[: self._n_ctx],
            scope=options["cache_salt"],
            adapter=self._adapters.choose(options["lora"], options["lora_scale"]),
        )


def _as_list(prompts: Prompts) -> list[TextOrIds]:
    if isinstance(prompts, str):
        return [prompts]
    try:
        items: list[Any] = list(prompts)
    except TypeError:
        raise RequestError("A prompt is text, a list of token ids, or a list of those.", "prompt") from None
    if not items:
        raise RequestError("The prompt is an empty list.", "prompt")
    return items if hasattr(items[0], "__len__") else [items]


def _choices(requests: Sequence[Request], n: int) -> list[Request]:
    """`n` of each request. Under a seed each gets its own, or they would all be the same."""

    def nth(request: Request, index: int) -> Request:
        seed = request.sampling["seed"]
        if seed is None or not index:
            return request
        return replace(request, sampling=request.sampling | {"seed": (seed + index * 0x9E3779B9) % 2**64})

    return [nth(request, index) for request in requests for index in range(n)]


def _read_output(output: Output[T]) -> tuple[chat.Output | None, Callable[[str], Any] | None]:
    """The form that the reply must take, and the function that reads it."""
    if output is None:
        return None, None
    if isinstance(output, Mapping):
        output = chat.JsonSchema(output)
    if isinstance(output, chat.Output):
        return output, json.loads if isinstance(output, chat.JsonSchema) else str
    forms = "a pydantic class or other type, a JSON Schema, Regex(...), Choices([...]) or Gbnf(...)"
    if isinstance(output, str | list | tuple):
        raise RequestError(f"output must be {forms}.", "output")
    try:
        adapter = TypeAdapter(output)
        return chat.JsonSchema(adapter.json_schema()), adapter.validate_json
    except PydanticUserError as error:
        raise RequestError(f"output must be {forms}: {error.message}", "output") from None
