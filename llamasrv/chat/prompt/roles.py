"""Rearranges a conversation whose order of roles the chat template would refuse or garble.

Each message is changed only by its neighbours, so a conversation that grows keeps its prompt's prefix, and its cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from llamasrv.chat.prompt.template import Message, Template

# Stands between a tool's result and a user's message, for templates that want an answer there. Some refuse "".
_ACKNOWLEDGEMENT = "Understood."


class RoleAdapter:
    """Fits conversations to one template, whose demands it finds by rendering probes when they first matter."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def adapt(self, chat: list[Message]) -> list[Message]:
        """Return `chat` in a form that the template renders whole and in order. `chat` itself is not changed."""
        if any(message["role"] == "system" for message in chat[1:]) and not self._renders_later_system:
            chat = _fold_system_messages(chat)
        if chat[0]["role"] == "system" and not self._renders_system(chat[-1]["role"]):
            chat = _system_as_user(chat)
        if any(_is_answer(message) and not message["content"] for message in chat) and not self._renders_empty_answer:
            chat = [message for message in chat if message["content"] or not _is_answer(message)] or chat
        if _alternate(chat) != chat and self._demands_alternation:
            return _alternate(chat, joins_calls=self._renders_text_beside_calls)
        return chat

    def _renders_system(self, last_role: str) -> bool:
        return self._template.supports_system and (last_role == "user" or self._always_renders_system)

    @cached_property
    def _always_renders_system(self) -> bool:
        """Whether the system message stays when the last is not the user's. Mistral Nemo's template drops it."""
        chat = [{"role": role, "content": f"the-{role}-text"} for role in ("system", "user", "assistant")]
        prompt = self._template.probe(chat, add_generation_prompt=False)
        return not prompt or chat[0]["content"] in prompt

    @cached_property
    def _renders_text_beside_calls(self) -> bool:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {}}}
        message = {"role": "assistant", "content": "the-text", "tool_calls": [call]}
        return "the-text" in self._template.probe([{"role": "user", "content": "a"}, message])

    @cached_property
    def _renders_later_system(self) -> bool:
        """Whether a later system message is rendered where it stands. Some templates move it to the top."""
        return self._renders_in_order(["system", "user", "assistant", "system", "user"])

    @cached_property
    def _renders_empty_answer(self) -> bool:
        question = {"role": "user", "content": "a"}
        return bool(self._template.probe([question, {"role": "assistant", "content": ""}, question]))

    @cached_property
    def _demands_alternation(self) -> bool:
        repeated = ["user", "user", "assistant", "assistant", "user"]
        return not self._renders_in_order(repeated) and self._renders_in_order(["user", "assistant", "user"])

    def _renders_in_order(self, roles: Sequence[str]) -> bool:
        chat = [{"role": role, "content": f"text-number-{index}"} for index, role in enumerate(roles)]
        prompt = self._template.probe(chat)
        positions = [prompt.find(message["content"]) for message in chat]
        return -1 not in positions and positions == sorted(positions)


def as_plain_turns(chat: list[Message]) -> list[Message]:
    """Return a chat that has no calls or results as the user's and the assistant's texts by turns, the user's first."""
    chat = _fold_system_messages([{"role": message["role"], "content": message["content"]} for message in chat])
    return _alternate(_system_as_user(chat) if chat[0]["role"] == "system" else chat)


def _fold_system_messages(chat: list[Message]) -> list[Message]:
    """Merge the leading system messages into one, and each later one into the user's message or result beside it."""
    leading = list(takewhile(lambda message: message["role"] == "system", chat))
    folded = [_merged(leading)] if leading else []
    waiting: list[Message] = []
    for message in chat[len(leading) :]:
        if message["role"] != "system":
            if waiting and message["role"] == "assistant":
                folded += [_merged(waiting, {"role": "user"}), message]
            else:
                folded.append(_merged([*waiting, message], message) if waiting else message)
            waiting = []
        elif folded[-1]["role"] == "assistant":
            waiting.append(message)
        else:
            # As a user's message of its own, it would make thinking templates drop the reasoning before it.
            folded[-1] = _merged([folded[-1], message])
    return [*folded, _merged(waiting, {"role": "user"})] if waiting else folded


def _system_as_user(chat: list[Message]) -> list[Message]:
    if len(chat) > 1 and chat[1]["role"] == "user":
        return [_merged(chat[:2], chat[1]), *chat[2:]]
    return [{**chat[0], "role": "user"}, *chat[1:]]


def _alternate(chat: list[Message], *, joins_calls: bool = True) -> list[Message]:
    """Merge neighbours of one role, and fill in the turns that are still missing.

    Calls and their results are not turns, as Mistral's templates count. With `joins_calls`, calls join the text
    before them.
    """
    result: list[Message] = []
    awaits_answer = False
    for message in chat:
        role, previous = message["role"], result[-1] if result else {"role": None}
        joins_answer = role == "assistant" and _is_answer(previous) and (joins_calls or _is_answer(message))
        if role == previous["role"] == "user" or joins_answer:
            result[-1] = _merged([previous, message], previous | message)
            awaits_answer |= "tool_calls" in message
            continue
        if role == "user" and awaits_answer:
            result.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        elif role == "assistant" and not awaits_answer:
            result.append({"role": "user", "content": ""})
        result.append(message)
        if role in ("user", "assistant"):
            awaits_answer = not _is_answer(message)
    return result


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _merged(messages: list[Message], fields: Message | None = None) -> Message:
    """Return one message with the content of all, and otherwise `fields` or those of the first."""
    return {**(fields or messages[0]), "content": "\n\n".join(filter(None, (item["content"] for item in messages)))}
