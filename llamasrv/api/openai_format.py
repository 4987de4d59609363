"""Pieces of OpenAI's replies, which the server sends and `compat` returns."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from typing import Any

from llamasrv.api.results import Event
from llamasrv.engine.logprobs import Logprob

Json = dict[str, Any]


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def chat_delta(event: Event) -> Json:
    if call := event.tool_call:
        opening = {"id": call.id, "type": "function"} if call.id else {}
        function = {"name": call.name, "arguments": call.arguments} if call.name else {"arguments": call.arguments}
        return {"tool_calls": [{"index": call.index, **opening, "function": function}]}
    if event.reasoning:
        return {"reasoning_content": event.reasoning}
    return {"content": event.text} if event.text else {}


def scored_tokens(entries: Sequence[Logprob]) -> list[Json]:
    def scored(entry: Logprob) -> Json:
        return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.bytes)}

    return [{**scored(entry), "top_logprobs": list(map(scored, entry.top))} for entry in entries]


def chat_logprobs(entries: Sequence[Logprob]) -> Json:
    return {"content": scored_tokens(entries), "refusal": None}
