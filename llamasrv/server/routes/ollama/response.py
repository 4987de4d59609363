"""Translates a generation into the reply of `/api/chat` or `/api/generate`, whole or as lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter

from fastapi import Request, Response
from pydantic_core import from_json

from llamasrv import AsyncStream, Event, Logprob, Result
from llamasrv.api.output.openai_format import scored_token
from llamasrv.server.http.encoding import LazyList, json_parts, pieces
from llamasrv.server.http.request_context import request_context
from llamasrv.server.http.responses import Json, describe_error, event_stream, lazy_json_response
from llamasrv.server.protocol.replies import encode_stream
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.ollama.protocol import nanoseconds, timestamp


class OllamaReply:
    """Writes the documents of one reply. Create it once the model is loaded, which ends `load_duration`."""

    def __init__(self, request: Request, model: str, *, is_chat: bool) -> None:
        self._request = request
        self._model = model
        self._is_chat = is_chat
        self._start = request_context(request).start
        self._load_seconds = perf_counter() - self._start
        self._is_done = False

    def empty(self, reason: str) -> Response:
        """Return the reply to a request without a prompt."""
        return lazy_json_response(self._request, self._document() | {"done": True, "done_reason": reason})

    async def send(
        self, stream: AsyncStream, *, is_streamed: bool, context: Callable[[str], list[int]] | None = None
    ) -> Response:
        """Run `stream` and return its response. `context` makes that field from the reply's text."""

        def final_fields(result: Result) -> Json:
            return self._statistics(result) | (
                {"context": LazyList(int, context(result.text), 4096)} if context else {}
            )

        if not is_streamed:
            result = await dependencies.wait(self._request, stream)
            document = self._document(result.text, result.reasoning, _tool_calls(result), result.logprobs)
            return lazy_json_response(self._request, document | final_fields(result))

        def encode(event: Event) -> bytes:
            data = b""
            if event.text or event.reasoning or event.logprobs:
                data = _line(self._document(event.text, event.reasoning, logprobs=event.logprobs))
            if event.finish_reason:
                result, self._is_done = stream.result, True
                # Calls are never sent in pieces, and some clients read only the statistics from the last line.
                data += _line(self._document(calls=calls)) if (calls := _tool_calls(result)) else b""
                data += _line(self._document() | final_fields(result))
            return data

        def keep_alive() -> bytes:
            # Clients parse every line, a blank one too, so the only filler is a part without text.
            return b"" if self._is_done else _line(self._document())

        lines = encode_stream(await dependencies.start(self._request, stream), encode)
        return event_stream(self._request, lines, _error_line, media_type="application/x-ndjson", ping=keep_alive)

    def _document(
        self, text: str = "", thinking: str = "", calls: Sequence[Json] = (), logprobs: Sequence[Logprob] = ()
    ) -> Json:
        output: Json = {"role": "assistant", "content": text} if self._is_chat else {"response": text}
        if thinking:
            output["thinking"] = thinking
        if calls:
            output["tool_calls"] = calls
        document = {
            "model": self._model,
            "created_at": timestamp(),
            **({"message": output} if self._is_chat else output),
        }
        return document | {"done": False} | ({"logprobs": LazyList(scored_token, logprobs)} if logprobs else {})

    def _statistics(self, result: Result) -> Json:
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(perf_counter() - self._start),
            "load_duration": nanoseconds(self._load_seconds),
            "prompt_eval_count": result.usage.prompt_tokens,
            # Clients divide by the two durations below, so neither may be 0.
            "prompt_eval_duration": max(1, nanoseconds(result.timings.prefill)),
            "eval_count": result.usage.completion_tokens,
            "eval_duration": max(1, nanoseconds(result.timings.decode)),
        }


def _line(document: Json) -> bytes:
    """Encode one line of a stream of newline-delimited JSON."""
    return b"".join(pieces([*json_parts(document), b"\n"]))


def _error_line(error: Exception) -> bytes:
    return _line({"error": describe_error(error)[1]["message"]})


def _tool_calls(result: Result) -> list[Json]:
    """Return the calls that are whole. Arguments are an object here, so a client could not tell one that was cut."""
    calls = []
    for index, call in enumerate(result.tool_calls):
        with suppress(ValueError):
            function = {"index": index, "name": call.name, "arguments": from_json(call.arguments, allow_inf_nan=False)}
            calls.append({"id": call.id, "function": function})
    return calls
