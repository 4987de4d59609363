"""Rewrites the tool calls and results of a conversation that a template would refuse, or render only in part."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cached_property

from llamasrv.chat.prompt.template import Message
from llamasrv.chat.tools.generic import result_as_text

_TEXT = "a-text-to-look-for"
_SHORT_ID = "a1b2c3d4e"
_USER, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


class HistoryAdapter:
    """Fits histories to one template, whose demands it finds by rendering probes when they first matter.

    `probe` renders a conversation, and returns "" if the template refuses it.
    """

    def __init__(self, probe: Callable[[list[Message]], str]) -> None:
        self._probe = probe

    def adapt(self, chat: list[Message]) -> list[Message]:
        """Return `chat` in a form that the template renders whole. `chat` itself is not changed."""
        paired = _pair_results(chat)
        if paired != chat and not self._renders_stray_results:
            chat = paired
        first = next((at for at, message in enumerate(chat) if message["role"] != "system"), 0)
        if chat[first]["role"] != "user" and not self._renders_calls_first:
            chat = [*chat[:first], {"role": "user", "content": ""}, *chat[first:]]
        if any("tool_calls" in message and message["content"] for message in chat):
            chat = self._split_text_from_calls(chat)
        return list(map(_with_short_ids, chat)) if self._needs_short_ids else chat

    def _split_text_from_calls(self, chat: list[Message]) -> list[Message]:
        """Give the text before a call a message of its own, wherever the template would drop it."""
        answers = [
            at for at, message in enumerate(chat) if message["role"] == "assistant" and "tool_calls" not in message
        ]
        split = []
        for at, message in enumerate(chat):
            is_earlier = bool(answers) and at < answers[-1]
            is_rendered = self._renders_earlier_text if is_earlier else self._renders_latest_text
            if "tool_calls" in message and message["content"] and not is_rendered:
                split += [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
            else:
                split.append(message)
        return split

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Whether the template demands ids of nine letters and digits, as Mistral's do."""
        others = ("call_1_0", "call_12_0", "call_" + "0" * 24)
        return not all(self._probe([_USER, *_exchange(call_id=call_id)]) for call_id in others)

    @cached_property
    def _renders_stray_results(self) -> bool:
        """Whether a result reaches the prompt without its call right before it."""
        stray = {"role": "tool", "tool_call_id": _SHORT_ID[::-1], "content": _TEXT}
        starts = [[], [_USER], [_USER, _ANSWER], [_USER, *_exchange()], [_USER, *_exchange(), _USER]]
        return all(_TEXT in self._probe([*start, stray, *end]) for start in starts for end in ([], [_ANSWER, _USER]))

    @cached_property
    def _renders_latest_text(self) -> bool:
        return self._probe([_USER, *_exchange(_TEXT, _TEXT)]).count(_TEXT) > 1

    @cached_property
    def _renders_earlier_text(self) -> bool:
        return self._probe([_USER, *_exchange(_TEXT, _TEXT), _ANSWER, _USER]).count(_TEXT) > 1

    @cached_property
    def _renders_calls_first(self) -> bool:
        """Whether a history may start with a call. Llama 3's template takes the first message for the user's."""
        return _TEXT in self._probe(_exchange(argument=_TEXT))


def _exchange(text: str = "", argument: str = "b", call_id: str = _SHORT_ID) -> list[Message]:
    call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": {"a": argument}}}
    result = {"role": "tool", "tool_call_id": call_id, "name": "probe", "content": "c"}
    return [{"role": "assistant", "content": text, "tool_calls": [call]}, result]


def _pair_results(chat: list[Message]) -> list[Message]:
    """Move each result up to the assistant's message before it. One that answers none of its calls becomes text."""
    paired: list[Message] = []
    after_results: list[Message] = []
    unanswered: set[str] = set()
    for message in chat:
        if message["role"] == "assistant":
            paired += [*after_results, message]
            after_results, unanswered = [], {call["id"] for call in message.get("tool_calls", ())}
        elif message["role"] != "tool":
            after_results.append(message)
        elif message["tool_call_id"] in unanswered:
            paired.append(message)
        else:
            after_results.append({"role": "user", "content": result_as_text(message)})
    return paired + after_results


def _with_short_ids(message: Message) -> Message:
    message = dict(message)
    if "tool_calls" in message:
        message["tool_calls"] = [{**call, "id": _short_id(call["id"])} for call in message["tool_calls"]]
    if "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    return message


def _short_id(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
