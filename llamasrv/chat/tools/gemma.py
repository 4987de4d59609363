"""Gemma 4's tool calls. Arguments are like JSON, but keys are bare and strings are unescaped between two `<|"|>`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from llamasrv.chat.lark import LarkBuilder, quote
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.tools import fields
from llamasrv.chat.tools.base import ToolFormat
from llamasrv.chat.tools.literals import LiteralGrammar
from llamasrv.chat.tools.syntax import CallSyntax, Trigger
from llamasrv.chat.tools.toolset import Tool
from llamasrv.constraints.schema.tree import Node

_QUOTE = '<|"|>'
_KEY = re.compile(r"[^:}][^:]*")


class Gemma(ToolFormat):
    """`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`."""

    @property
    def texts(self) -> list[str]:
        return [*super().texts, _QUOTE]

    def arguments_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        return f'{_Grammar(lark, tool).arguments()} "}}"'

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return _write(arguments).removeprefix("{")

    def parse_arguments(self, scanner: Scanner, tool: Tool | None) -> ParseCoroutine[None]:
        scanner.emit_arguments("{")
        open_brackets, delimiter = ["{"], "{"
        while open_brackets:
            if delimiter in ("{", ",") and open_brackets[-1] == "{" and not (yield from scanner.peek("}")):
                key, _ = yield from scanner.collect_until(":")
                scanner.emit_arguments(json.dumps(key, ensure_ascii=False) + ":")
            if (yield from scanner.consume("None")):
                scanner.emit_arguments("null")
            delimiter = yield from scanner.read_until(_QUOTE, *"{}[],", sink=scanner.emit_arguments)
            if delimiter == _QUOTE:
                yield from scanner.read_raw_string(_QUOTE)
                continue
            scanner.emit_arguments(delimiter)
            if delimiter in "{[":
                open_brackets.append(delimiter)
            elif delimiter in "}]":
                open_brackets.pop()


GEMMA = Gemma(
    "gemma",
    CallSyntax(
        "<|tool_call>call:", "{", "<tool_call|><|tool_call>call:", "<tool_call|>", (Trigger("<|tool_call>", "call:"),)
    ),
)


class _Grammar(LiteralGrammar):
    comma = '","'
    # The template prints None as Python does.
    python_words: ClassVar = {"null": "None"}

    def string(self, node: Node) -> str:
        return f"{self._lark.with_markers(_QUOTE)} {self._lark.until(_QUOTE, fields.text_regex(node))}"

    def constant_string(self, value: str, path: str) -> str:
        if _QUOTE in value:
            self._refuse(path, repr(value))
        delimiter = self._lark.with_markers(_QUOTE)
        # A delimiter that is not a special token must share the value's lexeme, as one value may start another.
        return f"{delimiter} {quote(value)} {delimiter}" if delimiter.startswith("<") else quote(_write(value))

    def key(self, name: str | None, path: str, is_argument: bool) -> str:
        if name is None:
            return "/[a-zA-Z0-9_.$@ -]+:/"
        if not _KEY.fullmatch(name):
            self._refuse(path, f"the name {name!r}")
        return quote(name + ":")


def _write(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)
