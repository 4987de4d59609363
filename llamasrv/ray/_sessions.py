"""Derives a session id from a request's conversation. Ray's router hashes that id to a replica."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from llamasrv.server.http.responses import Json


def session_id(body: Json) -> str:
    """Return the session id of an unvalidated body. It is empty without a conversation, and Ray picks any replica."""
    if key := body.get("prompt_cache_key"):
        return _digest(key)
    prefix = list(_conversation_prefix(body))
    return _digest(prefix) if prefix else ""


def _conversation_prefix(body: Json) -> Iterator[Any]:
    """Yield the content up to the end of the first user message, which every turn of a conversation repeats."""
    messages = body.get("messages") or body.get("input")
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": messages}] if messages else []
    if messages:
        yield from _parts(body.get("system") or body.get("instructions"))
    for message in messages:
        if isinstance(message, dict):
            yield from _parts(message.get("content"))
            if message.get("role") == "user":
                return


def _parts(content: Any) -> Iterator[Any]:
    """Yield normalized content. Between turns, clients move `cache_control` and turn a one-text list into a string."""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            yield part.get("text") or {name: value for name, value in part.items() if name != "cache_control"}
        elif part:
            yield part


def _digest(value: Any) -> str:
    return hashlib.sha256(to_json(value)).hexdigest()
