"""Writes grammars in llguidance's Lark syntax."""

from __future__ import annotations

import json
from collections.abc import Iterable

from llamasrv.chat.prompt.tokenizer import PromptTokenizer

ANY_TEXT = "/(?s:.*)/"


class LarkBuilder:
    """Builds a grammar rule by rule. Methods return expressions, to be joined into larger ones.

    llguidance's lexer is greedy and never backtracks. So where one literal may be a prefix of another, as with tool
    names, each must include the text that follows it.
    """

    def __init__(self, tokenizer: PromptTokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        """Return the text of the whole grammar, with `start` as the body of its start rule."""
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, options: str = "") -> str:
        """Add a rule and return its name."""
        name = self.reserve()
        self.define(name, body, options)
        return name

    def reserve(self) -> str:
        """Return the name of a rule to `define` later, so that its body can be recursive."""
        self._rules.append("")
        return f"r{len(self._rules) - 1}"

    def define(self, name: str, body: str, options: str = "") -> None:
        """Set the body of a reserved rule."""
        self._rules[int(name[1:])] = f"{name}{options}: {body}"

    def terminal(self, body: str) -> str:
        """Add a terminal and return its name. In a terminal, regexes may be combined with `&` and `~`."""
        self._rules.append(f"T{len(self._rules)}: {body}")
        return f"T{len(self._rules) - 1}"

    def with_markers(self, text: str) -> str:
        """Match the trusted `text` exactly, with each marker in it matched as its special token."""
        parts = self._tokenizer.split(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else quote(part) for part in parts)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Match the regex `text` and then the first `marker`.

        The marker may be its special token or be spelled out in ordinary tokens, since the parser sees only text.
        """
        if text != ANY_TEXT:
            # Exclude the marker from `text`, or one that comes too early would be matched as part of it.
            text = f"{text} & ~({ANY_TEXT} {quote(marker)} {ANY_TEXT})"
        spelled = self.rule(f"{self.terminal(text)} {quote(marker)}", "[lazy]")
        parts = self._tokenizer.split(marker)
        if all(isinstance(part, str) for part in parts):
            return spelled
        # Text at the start of the marker belongs to the lexeme before it, which would otherwise swallow it.
        lead = parts[0] if isinstance(parts[0], str) else ""
        before = self.terminal(f"({text}) {quote(lead)}" if lead else text)
        return self.rule(f"{spelled} | {before} {self.with_markers(marker.removeprefix(lead))}")


def quote(text: str) -> str:
    """Return a literal that matches `text` as ordinary text, never as a special token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(alternatives: Iterable[str]) -> str:
    """Return an expression that matches any of `alternatives`."""
    return f"({' | '.join(alternatives)})"
