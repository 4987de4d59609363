"""Names the conversation that a request belongs to. Ray's router hashes that name to a replica."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from llamasrv.server.replies import Json


def session_of(body: Json) -> str:
    """Empty if there is no conversation, and Ray then picks any replica. The body has not been validated."""
    if key := body.get("prompt_cache_key"):
        return _digest(key)
    opening = list(_opening(body))
    return _digest(opening) if opening else ""


def _opening(body: Json) -> Iterator[Any]:
    """What every turn repeats and other conversations do not: all up to the end of the user's first message."""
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
    """Between turns, clients move their `cache_control` marks, and turn a list of one text into a string."""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            yield part.get("text") or {name: value for name, value in part.items() if name != "cache_control"}
        elif part:
            yield part


def _digest(value: Any) -> str:
    return hashlib.sha256(to_json(value)).hexdigest()
