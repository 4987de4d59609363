"""Reads GBNF before llama.cpp does.

llama.cpp prints its syntax errors to stderr and returns none, loops for ever on left recursion that hides behind a
rule that may be empty, and takes exponential time over some grammars. This finds all three, and names the line.
"""

from __future__ import annotations

import graphlib
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

from llamasrv.errors import RequestError

MAX_GBNF_BYTES = 1 << 20
MAX_GBNF_DEPTH = 100
MAX_SYMBOLS = 200_000
MAX_BRANCHES = 10_000
# llama.cpp reads a higher bound as no bound.
MAX_REPETITIONS = 2000

_MAX_TOTAL_BRANCHES = 5_000_000
_TERMINAL = ""
_ESCAPE = r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])'
_LEXEME = re.compile(
    rf"""(?P<space>[ \t]+|\#[^\r\n]*) | (?P<newline>[\r\n]+) | (?P<name>[a-zA-Z0-9-]+) | (?P<mark>::=|[|()])
    | (?P<string>"(?:{_ESCAPE}|[^"\\])*+") | (?P<set>\[(?:{_ESCAPE}|[^\]\\])*+\]|\.) | (?P<token>!?<[^>]*>)
    | (?P<repeat>[*+?]|\{{\s*[0-9]{{1,9}}\s*(?:,\s*(?:[0-9]{{1,9}}\s*)?)?\}})""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class CheckedGbnf:
    """A grammar that is safe to give to llama.cpp, and whether it refers to tokens rather than only to text."""

    text: str
    names_tokens: bool


@dataclass(frozen=True)
class _Lexeme:
    kind: str
    text: str
    position: int


def check_gbnf(text: str) -> CheckedGbnf:
    """Raise `RequestError` for whatever llama.cpp would refuse or not survive."""
    if not isinstance(text, str) or len(text) > MAX_GBNF_BYTES:
        raise RequestError(f"grammar must be GBNF text of at most {MAX_GBNF_BYTES:,} characters", "grammar")
    reader = _Reader(text.removeprefix("\ufeff"))
    reader.read()
    _check_branching(reader)
    # llama.cpp aborts when it factors out the start of a set of tokens. It leaves a group of two alternatives alone.
    parts = (f"({part.text}|{part.text})" if part.kind == "token" else part.text for part in reader.lexemes)
    return CheckedGbnf("".join(parts), any(part.kind == "token" for part in reader.lexemes))


class _Reader:
    """Expands groups and repetitions into plain rules, as llama.cpp does."""

    def __init__(self, text: str) -> None:
        self.rules: dict[str, list[list[str]]] = {}
        self.positions: dict[str, int] = {}
        self._text = text
        self._size = 0
        self._uses: dict[str, int] = {}
        self.lexemes = self._split()
        self._unread = [_Lexeme("end", "", len(text)), *(part for part in self.lexemes[::-1] if part.kind != "space")]

    def refuse(self, position: int, problem: str) -> NoReturn:
        line, column = self._text.count("\n", 0, position) + 1, position - self._text.rfind("\n", 0, position)
        raise RequestError(f"grammar, line {line}, column {column}: {problem}", "grammar")

    def read(self) -> None:
        while self._peek(past_newlines=True).kind != "end":
            name = self._unread.pop()
            if name.kind != "name" or self._unread.pop().text != "::=":
                self.refuse(name.position, "expected a rule, such as `name ::= ...`")
            self.rules[name.text] = self._alternatives(0)
            self.positions[name.text] = name.position
            if self._peek().kind not in ("newline", "end"):
                self.refuse(self._peek().position, f"unexpected `{self._peek().text}`")
        for used, position in self._uses.items():
            if used not in self.rules:
                self.refuse(position, f"no rule is named {used}")
        if "root" not in self.rules:
            raise RequestError("grammar has no rule named root, where a reply starts", "grammar")

    def _split(self) -> list[_Lexeme]:
        if found := re.search("[\0\ud800-\udfff]", self._text):
            self.refuse(found.start(), f"write {found[0]!a} as an escape")
        lexemes, position = [], 0
        while position < len(self._text):
            if not (found := _LEXEME.match(self._text, position)):
                self.refuse(position, f"cannot read {self._text[position : position + 20]!r}")
            lexemes.append(_Lexeme(found.lastgroup or "", found[0], position))
            position = found.end()
        return lexemes

    def _peek(self, *, past_newlines: bool = False) -> _Lexeme:
        while past_newlines and self._unread[-1].kind == "newline":
            self._unread.pop()
        return self._unread[-1]

    def _alternatives(self, depth: int) -> list[list[str]]:
        alternatives = [self._sequence(depth)]
        while self._peek().text == "|":
            self._unread.pop()
            alternatives.append(self._sequence(depth))
        return alternatives

    def _sequence(self, depth: int) -> list[str]:
        symbols: list[str] = []
        last = 0
        self._peek(past_newlines=True)
        while (part := self._peek(past_newlines=depth > 0)).kind not in ("newline", "end"):
            if part.text in ("|", ")", "::="):
                break
            self._unread.pop()
            if part.kind == "repeat":
                symbols[last:] = self._repeat(symbols[last:], part)
            else:
                last = len(symbols)
                symbols += self._item(part, depth)
        return symbols

    def _item(self, part: _Lexeme, depth: int) -> list[str]:
        self._spend(1, part)
        if part.kind == "name":
            self._uses.setdefault(part.text, part.position)
            return [part.text]
        if part.text != "(":
            return [] if part.text in ('""', "[]", "[^]") else [_TERMINAL] * (1 + len(part.text) // 16)
        if depth >= MAX_GBNF_DEPTH:
            self.refuse(part.position, f"groups are nested more than {MAX_GBNF_DEPTH} deep")
        alternatives = self._alternatives(depth + 1)
        if self._unread.pop().text != ")":
            self.refuse(part.position, "this `(` is never closed")
        return [self._add(alternatives, part)]

    def _repeat(self, item: list[str], part: _Lexeme) -> list[str]:
        bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(part.text, part.text[1:-1]).split(",")
        least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1].strip() else None
        if not item:
            self.refuse(part.position, f"there is nothing for `{part.text}` to repeat")
        if not least <= (least if most is None else most) <= MAX_REPETITIONS:
            self.refuse(part.position, f"the bounds of a repetition must be in order, and at most {MAX_REPETITIONS}")
        self._spend(len(item) * (most or least + 1), part)
        tail: list[str] = []
        for _ in range(1 if most is None else most - least):
            tail = [self._add([item + tail, []], part)]
        if most is None:
            self.rules[tail[0]][0] += tail
        return item * least + tail

    def _add(self, alternatives: list[list[str]], part: _Lexeme) -> str:
        name = f"({len(self.rules)})"
        self.rules[name], self.positions[name] = alternatives, part.position
        return name

    def _spend(self, symbols: int, part: _Lexeme) -> None:
        self._size += symbols
        if self._size > MAX_SYMBOLS:
            self.refuse(part.position, f"the grammar expands to more than {MAX_SYMBOLS:,} symbols")


def _may_be_empty(rules: dict[str, list[list[str]]]) -> set[str]:
    waiting: defaultdict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    for name, alternatives in rules.items():
        for symbols in map(set, alternatives):
            for symbol in symbols:
                waiting[symbol].append((name, symbols))
    found = [name for name, alternatives in rules.items() if [] in alternatives]
    for empty in found:
        for name, symbols in waiting.pop(empty, ()):
            symbols.remove(empty)
            if not symbols:
                found.append(name)
    return set(found)


def _check_branching(reader: _Reader) -> None:
    """Count the ways to reach a next character. llama.cpp keeps a stack for each, and left recursion has no end."""
    empty = _may_be_empty(reader.rules)
    starts = {
        name: [symbol for symbols in alternatives for symbol in _leading(symbols, empty)]
        for name, alternatives in reader.rules.items()
    }
    branches: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(starts).static_order():
            branches[name] = min(1 + sum(branches[symbol] for symbol in starts.get(name, ())), MAX_BRANCHES + 1)
    except graphlib.CycleError as error:
        problem = "left recursion: this can come back to itself without a character between. Use `*` or `+`"
        reader.refuse(min(reader.positions[name] for name in error.args[1]), problem)
    total = 0
    for name, alternatives in reader.rules.items():
        total += branches[name]
        widest = max(branches[name], *(_widest(symbols, branches, empty) for symbols in alternatives))
        if widest > MAX_BRANCHES or total > _MAX_TOTAL_BRANCHES:
            reader.refuse(reader.positions[name], f"more than {MAX_BRANCHES:,} alternatives are open at once")


def _leading(symbols: list[str], empty: set[str]) -> list[str]:
    """The symbols that may come first."""
    solid = next((index for index, symbol in enumerate(symbols) if symbol not in empty), len(symbols))
    return symbols[: solid + 1]


def _widest(symbols: list[str], branches: dict[str, int], empty: set[str]) -> int:
    width = widest = 0
    for symbol in reversed(symbols):
        width = branches.get(symbol, 1) + (width if symbol in empty else 0)
        widest = max(widest, width)
    return widest
