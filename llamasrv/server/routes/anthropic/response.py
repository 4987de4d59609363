"""A chat's reply in Anthropic's terms, whole or as events."""

from __future__ import annotations

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from llamasrv import AsyncStream, Event, Result
from llamasrv.errors import ContextOverflowError
from llamasrv.server.messages.request import MessagesBody
from llamasrv.server.replies import Json, describe, sse

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 503: "overloaded_error"}


def error(cause: Exception) -> tuple[int, Json]:
    status, fields = describe(cause)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Anthropic's errors have no code, so its clients know an overflow by these words.
    opening = "prompt is too long: " if isinstance(cause, ContextOverflowError) else ""
    return status, {"type": "error", "error": {"type": kind, "message": opening + fields["message"]}}


def message(result: Result, model: str, body: MessagesBody) -> Json:
    content = [_thinking(result.reasoning)] if result.reasoning and _shows_thinking(body) else []
    if result.text:
        content.append({"type": "text", "text": result.text})
    content += [_tool_use(call.id, call.name, _input(call.arguments)) for call in result.tool_calls]
    head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
    return {**head, "content": content, **_ending(result, body), "usage": _usage(result)}


async def events(stream: AsyncStream, model: str, body: MessagesBody) -> AsyncGenerator[bytes, None]:
    index, open_kind = -1, None
    async with stream, aclosing(stream.events()) as news:
        yield _event("message_start", message=message(stream.result, model, body))
        async for event in news:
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
    yield chunk + _event("message_delta", delta=_ending(result, body), usage=_usage(result)) + _event("message_stop")


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _block_and_delta(event: Event) -> tuple[Json, Json]:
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


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the arguments that are whole, as the SDK makes of the stream."""
    try:
        decoded = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return decoded if isinstance(decoded, dict) else {}


def _ending(result: Result, body: MessagesBody) -> Json:
    is_full = result.usage.completion_tokens < body["max_tokens"]
    reasons = {
        None: None,
        "stop": "end_turn" if result.stop_string is None else "stop_sequence",
        "length": "model_context_window_exceeded" if is_full else "max_tokens",
        "tool_calls": "tool_use",
    }
    return {"stop_reason": reasons[result.finish_reason], "stop_sequence": result.stop_string}


def _usage(result: Result) -> Json:
    """Anthropic's three counts of input add up to the prompt."""
    used = result.usage
    return {
        "input_tokens": used.prompt_tokens - used.cached_tokens,
        "cache_read_input_tokens": used.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": used.completion_tokens,
    }
