"""llama.cpp for Python, at native speed or better."""

from importlib.metadata import version as _version

from llamasrv import errors, native
from llamasrv.api.aio import AsyncLLM
from llamasrv.api.embedder import Embedder
from llamasrv.api.llm import LLM
from llamasrv.api.results import Choice, Event, Result, Timings, ToolCall, Usage
from llamasrv.api.streams import AsyncStream, Stream
from llamasrv.chat import Choices, Gbnf, JsonSchema, Regex, ToolCallDelta
from llamasrv.engine.output.logprobs import Logprob

__version__ = _version("llamasrv")

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncStream",
    "Choice",
    "Choices",
    "Embedder",
    "Event",
    "Gbnf",
    "JsonSchema",
    "Logprob",
    "Regex",
    "Result",
    "Stream",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "errors",
    "native",
]
