"""The parts that one reply may have, and the parser that tells them apart."""

from __future__ import annotations

from dataclasses import dataclass

from llamasrv.chat.layout import AnswerFormat
from llamasrv.chat.parser import ParseCoroutine, Parser, Scanner
from llamasrv.chat.reasoning import ReasoningFormat
from llamasrv.chat.tools.base import ToolFormat, Tools


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is any reasoning, and then an answer or tool calls."""

    reasoning: ReasoningFormat | None
    starts_in_reasoning: bool
    answer: AnswerFormat
    is_structured: bool
    tool_format: ToolFormat | None
    tools: Tools
    calls_while_reasoning: bool

    @property
    def texts(self) -> list[str]:
        """The texts whose special tokens the parser needs to see."""
        texts = self.tool_format.texts if self.tool_format else [self.answer.header, self.answer.footer]
        return texts + ([self.reasoning.start, self.reasoning.end, self.reasoning.suffix] if self.reasoning else [])

    def parser(self) -> Parser:
        """Return a parser for one sequence."""
        return Parser(self._parse if any(self.texts) else None)

    def _parse(self, scanner: Scanner) -> ParseCoroutine[None]:
        if self.reasoning:
            opening = self.tool_format.syntax.opening if self.tool_format and self.calls_while_reasoning else ""
            yield from self.reasoning.parse(scanner, self.starts_in_reasoning, opening)
        if self.tool_format:
            yield from self.tool_format.parse(scanner, self.tools, self.is_structured)
        else:
            yield from self.answer.parse(scanner, self.is_structured)
