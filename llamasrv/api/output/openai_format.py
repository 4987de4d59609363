"""Pieces of OpenAI's replies, which the server sends and `compat` returns."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from typing import Any

from llamasrv.api.results import Event
from llamasrv.engine.output.logprobs import Logprob

Json = dict[str, Any]


def envelope(prefix: str, kind: str, model: str) -> Json:
    """Return the fields that every response starts with: a new id, the object's kind, the time and the model."""
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def chat_delta(event: Event) -> Json:
    """Return an event as the `delta` of a chat completion chunk."""
    if call := event.tool_call:
        opening = {"id": call.id, "type": "function"} if call.id else {}
        function = {"name": call.name, "arguments": call.arguments} if call.name else {"arguments": call.arguments}
        return {"tool_calls": [{"index": call.index, **opening, "function": function}]}
    if event.reasoning:
        return {"reasoning_content": event.reasoning}
    return {"content": event.text} if event.text else {}


def scored_token(entry: Logprob) -> Json:
    """Return a logprob as an entry of `logprobs.content`."""

    def scored(entry: Logprob) -> Json:
        return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.bytes)}

    return {**scored(entry), "top_logprobs": list(map(scored, entry.top))}


def chat_logprobs(entries: Sequence[Logprob]) -> Json:
    return {"content": list(map(scored_token, entries)), "refusal": None}
