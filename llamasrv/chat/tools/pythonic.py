"""LFM2's tool calls, which are a Python list of calls with keyword arguments."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from llamasrv.chat.lark import LarkBuilder, one_of, quote
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.tools.base import ToolFormat
from llamasrv.chat.tools.fields import PYTHON_WORDS, length_range
from llamasrv.chat.tools.literals import LiteralGrammar
from llamasrv.chat.tools.syntax import CallSyntax, Trigger
from llamasrv.chat.tools.toolset import Tool
from llamasrv.constraints.schema.tree import Node

_ARGUMENT_NAME = re.compile(r"[^\s=(),][^=]*")
# The escapes that mean the same in Python and in JSON, and Python's for a single quote.
_ESCAPE = r"""\\([\\'"bfnrt]|u([0-9a-cA-CeEfF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"""


class Pythonic(ToolFormat):
    """`<|tool_call_start|>[f(a=1, b="text"), g()]<|tool_call_end|>`."""

    def arguments_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        return f'{_Grammar(lark, tool).arguments()} ")"'

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={_write(value)}" for key, value in arguments.items()) + ")"

    def parse_arguments(self, scanner: Scanner, tool: Tool | None) -> ParseCoroutine[None]:
        scanner.emit_arguments("{")
        depth, found = 0, ","
        while found != ")":
            if found == "," and depth == 0 and not (yield from scanner.peek(")")):
                key, _ = yield from scanner.collect_until("=")
                scanner.emit_arguments(json.dumps(key.strip(), ensure_ascii=False) + ": ")
            found = yield from scanner.read_until(*PYTHON_WORDS, *"'\"{}[],)", sink=scanner.emit_arguments)
            if found in ("'", '"'):
                yield from _parse_string(scanner, found)
            else:
                depth += (found in "{[") - (found in "}]")
                scanner.emit_arguments("}" if found == ")" else PYTHON_WORDS.get(found, found))


# The templates print strings without escaping them, or no calls at all.
PYTHONIC = Pythonic(
    "pythonic",
    CallSyntax("<|tool_call_start|>[", "(", ", ", "]<|tool_call_end|>", (Trigger("<|tool_call_start|>", "["),)),
    renders_calls=False,
)


class _Grammar(LiteralGrammar):
    comma = "/, ?/"
    python_words: ClassVar = {json_word: word for word, json_word in PYTHON_WORDS.items()}

    def string(self, node: Node) -> str:
        return one_of(rf"/{mark}([^{mark}\\]|{_ESCAPE}){length_range(node)}{mark}/" for mark in "'\"")

    def constant_string(self, value: str, path: str) -> str:
        inner = _write(value)[1:-1]
        return one_of([quote(f'"{inner}"'), *([] if "'" in inner else [quote(f"'{inner}'")])])

    def key(self, name: str | None, path: str, is_argument: bool) -> str:
        if not is_argument:
            return f"{self.string({}) if name is None else self.constant_string(name, path)} /: ?/"
        if name is not None and not _ARGUMENT_NAME.fullmatch(name):
            self._refuse(path, f"the name {name!r}")
        return "/[a-zA-Z0-9_.-]+=/" if name is None else quote(name + "=")


def _parse_string(scanner: Scanner, mark: str) -> ParseCoroutine[None]:
    """Emit the rest of a Python string, which `mark` ends, as a JSON string."""

    def emit(text: str) -> None:
        scanner.emit_arguments(_write(text)[1:-1])

    scanner.emit_arguments('"')
    while (yield from scanner.read_until(mark, "\\", sink=emit)) != mark:
        escaped = yield from scanner.consume(*"\\'\"bfnrtu")
        scanner.emit_arguments("'" if escaped == "'" else "\\" + (escaped or "\\"))
    scanner.emit_arguments('"')


def _write(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_write(key)}: {_write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_write, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
