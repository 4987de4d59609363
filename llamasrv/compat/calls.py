"""Translates llama-cpp-python's call arguments to our options, and our results to its dictionaries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from llamasrv import JsonSchema, Logprob, Result, Stream
from llamasrv.api.input.callbacks import Callbacks
from llamasrv.api.output.openai_format import Json, chat_delta, chat_logprobs
from llamasrv.compat.grammar import LlamaGrammar
from llamasrv.compat.settings import UnsupportedOptions, drop_unsupported
from llamasrv.errors import RequestError
from llamasrv.native.sampling.options import RANDOM_SEEDS

_UNSUPPORTED: UnsupportedOptions = {
    "tfs_z": (1.0, "llama.cpp has dropped tail-free sampling: use min_p."),
    "stopping_criteria": ([], "It is for completions. In a chat, use stop, or stream and leave the loop."),
    "functions": ([], "Use tools."),
    "function_call": (None, "Use tool_choice."),
}


def call_options(given: Mapping[str, Any]) -> Json:
    """Translate a call's arguments. Most names are the same; unknown ones are left for `LLM` to validate."""
    options = drop_unsupported(given, _UNSUPPORTED)
    options["mirostat"] = options.pop("mirostat_mode", None)
    if isinstance(limit := options.get("max_tokens"), int) and limit <= 0:
        del options["max_tokens"]
    if options.get("seed") in RANDOM_SEEDS:
        del options["seed"]
    if options.get("suffix") == "":
        del options["suffix"]
    # LangChain passes on these two forms of its own.
    match options.get("tool_choice"):
        case False:
            del options["tool_choice"]
        case str(name) if name not in ("auto", "none", "required") and options.get("tools"):
            options["tool_choice"] = {"type": "function", "function": {"name": name}}
    match options.pop("response_format", {"type": "text"}):
        case {"type": "text"}:
            pass
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_object", "schema": schema}:
            options["output"] = JsonSchema(schema or {"type": "object"})
        case {"type": "json_object"}:
            options["output"] = JsonSchema({"type": "object"})
        case _:
            raise RequestError(
                "response_format must have the type text, json_object or json_schema.", "response_format"
            )
    if grammar := options.pop("grammar", None):
        if not isinstance(grammar, LlamaGrammar):
            raise RequestError("grammar must be a LlamaGrammar from llamasrv.compat.", "grammar")
        options.setdefault("output", grammar.output)
    return options


def wait(stream: Stream, callbacks: Callbacks) -> Result:
    """Return the whole reply, or raise what one of its callbacks raised."""
    result = stream.result
    callbacks.raise_error()
    return result


def completion(base: Json, result: Result, offset: int) -> Json:
    """Build a text completion. `base` has the common fields, and `offset` is where `text_offset` starts."""
    choices = [
        _choice(index, choice.finish_reason, text=choice.text, logprobs=_completion_logprobs(choice.logprobs, offset))
        for index, choice in enumerate(result.choices)
    ]
    return {**base, "choices": choices, "usage": _usage(result)}


def completion_chunks(base: Json, stream: Stream, callbacks: Callbacks, offset: int) -> Iterator[Json]:
    """Yield the chunks of a streamed text completion."""
    with stream:
        for event in stream.events():
            if event.text or event.logprobs:
                logprobs = _completion_logprobs(event.logprobs, offset)
                offset += sum(len(entry.text) for entry in event.logprobs)
                yield {**base, "choices": [_choice(event.choice, text=event.text, logprobs=logprobs)]}
            if event.finish_reason:
                callbacks.raise_error()
                yield {**base, "choices": [_choice(event.choice, event.finish_reason, text="")]}


def chat_completion(base: Json, result: Result) -> Json:
    """Build a chat completion. `base` has the common fields, such as the id and model."""
    choices = [
        _choice(index, choice.finish_reason, message=choice.message, logprobs=_chat_logprobs(choice.logprobs))
        for index, choice in enumerate(result.choices)
    ]
    return {**base, "choices": choices, "usage": _usage(result)}


def chat_chunks(base: Json, stream: Stream, callbacks: Callbacks) -> Iterator[Json]:
    """Yield the chunks of a streamed chat completion."""
    with stream:
        yield {**base, "choices": [_choice(0, delta={"role": "assistant"})]}
        for event in stream.events():
            if (delta := chat_delta(event)) or event.logprobs:
                yield {**base, "choices": [_choice(event.choice, delta=delta, logprobs=_chat_logprobs(event.logprobs))]}
            if event.finish_reason:
                callbacks.raise_error()
                yield {**base, "choices": [_choice(event.choice, event.finish_reason, delta={})]}


def _choice(index: int, finish_reason: str | None = None, **fields: Any) -> Json:
    return {"index": index, "logprobs": None, **fields, "finish_reason": finish_reason}


def _usage(result: Result) -> Json:
    return {name: getattr(result.usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}


def _completion_logprobs(entries: Sequence[Logprob], offset: int) -> Json | None:
    if not entries:
        return None
    return {
        "tokens": [entry.text for entry in entries],
        "text_offset": list(accumulate((len(entry.text) for entry in entries[:-1]), initial=offset)),
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [
            None if entry.logprob is None else {other.text: other.logprob for other in (*entry.top, entry)}
            for entry in entries
        ],
    }


def _chat_logprobs(entries: Sequence[Logprob]) -> Json | None:
    return chat_logprobs(entries) if entries else None
