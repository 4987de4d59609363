"""gpt-oss's Harmony format. A reply is a series of messages on channels: reasoning, then a call or the answer."""

from __future__ import annotations

from llamasrv.chat.lark import LarkBuilder, one_of
from llamasrv.chat.layout import AnswerFormat
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.prompt.template import Message
from llamasrv.chat.tools.base import Tools
from llamasrv.chat.tools.json_calls import JsonCalls
from llamasrv.chat.tools.syntax import CallSyntax
from llamasrv.chat.tools.toolset import Tool

_CHANNEL = "<|channel|>commentary"
_NEXT_MESSAGE = "<|start|>assistant"
_CONTENT_TYPES = (" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json", "")


class Harmony(JsonCalls):
    """`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}`, or with the recipient first."""

    @property
    def texts(self) -> list[str]:
        return [*super().texts, _NEXT_MESSAGE, "<|end|>"]

    def opening_grammar(self, lark: LarkBuilder) -> str:
        # A message with no recipient tells the user what the model is about to do.
        preamble = lark.with_markers(_CHANNEL + "<|message|>"), lark.until("<|end|>"), lark.with_markers(_NEXT_MESSAGE)
        return f"({' '.join(preamble)})?"

    def call_prefixes(self, tools: Tools) -> list[str]:
        return [_CHANNEL, " to=functions."]

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        recipient = f" to=functions.{tool.name}"
        headers = (
            lark.with_markers(f"{order}{kind}<|message|>")
            for order in (_CHANNEL + recipient, recipient + _CHANNEL)
            for kind in _CONTENT_TYPES
        )
        return f"{one_of(headers)} {self.arguments_grammar(lark, tool)}"

    def parse(self, scanner: Scanner, tools: Tools, is_structured: bool) -> ParseCoroutine[None]:
        while (yield from scanner.peek("<|", " to=")):
            header, _ = yield from scanner.collect_until("<|message|>")
            name = header.partition(" to=functions.")[2].partition("<|")[0].partition(" ")[0]
            if name in tools:
                scanner.start_call(tools[name].given_name)
                yield from self.parse_arguments(scanner, tools[name])
                yield from scanner.read_rest(None)
            elif "<|channel|>final" in header:
                break
            else:
                is_preamble = header.endswith(_CHANNEL)
                yield from scanner.read_until(
                    "<|end|>", sink=scanner.emit_text if is_preamble else scanner.emit_reasoning
                )
        yield from scanner.read_rest(scanner.emit_text)

    def format_history(self, chat: list[Message]) -> list[Message]:
        return [_with_thinking(message) for message in super().format_history(chat)]


HARMONY = Harmony(
    "harmony",
    CallSyntax(_CHANNEL + " to=functions.", " <|constrain|>json<|message|>", None, ""),
    answer=AnswerFormat("<|channel|>final<|message|>"),
)


def _with_thinking(message: Message) -> Message:
    """Move reasoning and content into `thinking`: the template accepts only one text before a call."""
    if "tool_calls" not in message or "reasoning_content" not in message:
        return message
    thinking = "\n\n".join(filter(None, (message["reasoning_content"], message["content"])))
    return {**message, "content": "", "thinking": thinking}
