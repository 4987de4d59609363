"""Checks OpenAI-shaped messages and brings them into the one shape that templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from llamasrv.chat.images import ImagePart, Images
from llamasrv.chat.template import Message, Template
from llamasrv.errors import RequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_messages(messages: Sequence[Mapping[str, Any]], images: Images) -> list[Message]:
    """New messages in which content is a string, arguments are decoded and no field is null.

    Each image goes to `images`, and leaves its mark in the text.
    """
    if not isinstance(messages, list | tuple) or not messages:
        _refuse("messages", "must be a list of at least one message")
    chat = [_read_message(message, f"messages[{index}]", images) for index, message in enumerate(messages)]
    _link_results(chat)
    return chat


def fit_system(chat: list[Message], template: Template) -> list[Message]:
    """Move system messages to where the template can show them: into the first one, or else the first user message."""
    system = [message["content"] for message in chat if message["role"] == "system"]
    only_first = len(system) == 1 and chat[0]["role"] == "system"
    if not system or (template.takes_system if only_first else template.takes_later_system):
        return chat
    rest = [message for message in chat if message["role"] != "system"]
    return _prepend(rest, "system" if template.takes_system else "user", "\n\n".join(system))


def add_instructions(chat: list[Message], text: str) -> list[Message]:
    """The chat with `text` at the end of its opening system message."""
    if chat[0]["role"] != "system":
        # Told of nothing but its tools, a small model calls them for everything.
        return [{"role": "system", "content": f"You are a helpful assistant. {text}"}, *chat]
    return [{**chat[0], "content": f"{chat[0]['content']}\n\n{text}"}, *chat[1:]]


def _prepend(chat: list[Message], role: str, text: str) -> list[Message]:
    if chat and chat[0]["role"] == role:
        return [{**chat[0], "content": f"{text}\n\n{chat[0]['content']}"}, *chat[1:]]
    return [{"role": role, "content": text}, *chat]


def _read_message(message: Any, place: str, images: Images) -> Message:
    if not isinstance(message, Mapping):
        _refuse(place, "must be an object with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        _refuse(f"{place}.role", f"must be one of {', '.join(_ROLES)}")
    content = _read_content(message.get("content"), f"{place}.content", images)
    result: Message = {"role": _ROLES[role], "content": content}
    for field in ("name", "tool_call_id"):
        if message.get(field) is not None:
            result[field] = _string(message[field], f"{place}.{field}")
    if role != "assistant":
        return result
    if message.get("function_call"):
        _refuse(f"{place}.function_call", "is OpenAI's retired form; use tool_calls")
    if message.get("refusal") and not result["content"]:
        result["content"] = _string(message["refusal"], f"{place}.refusal")
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        result["reasoning_content"] = _string(reasoning, f"{place}.reasoning_content")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            _refuse(f"{place}.tool_calls", "must be a list")
        result["tool_calls"] = [_read_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return result


def _read_content(content: Any, place: str, images: Images) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        _refuse(place, "must be a string or a list of parts")
    pieces, was_text = [], False
    for index, part in enumerate(content):
        if not isinstance(part, Mapping):
            _refuse(f"{place}[{index}]", 'must be an object such as {"type": "text", "text": "..."}')
        is_text = part.get("type") not in ("image_url", "image")
        piece = _read_text(part, f"{place}[{index}]") if is_text else _read_image(part, f"{place}[{index}]", images)
        pieces.append("\n" * (was_text and is_text) + piece)
        was_text = is_text
    return "".join(pieces)


def _read_text(part: Mapping[str, Any], place: str) -> str:
    kind = _string(part.get("type"), f"{place}.type")
    if kind not in _TEXT_FIELDS:
        _refuse(place, f"has the type {kind[:40]!r}, and only text and images are supported")
    return _string(part.get(_TEXT_FIELDS[kind]), f"{place}.{_TEXT_FIELDS[kind]}")


def _read_image(part: Mapping[str, Any], place: str, images: Images) -> str:
    given = part.get(part["type"])
    fields = given if isinstance(given, Mapping) else {"url": given}
    if (detail := fields.get("detail")) not in (None, "auto", "low", "high", "original"):
        _refuse(f"{place}.image_url.detail", "must be auto, low, high or original")
    return images.mark(ImagePart(fields.get("url"), detail == "low", place))


def _read_call(call: Any, place: str) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        _refuse(place, "must be an object with a function")
    return {
        "id": _string(call.get("id") or place, f"{place}.id"),
        "type": "function",
        "function": {
            "name": _string(function.get("name"), f"{place}.function.name"),
            "arguments": _read_arguments(function.get("arguments"), f"{place}.function.arguments"),
        },
    }


def _read_arguments(arguments: Any, place: str) -> Mapping[str, Any]:
    if isinstance(arguments, Mapping):
        return arguments
    text = _string(arguments or "{}", place)
    try:
        decoded = json.loads(text)
    except (ValueError, RecursionError):
        decoded = None
    # A call that the token limit cut short is our own output too, and clients send it back with the error it caused.
    return decoded if isinstance(decoded, dict) else {"malformed_arguments": text}


def _link_results(chat: list[Message]) -> None:
    """Give each tool result the id and name of its call. Templates print one or the other."""
    names: dict[str, str] = {}
    waiting: dict[str, None] = {}
    for message in chat:
        if calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            waiting = dict.fromkeys(call["id"] for call in calls)
        elif message["role"] == "tool":
            call_id = message.setdefault("tool_call_id", next(iter(waiting), ""))
            waiting.pop(call_id, None)
            if call_id in names:
                message.setdefault("name", names[call_id])


def _string(value: Any, place: str) -> str:
    if not isinstance(value, str):
        _refuse(place, "must be a string")
    return value


def _refuse(place: str, problem: str) -> NoReturn:
    raise RequestError(f"{place} {problem}", place)
