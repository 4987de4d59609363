"""Function calling: the formats in which models write tool calls, and detection of a template's format.

Most formats need no code, since derive.py reads them off the template. Check that first: put the template's name in
`NATIVE` in tests/chat/test_derived_formats.py. To add a format that cannot be derived:

1. Describe the text around its calls as a `CallSyntax` (syntax.py). This one is `<call>f:{"a": 1}</call>`:

       EXAMPLE = JsonCalls("example", CallSyntax("<call>", ":", "</call><call>", "</call>", (Trigger("<call>"),)))

   If its arguments are neither JSON nor tags, subclass `ToolFormat` (base.py) in a new module, as pythonic.py does.
2. Add it to `_SIGNATURES` below, with a text that only its templates have, and its name to `ToolFormatName`.
3. Add a row to `FAMILIES` in tests/chat/test_tools.py, naming a template and a vocabulary from llama.cpp's source.
   The tests of parsing, grammar, streaming and history then run on it. If llama.cpp has no vocabulary for the model,
   use "synthetic" and add the format's special tokens to `CONTROL` in tests/chat/conftest.py.
4. List the format in docs/guides/function-calling.md.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from llamasrv.chat.layout import ReplyProbe
from llamasrv.chat.prompt.template import Template
from llamasrv.chat.tools.base import ToolFormat
from llamasrv.chat.tools.derive import DESCRIPTION, PROBE_TOOLS, derive_tool_format
from llamasrv.chat.tools.gemma import GEMMA
from llamasrv.chat.tools.generic import GENERIC
from llamasrv.chat.tools.harmony import HARMONY
from llamasrv.chat.tools.json_calls import JsonCalls
from llamasrv.chat.tools.pythonic import PYTHONIC
from llamasrv.chat.tools.syntax import json_objects
from llamasrv.chat.tools.toolset import Toolset

__all__ = ["NAMED_FORMATS", "ToolFormat", "ToolFormatName", "Toolset", "find_tool_format", "renders_tools"]

ToolFormatName = Literal["generic", "hermes", "granite-3", "pythonic", "gemma", "harmony"]


_HERMES = JsonCalls(
    "hermes", json_objects("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"), renders_calls=False
)
_GRANITE_3 = JsonCalls("granite-3", json_objects("<|tool_call|>", "[", ", ", "]"), renders_calls=False)

# The formats that cannot be derived, by a text in the source of their templates.
_SIGNATURES = {
    "<|channel|>commentary": HARMONY,
    "<|tool_call>call:": GEMMA,
    "<|tool_call_start|>": PYTHONIC,
    "List of tools: ": PYTHONIC,
    "<|tool_call|> followed by a JSON list": _GRANITE_3,
    "<tool_call></tool_call> XML tags": _HERMES,
}
NAMED_FORMATS = {tool_format.name: tool_format for tool_format in (*_SIGNATURES.values(), GENERIC)}


def find_tool_format(template: Template, probe: ReplyProbe, name: str | None = None) -> ToolFormat:
    """Return the template's format, or the one called `name`. Falls back to the generic one."""
    found = next((candidate for text, candidate in _SIGNATURES.items() if text in template.source), GENERIC)
    if found is not HARMONY:
        found = derive_tool_format(probe) or found
    if name is None or name == found.name:
        return found
    # The template would write earlier calls in its own syntax, and the model would copy that.
    return replace(NAMED_FORMATS[name], renders_calls=False)


def renders_tools(template: Template, tool_format: ToolFormat) -> bool:
    """Whether the template puts tool definitions in the prompt. If not, we add them to the system message."""
    prompt = template.probe([{"role": "user", "content": "a"}], PROBE_TOOLS)
    return tool_format.name != GENERIC.name and DESCRIPTION in prompt
