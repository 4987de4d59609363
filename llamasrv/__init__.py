"""llama.cpp for Python, at native speed or better."""

from __future__ import annotations

from importlib import import_module
from time import perf_counter
from typing import TYPE_CHECKING

from llamasrv._version import __version__ as __version__

if TYPE_CHECKING:
    from llamasrv import errors, native
    from llamasrv.api.aio import AsyncLLM
    from llamasrv.api.embedder import Embedder
    from llamasrv.api.llm import LLM
    from llamasrv.api.low_level import ChatTemplate, Grammar
    from llamasrv.api.results import Choice, Event, Result, Score, Timings, ToolCall, ToolRunResult, Usage
    from llamasrv.api.streams import AsyncStream, Stream
    from llamasrv.chat import Choices, Gbnf, JsonSchema, Regex, ToolCallDelta
    from llamasrv.engine.output.logprobs import Logprob

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncStream",
    "ChatTemplate",
    "Choice",
    "Choices",
    "Embedder",
    "Event",
    "Gbnf",
    "Grammar",
    "JsonSchema",
    "Logprob",
    "Regex",
    "Result",
    "Score",
    "Stream",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "ToolRunResult",
    "Usage",
    "errors",
    "native",
]

# Each is imported on first use, so that the installer runs before its dependencies exist, and commands start quickly.
_EXPORTS = {
    "api.aio": ["AsyncLLM"],
    "api.embedder": ["Embedder"],
    "api.llm": ["LLM"],
    "api.low_level": ["ChatTemplate", "Grammar"],
    "api.results": ["Choice", "Event", "Result", "Score", "Timings", "ToolCall", "ToolRunResult", "Usage"],
    "api.streams": ["AsyncStream", "Stream"],
    "chat": ["Choices", "Gbnf", "JsonSchema", "Regex", "ToolCallDelta"],
    "engine.output.logprobs": ["Logprob"],
}
# How long each of those imports took, so that a trace does not count them as the program's own time.
import_seconds: list[float] = []

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name in ("errors", "models", "native"):
            return import_module(f"{__name__}.{name}")
        for module, names in _EXPORTS.items():
            if name in names:
                start = perf_counter()
                found = getattr(import_module(f"{__name__}.{module}"), name)
                import_seconds.append(perf_counter() - start)
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
