"""The arguments of llama-cpp-python's calls become options, and results become its dictionaries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from llamasrv import JsonSchema, Logprob, Result, Stream
from llamasrv.api.wire import Json, chat_delta, chat_logprobs
from llamasrv.compat.grammar import LlamaGrammar
from llamasrv.compat.settings import FRESH_SEEDS, Refusals, without_refused
from llamasrv.errors import RequestError

_REFUSED: Refusals = {
    "suffix": ("", "Write the model's fill-in-the-middle markers into the prompt."),
    "tfs_z": (1.0, "llama.cpp has dropped tail-free sampling: use min_p."),
    "stopping_criteria": ([], "Use stop, or stream and leave the loop."),
    "logits_processor": ([], "Use logit_bias or grammar, or write your own loop with llamasrv.native."),
    "functions": ([], "Use tools."),
    "function_call": (None, "Use tool_choice."),
}


def call_options(given: Mapping[str, Any]) -> Json:
    """Most names are the same here. Unknown ones pass through, for `LLM` to take or refuse."""
    options = without_refused(given, _REFUSED)
    options["mirostat"] = options.pop("mirostat_mode", None)
    if isinstance(limit := options.get("max_tokens"), int) and limit <= 0:
        del options["max_tokens"]
    if options.get("seed") in FRESH_SEEDS:
        del options["seed"]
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


def completion(head: Json, result: Result, offset: int) -> Json:
    choices = [
        _choice(index, choice.finish_reason, text=choice.text, logprobs=_arrays(choice.logprobs, offset))
        for index, choice in enumerate(result.choices)
    ]
    return {**head, "choices": choices, "usage": _usage(result)}


def completion_chunks(head: Json, stream: Stream, offset: int) -> Iterator[Json]:
    with stream:
        for event in stream.events():
            if event.text or event.logprobs:
                logprobs = _arrays(event.logprobs, offset)
                offset += sum(len(entry.text) for entry in event.logprobs)
                yield {**head, "choices": [_choice(event.choice, text=event.text, logprobs=logprobs)]}
            if event.finish_reason:
                yield {**head, "choices": [_choice(event.choice, event.finish_reason, text="")]}


def chat_completion(head: Json, result: Result) -> Json:
    choices = [
        _choice(index, choice.finish_reason, message=choice.message, logprobs=_content(choice.logprobs))
        for index, choice in enumerate(result.choices)
    ]
    return {**head, "choices": choices, "usage": _usage(result)}


def chat_chunks(head: Json, stream: Stream) -> Iterator[Json]:
    with stream:
        yield {**head, "choices": [_choice(0, delta={"role": "assistant"})]}
        for event in stream.events():
            if (delta := chat_delta(event)) or event.logprobs:
                yield {**head, "choices": [_choice(event.choice, delta=delta, logprobs=_content(event.logprobs))]}
            if event.finish_reason:
                yield {**head, "choices": [_choice(event.choice, event.finish_reason, delta={})]}


def _choice(index: int, finish_reason: str | None = None, **fields: Any) -> Json:
    return {"index": index, "logprobs": None, **fields, "finish_reason": finish_reason}


def _usage(result: Result) -> Json:
    return {name: getattr(result.usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}


def _arrays(entries: Sequence[Logprob], offset: int) -> Json | None:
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


def _content(entries: Sequence[Logprob]) -> Json | None:
    return chat_logprobs(entries) if entries else None
