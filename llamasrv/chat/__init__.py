"""Messages to tokens, and generated text to answers, reasoning and tool calls. Nothing here does I/O."""

from llamasrv.chat.events import Event, ReasoningDelta, TextDelta, ToolCallDelta
from llamasrv.chat.format import ChatFormat, Turn
from llamasrv.chat.functions import FunctionTool, function_tool
from llamasrv.chat.images import ImagePart
from llamasrv.chat.options import ChatOptions, Choices, Gbnf, JsonSchema, Output, Regex
from llamasrv.chat.parser import Parser

__all__ = [
    "ChatFormat",
    "ChatOptions",
    "Choices",
    "Event",
    "FunctionTool",
    "Gbnf",
    "ImagePart",
    "JsonSchema",
    "Output",
    "Parser",
    "ReasoningDelta",
    "Regex",
    "TextDelta",
    "ToolCallDelta",
    "Turn",
    "function_tool",
]
