"""Writes grammars in llguidance's Lark syntax."""

from __future__ import annotations

import json
from collections.abc import Iterable

from llamasrv.chat.tokenizer import PromptTokenizer

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """A grammar under construction. Methods return expressions, to be joined into larger ones.

    llguidance's lexer is greedy and never backs up. So where one literal may be the start of another, as one tool's
    name of another's, each must include what follows it.
    """

    def __init__(self, tokenizer: PromptTokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        """The whole grammar, which derives the expression `start`."""
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, options: str = "") -> str:
        """A name for `body`."""
        name = self.reserve()
        self.define(name, body, options)
        return name

    def reserve(self) -> str:
        """A name to `define` later, so that its body can refer to it."""
        self._rules.append("")
        return f"r{len(self._rules) - 1}"

    def define(self, name: str, body: str, options: str = "") -> None:
        self._rules[int(name[1:])] = f"{name}{options}: {body}"

    def terminal(self, body: str) -> str:
        """A name for `body` as one lexeme, in which regular expressions may be joined with `&` and `~`."""
        self._rules.append(f"T{len(self._rules)}: {body}")
        return f"T{len(self._rules) - 1}"

    def marked(self, text: str) -> str:
        """Our own `text`, with each marker in it as its token."""
        parts = self._tokenizer.split(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else quote(part) for part in parts)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """`text`, and then the first `marker`. A parser sees only text, so a marker spelled out counts as well."""
        if text != ANY_TEXT:
            # Or a marker could come too early for `text`, and count as part of it.
            text = f"{text} & ~({ANY_TEXT} {quote(marker)} {ANY_TEXT})"
        spelled = self.rule(f"{self.terminal(text)} {quote(marker)}", "[lazy]")
        if marker not in self._tokenizer.markers:
            return spelled
        return self.rule(f"{spelled} | {self.terminal(text)} {self.marked(marker)}")


def quote(text: str) -> str:
    """Exactly `text`, as text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"
