"""Turns a caller's messages and options into frozen requests, so that all bad input fails before anything runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter

from llamasrv import chat, native
from llamasrv._options import checked, only
from llamasrv.api.input import prompt_length
from llamasrv.api.input.adapters import Adapters
from llamasrv.api.input.callbacks import Callbacks, refuse_reentry
from llamasrv.api.input.choices import check_prompt_tokens, make_choices
from llamasrv.api.input.defaults import RequestDefaults, has_system_message, with_defaults, with_system_prompt
from llamasrv.api.input.infill import Infill
from llamasrv.api.input.vision import ImageReader, Vision
from llamasrv.api.options import MAX_CHOICES, ChatOptions, CompletionOptions, GenerationOptions, ScoreOptions
from llamasrv.api.output.answer_stops import AnswerStops
from llamasrv.api.output.processor import OutputProcessor
from llamasrv.api.results import T
from llamasrv.chat import ChatPrompt, ImagePart
from llamasrv.chat import Output as OutputFormat
from llamasrv.chat.format import PromptCheck
from llamasrv.engine.core import Engine, RequestHandle
from llamasrv.engine.output.detokenizer import StopStrings
from llamasrv.engine.request import Prompt, Request
from llamasrv.errors import RequestError
from llamasrv.loading import diffusion
from llamasrv.native.sampling.options import BANNED_BIAS, SamplingOptions, recommended_sampling
from llamasrv.native.sampling.sampler import BatchSampler

Messages = str | Sequence[Mapping[str, Any]]
TextOrIds = str | Sequence[int]
Prompts = TextOrIds | Sequence[TextOrIds]
Output = type[T] | Mapping[str, Any] | chat.Output | None

MAX_MESSAGES = 10_000
# A prediction is cut to the context length, so at most this many characters for each token are tokenized.
_MAX_CHARACTERS_PER_TOKEN = 8


def as_messages(messages: Messages) -> Sequence[Mapping[str, Any]]:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


class InputProcessor:
    """Validates, renders and tokenizes calls. It runs on callers' threads, any number at once."""

    def __init__(
        self,
        model: native.Model,
        chat_format: chat.ChatFormat,
        engine: Engine,
        adapters: Adapters,
        vision: Vision | None,
        defaults: RequestDefaults,
    ) -> None:
        self.format = chat_format
        self._adapters = adapters
        self._vision = vision
        self._vocab = model.vocab
        self._is_diffusion = model.is_diffusion
        recommended = recommended_sampling(model.metadata)
        self._defaults = {**(diffusion.usable_sampling(recommended) if self._is_diffusion else recommended), **defaults}
        self._system_prompt = defaults.get("system_prompt")
        self._n_ctx = engine.limits.max_model_len
        self._infill = Infill(model.vocab, self._n_ctx)
        self._engine = engine

    def chat(self, messages: Messages, output: Output[T], given: ChatOptions) -> OutputProcessor[T]:
        """Prepare a chat request, without submitting it."""
        options = self._checked(ChatOptions, given)
        output_format, parse = read_output(output)
        check_length = partial(prompt_length.check_length, n_ctx=self._n_ctx, param="messages")
        chat_prompt, prompt = self._render(messages, output_format, options, check_length)
        if self._is_diffusion:
            needs_grammar = "output" if output_format else "tools" if options["tools"] else "reasoning_effort"
            diffusion.check_call(options, needs_grammar if chat_prompt.constraint else None)
        [request] = self._requests([prompt], "messages", options)
        stop = (
            partial(AnswerStops, chat_prompt.parser, stops) if (stops := self._stops(options, output_format)) else None
        )
        request = replace(request, stop=stop, constraint=chat_prompt.constraint, visible=chat_prompt.visible)
        handle, callbacks = self._prepare([request], options)
        return OutputProcessor(handle, options["n"], parse, stop or chat_prompt.parser, callbacks=callbacks)

    def check_batch(self, conversations: Iterable[Messages], output: Output[T], given: ChatOptions) -> None:
        """Raise for what would be wrong with every item of a batch."""
        if isinstance(conversations, str):
            raise RequestError("batch takes a list of strings or of conversations, not one string.", "conversations")
        self._checked(ChatOptions, given)
        read_output(output)

    def prompt_tokens(self, messages: Messages, given: ChatOptions) -> list[int]:
        _, prompt = self._render(messages, None, self._checked(ChatOptions, given))
        return list(prompt.tokens)

    def _render(
        self,
        messages: Messages,
        output_format: OutputFormat | None,
        options: ChatOptions,
        check_prompt: PromptCheck | None = None,
    ) -> tuple[ChatPrompt, Prompt]:
        if isinstance(messages, list | tuple) and len(messages) > MAX_MESSAGES:
            raise RequestError(f"A conversation may have {MAX_MESSAGES:,} messages, not {len(messages):,}.", "messages")
        chat_options = chat.PromptOptions(
            tools=[chat.function_tool(tool).definition if callable(tool) else tool for tool in options["tools"]],
            tool_choice=options["tool_choice"],
            parallel_tool_calls=options["parallel_tool_calls"],
            output=output_format,
            reasoning_effort=options["reasoning_effort"],
            reasoning_budget=options["reasoning_budget"],
            chat_template_kwargs=options["chat_template_kwargs"],
            continue_final_message=options["continue_final_message"],
        )
        if options["system"] and has_system_message(messages):
            raise RequestError("The messages have a system message, and so does `system`. Keep one.", "system")
        system = self._system_prompt if options["system"] is None else options["system"]
        with with_system_prompt(as_messages(messages), system) as conversation:
            if not (vision := self._vision):
                chat_prompt = self.format.prepare(conversation, chat_options, check_prompt, _without_vision)
                return chat_prompt, Prompt(chat_prompt.tokens)
            reader = ImageReader(vision, options["cache_salt"])
            chat_prompt = self.format.prepare(conversation, chat_options, check_prompt, reader.check)
            return chat_prompt, vision.prompt(chat_prompt, reader) if chat_prompt.images else Prompt(chat_prompt.tokens)

    def completion(self, prompts: Prompts, output: Output[T], given: CompletionOptions) -> OutputProcessor[T]:
        """Prepare a text completion of one or more prompts, without submitting it."""
        options = self._checked(CompletionOptions, given)
        output_format, parse = read_output(output)
        if output_format and options["echo"]:
            parse = None
        if self._is_diffusion:
            diffusion.check_call(options, "output" if output_format else None)
        listed = _as_list(prompts)
        if len(listed) * options["n"] > MAX_CHOICES:
            raise RequestError(f"One request may have {MAX_CHOICES} choices in all; split it.", "prompt")
        constraint = self.format.constrain(output_format) if output_format else None
        tokenize, tokenized, n_tokens = self._prompt_tokenizer(options), [], 0
        for prompt in listed:
            tokenized.append(Prompt(tokenize(prompt)))
            check_prompt_tokens(n_tokens := n_tokens + len(tokenized[-1].tokens), options["n"])
        requests = self._requests(tokenized, "prompt", options)
        stop = self._stops(options, output_format)
        requests = [replace(one, constraint=constraint, stop=stop, score_prompt=options["echo"]) for one in requests]
        echoes = [p if isinstance(p, str) else self._vocab.decode(p, special=True) for p in listed if options["echo"]]
        handle, callbacks = self._prepare(requests, options)
        return OutputProcessor(
            handle,
            options["n"],
            parse,
            echoes=echoes,
            shares_scores=options["echo"] and options["logprobs"] is not None,
            callbacks=callbacks,
        )

    def scoring(self, prompt: Messages, continuations: Sequence[str], given: ScoreOptions) -> OutputProcessor[Any]:
        """Prepare a request with a choice for each continuation, whose logprobs are those of its tokens."""
        is_list = isinstance(continuations, list | tuple) and 0 < len(continuations) <= MAX_CHOICES
        if not (is_list and all(isinstance(text, str) and text for text in continuations)):
            raise RequestError(
                f"continuations must be a list of 1 to {MAX_CHOICES} texts, none empty.", "continuations"
            )
        if unknown := given.keys() - ScoreOptions.__annotations__:
            raise RequestError(f"score takes only {', '.join(ScoreOptions.__annotations__)}.", min(unknown))
        fixed, spaces = {"logprobs": 0, **given, "max_tokens": 0}, ""
        options: GenerationOptions
        if isinstance(prompt, str):
            options = self._checked(CompletionOptions, fixed)
            # A word's token begins with the space before it, so spaces at the prompt's end go to the continuation.
            text = prompt.rstrip(" ")
            start, spaces = Prompt(self._tokens(text) if text or self._vocab.adds_bos else []), prompt[len(text) :]
        else:
            options = chat_options = self._checked(ChatOptions, fixed)
            check_length = partial(prompt_length.check_length, n_ctx=self._n_ctx, param="messages")
            _, start = self._render(prompt, None, chat_options, check_length)
        if self._is_diffusion:
            diffusion.check_call(options, None)
        encode, prompts, n_tokens = partial(self.format.encode_continuation, starts_text=prompt == ""), [], 0
        for text in continuations:
            prompt_length.check_length(text, encode, n_ctx=self._n_ctx, param="continuations")
            prompts.append(replace(start, tokens=[*start.tokens, *encode(spaces + text)]))
            check_prompt_tokens(n_tokens := n_tokens + len(prompts[-1].tokens), 1)
        requests = self._requests(prompts, "continuations", options)
        requests = [replace(request, score_prompt=True, score_start=len(start.tokens)) for request in requests]
        return OutputProcessor(self._engine.prepare(make_choices(requests, 1)), 1, None)

    def _prepare(self, requests: list[Request], options: GenerationOptions) -> tuple[RequestHandle, Callbacks | None]:
        """Build the choices of `requests`, with the caller's logits processors if there are any."""
        choices = make_choices(requests, options["n"])
        if options["logits_processor"] is None:
            return self._engine.prepare(choices), None
        callbacks = Callbacks(self._engine, options["logits_processor"])
        return self._engine.prepare([callbacks.attach(choice, self._vocab.eog) for choice in choices]), callbacks

    def _stops(self, options: GenerationOptions, output: OutputFormat | None) -> Callable[[], StopStrings] | None:
        """Return the factory of the reply's stop strings.

        They never cut structured output short of a whole match, except GBNF, whose users cut it as in llama.cpp.
        """
        stops = list(filter(None, [options["stop"]] if isinstance(options["stop"], str) else options["stop"]))
        if not stops or isinstance(output, chat.JsonSchema | chat.Choices):
            return None
        return partial(StopStrings, stops, self.format.text_matcher(output) if isinstance(output, chat.Regex) else None)

    def _checked(self, kind: type[T], given: Mapping[str, Any]) -> T:
        self._engine.check()
        refuse_reentry(self._engine)
        defaults: Any = only(kind, self._defaults)
        return checked(kind, with_defaults(given, defaults), ["output"])

    def _prompt_tokenizer(self, options: CompletionOptions) -> Callable[[TextOrIds], list[int]]:
        """Return the function that gives a completion's prompt its tokens. With a suffix, the prompt is the prefix."""
        if options["suffix"] is None:
            if options["infill_context"]:
                raise RequestError('infill_context needs a suffix. At the end of a file, give "".', "infill_context")
            return self._tokens
        if options["echo"]:
            raise RequestError("echo cannot be combined with suffix. Leave one out.", "echo")
        before, after = self._infill.frame(options["suffix"], options["infill_context"])

        def tokenize(prefix: TextOrIds) -> list[int]:
            tokens = self._infill.encode(prefix, "prompt") if isinstance(prefix, str) else self._checked_ids(prefix)
            return before + tokens + after

        return tokenize

    def _checked_ids(self, prompt: Sequence[int]) -> list[int]:
        try:
            return self._vocab.check(prompt)
        except RequestError as error:
            raise RequestError(str(error), "prompt") from None

    def _tokens(self, prompt: TextOrIds) -> list[int]:
        vocab = self._vocab
        if isinstance(prompt, str):
            # A raw prompt is its own template, so special tokens in it are parsed, as in llama-server.
            encode = partial(vocab.encode, parse_special=True)
            prompt_length.check_length(prompt, encode, n_ctx=self._n_ctx, param="prompt")
            tokens = encode(prompt)
            if vocab.adds_bos and tokens[:2] == [vocab.bos, vocab.bos]:
                del tokens[0]
        else:
            tokens = self._checked_ids(prompt)
        if not tokens and vocab.bos is None:
            raise RequestError("The prompt is empty, and this model has no token to begin with.", "prompt")
        return tokens or [cast(int, vocab.bos)]

    def _max_tokens(self, prompt: Prompt, param: str, max_tokens: int | None) -> int:
        tokens_left = self._n_ctx - len(prompt.tokens)
        # With max_tokens=0 the prompt is only scored, so it may fill the whole context.
        min_output_tokens = 0 if max_tokens == 0 else 1
        if tokens_left < min_output_tokens:
            raise prompt_length.overflow(self._n_ctx, str(len(prompt.tokens)), param)
        return tokens_left if max_tokens is None else min(tokens_left, max_tokens)

    def _requests(self, prompts: Sequence[Prompt], param: str, options: GenerationOptions) -> list[Request]:
        """Return a request for each prompt. What does not depend on the prompt is made once."""
        limits = [self._max_tokens(prompt, param, options["max_tokens"]) for prompt in prompts]
        sampling = only(SamplingOptions, options)
        if options["ignore_eos"]:
            sampling["logit_bias"] = sampling["logit_bias"] | dict.fromkeys(self._vocab.eog, BANNED_BIAS)
        predicted = (options["prediction"] or "")[: self._n_ctx * _MAX_CHARACTERS_PER_TOKEN]
        request = partial(
            Request,
            sampler=BatchSampler(self._vocab, **sampling),
            seed=options["seed"],
            logprobs=options["logprobs"],
            prediction=self._vocab.encode(predicted, add_special=False)[: self._n_ctx],
            scope=options["cache_salt"],
            reports_progress=options["return_progress"],
            reuse_prefix=options["cache_prompt"],
            adapter=self._adapters.choose(options["lora"], options["lora_scale"]),
        )
        return [request(prompt, max_tokens=limit) for prompt, limit in zip(prompts, limits, strict=True)]


def _without_vision(image: ImagePart) -> str:
    """Refuse an image that the user asks about. For any other, return why it is left out."""
    if image.origin == "question":
        advice = "If it can see, load it with its projector as mmproj."
        raise RequestError(f"{image.place} is an image, and this model takes only text. {advice}", image.place)
    return "the model takes only text"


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


def read_output(output: Output[T]) -> tuple[chat.Output | None, Callable[[str], Any] | None]:
    """Return the structured output format that `output` asks for, and the function that parses the reply."""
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
