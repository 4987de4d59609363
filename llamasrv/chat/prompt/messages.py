"""Validates OpenAI-style messages and normalizes them into the form that chat templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from llamasrv.chat.prompt.images import ImagePart, ImagePlaceholders, Origin, left_out
from llamasrv.chat.prompt.template import Message
from llamasrv.errors import RequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = {"file": "A file", "input_audio": "A recording", "audio_url": "A recording", "video_url": "A video"}


def normalize_messages(messages: Sequence[Mapping[str, Any]], images: ImagePlaceholders) -> list[Message]:
    """Return validated copies in which content is a string, arguments are decoded and no field is null.

    Each image is added to `images` and replaced by its placeholder. Other media are refused in the user's question.
    Elsewhere a line of text takes their place, because a client cannot take them back out of its history.
    """
    if not isinstance(messages, list | tuple) or not messages:
        _refuse("messages", "must be a list of at least one message")
    chat = [
        _read_message(message, f"messages[{index}]", images, _origin(messages, index))
        for index, message in enumerate(messages)
    ]
    _link_tool_results(chat)
    return chat


def add_instructions(chat: list[Message], text: str) -> list[Message]:
    """Return the chat with `text` appended to its leading system message, adding one if there is none."""
    if chat[0]["role"] != "system":
        # If the system prompt describes only tools, a small model calls them for everything.
        return [{"role": "system", "content": f"You are a helpful assistant. {text}"}, *chat]
    return [{**chat[0], "content": f"{chat[0]['content']}\n\n{text}"}, *chat[1:]]


def _origin(messages: Sequence[Any], index: int) -> Origin:
    def role(at: int) -> Any:
        return messages[at].get("role") if 0 <= at < len(messages) and isinstance(messages[at], Mapping) else None

    # OpenAI's results hold only text, so agents send a tool's media in a user's message right after them.
    if role(index) == "tool" or (role(index) == "user" and role(index - 1) == "tool"):
        return "tool"
    is_last = index == len(messages) - 1 or (index == len(messages) - 2 and role(index + 1) != "user")
    return "question" if is_last else "history"


def _read_message(message: Any, param: str, images: ImagePlaceholders, origin: Origin) -> Message:
    if not isinstance(message, Mapping):
        _refuse(param, "must be an object with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        _refuse(f"{param}.role", f"must be one of {', '.join(_ROLES)}")
    content = _read_content(message.get("content"), f"{param}.content", images, origin)
    result: Message = {"role": _ROLES[role], "content": content}
    for field in ("name", "tool_call_id"):
        if message.get(field) is not None:
            result[field] = _check_string(message[field], f"{param}.{field}")
    if role != "assistant":
        return result
    if message.get("function_call"):
        _refuse(f"{param}.function_call", "is OpenAI's retired form; use tool_calls")
    if message.get("refusal") and not result["content"]:
        result["content"] = _check_string(message["refusal"], f"{param}.refusal")
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        result["reasoning_content"] = _check_string(reasoning, f"{param}.reasoning_content")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            _refuse(f"{param}.tool_calls", "must be a list")
        result["tool_calls"] = [_read_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return result


def _read_content(content: Any, param: str, images: ImagePlaceholders, origin: Origin) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        _refuse(param, "must be a string or a list of parts")
    pieces, was_text = [], False
    for index, part in enumerate(content):
        if not isinstance(part, Mapping):
            _refuse(f"{param}[{index}]", 'must be an object such as {"type": "text", "text": "..."}')
        is_text = part.get("type") not in ("image_url", "image")
        place = f"{param}[{index}]"
        piece = _read_text(part, place, origin) if is_text else _read_image(part, place, images, origin)
        if was_text and is_text:
            pieces.append("\n")
        pieces.append(piece)
        was_text = is_text
    return "".join(pieces)


def _read_text(part: Mapping[str, Any], param: str, origin: Origin) -> str:
    kind = _check_string(part.get("type"), f"{param}.type")
    if kind in _MEDIA and origin != "question":
        return left_out(_MEDIA[kind], "the model cannot read it")
    if kind not in _TEXT_FIELDS:
        advice = ". Extract the text of a PDF, and send that" if kind == "file" else ""
        _refuse(param, f"has the type {kind[:40]!r}, and only text and images are supported{advice}")
    return _check_string(part.get(_TEXT_FIELDS[kind]), f"{param}.{_TEXT_FIELDS[kind]}")


def _read_image(part: Mapping[str, Any], param: str, images: ImagePlaceholders, origin: Origin) -> str:
    given = part.get(part["type"])
    fields = given if isinstance(given, Mapping) else {"url": given}
    if (detail := fields.get("detail")) not in (None, "auto", "low", "high", "original"):
        _refuse(f"{param}.image_url.detail", "must be auto, low, high or original")
    return images.add(ImagePart(fields.get("url"), detail == "low", param, origin))


def _read_call(call: Any, param: str) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        _refuse(param, "must be an object with a function")
    return {
        "id": _check_string(call.get("id") or param, f"{param}.id"),
        "type": "function",
        "function": {
            "name": _check_string(function.get("name"), f"{param}.function.name"),
            "arguments": _read_arguments(function.get("arguments"), f"{param}.function.arguments"),
        },
    }


def _read_arguments(arguments: Any, param: str) -> Mapping[str, Any]:
    if isinstance(arguments, Mapping):
        return arguments
    text = _check_string(arguments or "{}", param)
    try:
        decoded = json.loads(text)
    except (ValueError, RecursionError):
        decoded = None
    # Invalid JSON is accepted: max_tokens can truncate a call, and clients send it back with the error it caused.
    return decoded if isinstance(decoded, dict) else {"malformed_arguments": text}


def _link_tool_results(chat: list[Message]) -> None:
    """Give each tool result the id and name of its call, since templates print one or the other."""
    names: dict[str, str] = {}
    unanswered: dict[str, None] = {}  # An ordered set of call ids.
    for message in chat:
        if calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            unanswered = dict.fromkeys(call["id"] for call in calls)
        elif message["role"] == "tool":
            call_id = message.setdefault("tool_call_id", next(iter(unanswered), ""))
            unanswered.pop(call_id, None)
            if call_id in names:
                message.setdefault("name", names[call_id])


def _check_string(value: Any, param: str) -> str:
    if not isinstance(value, str):
        _refuse(param, "must be a string")
    return value


def _refuse(param: str, problem: str) -> NoReturn:
    raise RequestError(f"{param} {problem}", param)
