"""Turns chat messages into prompt tokens, and generated text into answers, reasoning and tool calls.

Start at `format.ChatFormat`. Nothing in this package does I/O.
"""

from llamasrv.chat.format import ChatFormat, ChatPrompt
from llamasrv.chat.functions import FunctionTool, function_tool
from llamasrv.chat.options import Choices, Gbnf, JsonSchema, Output, PromptOptions, Regex
from llamasrv.chat.parser import Event, Parser, ReasoningDelta, TextDelta, ToolCallDelta
from llamasrv.chat.prompt.images import ImagePart

__all__ = [
    "ChatFormat",
    "ChatPrompt",
    "Choices",
    "Event",
    "FunctionTool",
    "Gbnf",
    "ImagePart",
    "JsonSchema",
    "Output",
    "Parser",
    "PromptOptions",
    "ReasoningDelta",
    "Regex",
    "TextDelta",
    "ToolCallDelta",
    "function_tool",
]
