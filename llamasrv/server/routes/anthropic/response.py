"""Translates a generation into a Messages API response, whole or as streaming events."""

from __future__ import annotations

import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from llamasrv import AsyncStream, Event, Result
from llamasrv.errors import ContextOverflowError
from llamasrv.server.http.encoding import sse
from llamasrv.server.http.responses import Json, describe_error
from llamasrv.server.routes.anthropic.request import MessagesBody

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 503: "overloaded_error"}
_OVERFLOW_COUNTS = re.compile(r"context length is (\d+) tokens.* (\d+) tokens")


def error(cause: Exception) -> tuple[int, Json]:
    """Return an error's HTTP status, and its body in Anthropic's format."""
    status, fields = describe_error(cause)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    text = _overflow_message(fields["message"]) if isinstance(cause, ContextOverflowError) else fields["message"]
    return status, {"type": "error", "error": {"type": kind, "message": text}}


def _overflow_message(original: str) -> str:
    """Reword an overflow as Anthropic does. Its errors have no code, so clients read these words and both counts."""
    if not (found := _OVERFLOW_COUNTS.search(original)):
        return f"prompt is too long: {original}"
    n_ctx, count = map(int, found.groups())
    # A prompt that fills the context exactly leaves no room for a reply.
    return f"prompt is too long: {count} tokens > {min(n_ctx, count - 1)} maximum"


def message(result: Result, model: str, body: MessagesBody) -> Json:
    """Return the whole message for `result`."""
    content = [_thinking(result.reasoning)] if result.reasoning and _shows_thinking(body) else []
    if result.text:
        content.append({"type": "text", "text": result.text})
    content += [_tool_use(call.id, call.name, _tool_input(call.arguments)) for call in result.tool_calls]
    head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
    return {**head, "content": content, **_stop_fields(result, body), "usage": _usage(result)}


async def events(stream: AsyncStream, model: str, body: MessagesBody) -> AsyncGenerator[bytes, None]:
    """Yield the server-sent events of a streamed message. One content block is open at a time."""
    index, open_kind = -1, None
    async with stream, aclosing(stream.events()) as stream_events:
        yield _event("message_start", message=message(stream.result, model, body))
        async for event in stream_events:
            if not (event.text or event.tool_call or (event.reasoning and _shows_thinking(body))):
                continue
            block, delta = _block_and_delta(event)
            chunk = b""
            if (kind := event.tool_call.index if event.tool_call else block["type"]) != open_kind:
                chunk += _event("content_block_stop", index=index) if index >= 0 else b""
                index, open_kind = index + 1, kind
                chunk += _event("content_block_start", index=index, content_block=block)
            yield chunk + _event("content_block_delta", index=index, delta=delta)
    result = stream.result
    chunk = _event("content_block_stop", index=index) if index >= 0 else b""
    yield (
        chunk + _event("message_delta", delta=_stop_fields(result, body), usage=_usage(result)) + _event("message_stop")
    )


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _block_and_delta(event: Event) -> tuple[Json, Json]:
    """Return the empty content block that `event` belongs in, and its delta."""
    if call := event.tool_call:
        return _tool_use(call.id, call.name, {}), {"type": "input_json_delta", "partial_json": call.arguments}
    if event.reasoning:
        return _thinking(""), {"type": "thinking_delta", "thinking": event.reasoning}
    return {"type": "text", "text": ""}, {"type": "text_delta", "text": event.text}


def _shows_thinking(body: MessagesBody) -> bool:
    return "thinking" not in body or body["thinking"].get("display") != "omitted"


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(id: str | None, name: str | None, arguments: Json) -> Json:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _tool_input(arguments: str) -> Json:
    """Parse a tool call's arguments. Of a truncated call, keep the complete ones, as the SDK does for a stream."""
    try:
        decoded = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return decoded if isinstance(decoded, dict) else {}


def _stop_fields(result: Result, body: MessagesBody) -> Json:
    is_context_full = result.usage.completion_tokens < body["max_tokens"]
    reasons = {
        None: None,
        "stop": "end_turn" if result.stop_string is None else "stop_sequence",
        "length": "model_context_window_exceeded" if is_context_full else "max_tokens",
        "tool_calls": "tool_use",
    }
    return {"stop_reason": reasons[result.finish_reason], "stop_sequence": result.stop_string}


def _usage(result: Result) -> Json:
    """Return the `usage` object. Anthropic's three input counts add up to the prompt's length."""
    used = result.usage
    return {
        "input_tokens": used.prompt_tokens - used.cached_tokens,
        "cache_read_input_tokens": used.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": used.completion_tokens,
    }
