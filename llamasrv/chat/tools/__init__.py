"""The ways that models write tool calls, and which one a template teaches."""

from __future__ import annotations

from llamasrv.chat.template import Message, Template
from llamasrv.chat.tools.base import ToolFormat
from llamasrv.chat.tools.gemma import Gemma
from llamasrv.chat.tools.generic import Generic
from llamasrv.chat.tools.harmony import Harmony
from llamasrv.chat.tools.json_calls import DeepSeek, Hermes, Llama, Mistral
from llamasrv.chat.tools.qwen_xml import QwenXml
from llamasrv.chat.tools.toolset import Toolset

__all__ = ["ToolFormat", "Toolset", "find_tool_format", "shows_tools"]

FORMATS = (Hermes(), QwenXml(), Llama(), Mistral(), Gemma(), DeepSeek(), Harmony())
GENERIC = Generic()

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
_CHAT: list[Message] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a", "tool_call_id": _CALL["id"], "name": "probe"},
]


def find_tool_format(template: Template) -> ToolFormat:
    """The format in which the template renders a call. Many share markers, so their source does not tell."""
    prompt = template.probe(_CHAT, [_TOOL])
    return next((format_ for format_ in FORMATS if any(map(prompt.__contains__, format_.samples))), GENERIC)


def shows_tools(template: Template, tool_format: ToolFormat) -> bool:
    """Whether the template itself can tell the model of its tools."""
    return tool_format is not GENERIC and "A probe." in template.probe(_CHAT[:1], [_TOOL])
