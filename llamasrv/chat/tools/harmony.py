"""gpt-oss, whose reply is a series of messages, each on a channel: thinking, then a call or the answer."""

from __future__ import annotations

from llamasrv.chat.lark import Lark, one_of
from llamasrv.chat.parser import Reading, Scanner
from llamasrv.chat.template import Message
from llamasrv.chat.tools.base import ToolFormat, Tools, json_arguments
from llamasrv.chat.tools.toolset import Tool


class Harmony(ToolFormat):
    """`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}`, or with the recipient first."""

    samples = (" to=functions.probe<|channel|>commentary",)
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    trigger = "<|channel|>commentary"
    separator = None
    follows_text = False

    def opening_grammar(self, lark: Lark) -> str:
        return ""

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        recipient = f" to=functions.{tool.name}"
        headers = (
            lark.marked(f"{order}{kind}<|message|>")
            for order in (self.trigger + recipient, recipient + self.trigger)
            for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")
        )
        return f"{one_of(headers)} {json_arguments(lark, tool)}"

    def read(self, scanner: Scanner, tools: Tools, is_structured: bool) -> Reading[None]:
        while (yield from scanner.sees("<|", " to=")):
            header, _ = yield from scanner.collect("<|message|>")
            name = header.partition(" to=functions.")[2].partition("<|")[0].partition(" ")[0]
            if name in tools:
                scanner.call(name)
                yield from self.read_call(scanner, tools)
                yield from scanner.rest(None)
            elif "<|channel|>final" in header:
                break
            else:
                yield from scanner.until("<|end|>", sink=scanner.reasoning)
        yield from scanner.rest(scanner.text)

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        yield from scanner.json_object(scanner.arguments)

    def history(self, chat: list[Message]) -> list[Message]:
        return [_with_thinking(message) for message in super().history(chat)]


def _with_thinking(message: Message) -> Message:
    """The template has its own name for reasoning, and takes only one text before a call."""
    if "tool_calls" not in message or "reasoning_content" not in message:
        return message
    thinking = "\n\n".join(filter(None, (message["reasoning_content"], message["content"])))
    return {**message, "content": "", "thinking": thinking}
