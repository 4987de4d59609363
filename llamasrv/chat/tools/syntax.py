"""The text that a model writes around its tool calls, apart from their names and arguments."""

from __future__ import annotations

import re
from dataclasses import dataclass

from llamasrv.chat.lark import LarkBuilder
from llamasrv.chat.parser import ParseCoroutine, Scanner

# Placeholders in a syntax's text, for what changes from call to call.
NAME, CALL_ID, INDEX = "\x00", "\x01", "\x02"
_PLACEHOLDER = re.compile(f"([{NAME}{CALL_ID}{INDEX}])")
_REGEXES = {CALL_ID: "/[a-zA-Z0-9_-]{1,64}/", INDEX: "/[0-9]{1,3}/"}


@dataclass(frozen=True)
class Trigger:
    """Text that ends a plain answer, and the `rest` that follows it up to the name of the first call."""

    text: str
    rest: str = ""


@dataclass(frozen=True)
class CallSyntax:
    """Calls have the form `opening name head arguments (separator name head arguments)* closing`, and end the reply."""

    opening: str
    head: str
    separator: str | None
    """None if the format has no parallel calls."""
    closing: str
    triggers: tuple[Trigger, ...] = ()
    """What takes the place of `opening` after some text. If there are none, calls can only start a reply."""

    @property
    def texts(self) -> list[str]:
        triggers = [trigger.text + trigger.rest for trigger in self.triggers]
        return [self.opening, self.head, self.separator or "", self.closing, *triggers]


def json_objects(tag: str, start: str, separator: str, closing: str) -> CallSyntax:
    """Return the syntax of calls that are `{"name": ..., "arguments": ...}`. `tag` and `start` precede the first."""
    key = '{"name": "'
    triggers = (Trigger(tag, start + key),)
    return CallSyntax(tag + start + key, '", "arguments": ', "}" + separator + key, "}" + closing, triggers)


def literal_start(text: str) -> str:
    """Return `text` up to its first placeholder."""
    return _PLACEHOLDER.split(text)[0]


def fill(text: str, name: str = "", call_id: str = "", index: int = 0) -> str:
    """Return `text` with values in place of its placeholders."""
    return text.translate({ord(NAME): name, ord(CALL_ID): call_id, ord(INDEX): str(index)})


def grammar(lark: LarkBuilder, text: str, name: str = "") -> str:
    """Return the expression for `text`, in a call of the tool `name`."""
    parts = _PLACEHOLDER.split(text.replace(NAME, name))
    return " ".join(_REGEXES.get(part) or lark.with_markers(part) for part in parts)


def skip(scanner: Scanner, text: str) -> ParseCoroutine[None]:
    """Consume up to the end of `text`, whatever stands for its placeholders."""
    for literal in filter(None, _PLACEHOLDER.split(text)[::2]):
        yield from scanner.read_until(literal)
