"""Parses GBNF as llama.cpp does, and reports the line of an error, which llama.cpp only prints to stderr."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, NoReturn

from llamasrv import native
from llamasrv.errors import RequestError

MAX_GBNF_BYTES = 1 << 20
MAX_GBNF_DEPTH = 100
MAX_SYMBOLS = 200_000
# llama.cpp reads a higher bound as no bound.
MAX_REPETITIONS = 2000

# llama.cpp never allows NUL, and UTF-8 has no surrogates.
_TEXT_RANGES = ((1, 0xD7FF), (0xE000, sys.maxunicode))
_ESCAPE = r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])'
_CHARACTER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_RANGE = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_TOKEN_IDS = re.compile(r"<\[\d{1,10}(-\d{1,10})?(,\d{1,10}(-\d{1,10})?)*\]>", re.ASCII)
_LEXEME = re.compile(
    rf"""(?P<space>[ \t]+|\#[^\r\n]*) | (?P<newline>[\r\n]+) | (?P<name>[a-zA-Z0-9-]+) | (?P<mark>::=|[|()])
    | (?P<string>"(?:{_ESCAPE}|[^"\\])*+") | (?P<set>\[(?:{_ESCAPE}|[^\]\\])*+\]|\.) | (?P<token>!?<[^>]*>)
    | (?P<repeat>[*+?]|\{{\s*[0-9]{{1,9}}\s*(?:,\s*(?:[0-9]{{1,9}}\s*)?)?\}})""",
    re.VERBOSE,
)


class Characters(NamedTuple):
    """One character from sorted, inclusive ranges of code points, or one token from such ranges of ids."""

    ranges: tuple[tuple[int, int], ...]
    are_tokens: bool = False


class Repeat(NamedTuple):
    """From `min` to `max` copies of `item`, or any number more if `max` is None."""

    item: str | Characters
    min: int
    max: int | None


Symbol = str | Characters | Repeat
"""A string is the name of a rule. Groups are rules too."""
Rules = dict[str, list[list[Symbol]]]


@dataclass(frozen=True)
class _Lexeme:
    kind: str
    text: str
    position: int


class ParsedGbnf:
    """A grammar's rules. Raises `RequestError` for one that is malformed."""

    def __init__(self, text: str, vocab: native.Vocab) -> None:
        if not isinstance(text, str) or len(text) > MAX_GBNF_BYTES:
            raise RequestError(f"grammar must be GBNF text of at most {MAX_GBNF_BYTES:,} characters", "grammar")
        text = text.removeprefix("\ufeff")
        self.rules: Rules = {}
        self._text = text
        self._vocab = vocab
        self._size = 0
        self._uses: dict[str, int] = {}
        lexemes = self._lex()
        self._unread = [_Lexeme("end", "", len(text)), *(part for part in lexemes[::-1] if part.kind != "space")]
        self.has_token_refs = any(part.kind == "token" for part in lexemes)
        self._parse()

    def refuse(self, position: int, problem: str) -> NoReturn:
        line, column = self._text.count("\n", 0, position) + 1, position - self._text.rfind("\n", 0, position)
        raise RequestError(f"grammar, line {line}, column {column}: {problem}", "grammar")

    def _parse(self) -> None:
        while self._peek(past_newlines=True).kind != "end":
            name = self._unread.pop()
            if name.kind != "name" or self._unread.pop().text != "::=":
                self.refuse(name.position, "expected a rule, such as `name ::= ...`")
            self.rules[name.text] = self._alternatives(0)
            if self._peek().kind not in ("newline", "end"):
                self.refuse(self._peek().position, f"unexpected `{self._peek().text}`")
        for used, position in self._uses.items():
            if used not in self.rules:
                self.refuse(position, f"no rule is named {used}")
        if "root" not in self.rules:
            raise RequestError("grammar has no rule named root, where a reply starts", "grammar")

    def _lex(self) -> list[_Lexeme]:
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

    def _alternatives(self, depth: int) -> list[list[Symbol]]:
        alternatives = [self._sequence(depth)]
        while self._peek().text == "|":
            self._unread.pop()
            alternatives.append(self._sequence(depth))
        return alternatives

    def _sequence(self, depth: int) -> list[Symbol]:
        symbols: list[Symbol] = []
        last = 0
        self._peek(past_newlines=True)
        while (part := self._peek(past_newlines=depth > 0)).kind not in ("newline", "end"):
            if part.text in ("|", ")", "::="):
                break
            self._unread.pop()
            if part.kind == "repeat":
                symbols[last:] = [self._repeat(symbols[last:], part)]
            else:
                last = len(symbols)
                symbols += self._item(part, depth)
        return symbols

    def _item(self, part: _Lexeme, depth: int) -> list[Symbol]:
        """Return the symbols for a name, terminal or group."""
        self._count_symbols(1 + len(part.text) // 16, part)
        if part.kind == "name":
            self._uses.setdefault(part.text, part.position)
            return [part.text]
        if part.kind == "string":
            return [_character(text) for text in _CHARACTER.findall(part.text[1:-1])]
        if part.kind == "token":
            return [self._tokens(part)]
        if part.text == ".":
            return [_characters([], negated=True)]
        if part.kind == "set":
            negated = part.text.startswith("[^")
            found = _RANGE.findall(part.text[1 + negated : -1])
            ranges = [(_code_point(low), _code_point(high or low)) for low, high in found]
            # llama.cpp reads `[]` and `[^]` as the empty string.
            return [_characters(ranges, negated)] if ranges else []
        if depth >= MAX_GBNF_DEPTH:
            self.refuse(part.position, f"groups are nested more than {MAX_GBNF_DEPTH} deep")
        alternatives = self._alternatives(depth + 1)
        if self._unread.pop().text != ")":
            self.refuse(part.position, "this `(` is never closed")
        return [self._add_rule(alternatives)]

    def _tokens(self, part: _Lexeme) -> Characters:
        """Return the tokens of `<text>` or `<[id,id-id]>`, or after `!` all others. None of them ends generation."""
        text, vocab = part.text.removeprefix("!"), self._vocab
        if not text.startswith("<["):
            if len(ids := vocab.encode(text, add_special=False, parse_special=True)) != 1:
                self.refuse(part.position, f"{text[:40]} is not one token of this model")
            ranges = [(ids[0], ids[0])]
        elif _TOKEN_IDS.fullmatch(text):
            ranges = [(int(ends[0]), int(ends[-1])) for ends in (item.split("-") for item in text[2:-2].split(","))]
        else:
            self.refuse(part.position, "expected token ids, such as <[7,10-12]>")
        usable = _complement([(token, token) for token in vocab.eog], vocab.size - 1)
        return Characters(_within(_complement(ranges, vocab.size) if text != part.text else ranges, usable), True)

    def _repeat(self, symbols: list[Symbol], part: _Lexeme) -> Repeat:
        bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(part.text, part.text[1:-1]).split(",")
        min_count, max_count = int(bounds[0]), int(bounds[-1]) if bounds[-1].strip() else None
        if not symbols:
            self.refuse(part.position, f"there is nothing for `{part.text}` to repeat")
        upper = min_count if max_count is None else max_count
        if not min_count <= upper <= MAX_REPETITIONS:
            self.refuse(part.position, f"the bounds of a repetition must be in order, and at most {MAX_REPETITIONS}")
        self._count_symbols((1 + len(symbols) // 16) * (max_count or min_count + 1), part)
        if len(symbols) > 1 or isinstance(item := symbols[0], Repeat):
            item = self._add_rule([symbols])
        return Repeat(item, min_count, max_count)

    def _add_rule(self, alternatives: list[list[Symbol]]) -> str:
        name = f"({len(self.rules)})"
        self.rules[name] = alternatives
        return name

    def _count_symbols(self, symbols: int, part: _Lexeme) -> None:
        self._size += symbols
        if self._size > MAX_SYMBOLS:
            self.refuse(part.position, f"the grammar expands to more than {MAX_SYMBOLS:,} symbols")


def _code_point(text: str) -> int:
    if len(text) > 2:
        return int(text[2:], 16)
    return ord({"\\t": "\t", "\\r": "\r", "\\n": "\n"}.get(text, text[-1]))


@lru_cache(maxsize=1024)
def _character(text: str) -> Characters:
    return _characters([(_code_point(text), _code_point(text))], negated=False)


def _characters(ranges: list[tuple[int, int]], negated: bool) -> Characters:
    return Characters(_within(_complement(ranges, sys.maxunicode) if negated else ranges, _TEXT_RANGES))


def _complement(ranges: list[tuple[int, int]], last: int) -> list[tuple[int, int]]:
    """Return the ranges from 0 to `last` that `ranges` leave out. Some may be empty."""
    gaps, start = [], 0
    for low, high in sorted((low, high) for low, high in ranges if low <= high):
        gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, last)]


def _within(ranges: list[tuple[int, int]], limits: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    clipped = ((max(low, first), min(high, last)) for low, high in sorted(ranges) for first, last in limits)
    return tuple((low, high) for low, high in clipped if low <= high)
