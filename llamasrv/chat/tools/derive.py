"""Derives a template's tool call format by rendering probe calls, and reading off the text around their parts."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llamasrv.chat.layout import ANSWER, ReplyProbe
from llamasrv.chat.markup import TAG, common_start, through_first_tag
from llamasrv.chat.tools.base import ToolFormat
from llamasrv.chat.tools.json_calls import JsonCalls
from llamasrv.chat.tools.syntax import CALL_ID, INDEX, NAME, CallSyntax, Trigger, literal_start
from llamasrv.chat.tools.tagged import QWEN_OPENING, ArgumentSyntax, TaggedCalls

DESCRIPTION = "probe-description"
_FIRST, _SECOND = "probe_first", "probe_second"
_KEY, _NEXT_KEY, _TEXT = "probe_key", "probe_next", "probe-text"
_MARKUP = 'probe-"a"\n<b> & c-probe'
_ID = "probeid0"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "a"}}, "required": [_KEY]}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}}
    for name in (_FIRST, _SECOND)
]
_OTHER_VALUES = (73570, [73570], {"a": 73570}, True, None)


def derive_tool_format(probe: ReplyProbe) -> ToolFormat | None:
    """Return the format in which the template writes calls, or None if it writes none that we can generate."""
    found = _json_format(probe) or _tagged_format(probe)
    if found is None:
        return None
    syntax = replace(found.syntax, triggers=_triggers(probe, found.syntax.opening))
    return replace(found, syntax=syntax, answer=probe.answer)


def render_calls(probe: ReplyProbe, arguments: Sequence[Mapping[str, Any]], content: str = "") -> str:
    """Render a reply with a call for each of `arguments`, with placeholders for their ids and numbers."""
    calls = [
        {"id": f"{_ID}{index}", "type": "function", "function": {"name": name, "arguments": dict(values)}}
        for index, (name, values) in enumerate(zip((_FIRST, _SECOND), arguments, strict=False))
    ]
    text = probe.reply({"content": content, "tool_calls": calls}, PROBE_TOOLS)
    return re.sub(r"\b\d\b", INDEX, re.sub(_ID + r"\d", CALL_ID, text))


def _json_format(probe: ReplyProbe) -> JsonCalls | None:
    arguments = {_KEY: _TEXT}
    pattern = f'\\{{"{_KEY}": ?"{_TEXT}"\\}}'
    if not (one := _split(render_calls(probe, [arguments]), _FIRST, pattern)):
        return None
    opening, head, closing = one
    two = _split(render_calls(probe, [arguments] * 2), _FIRST, pattern, _SECOND, pattern)
    syntax = CallSyntax(opening, head, two[2] if two else None, two[-1] if two else closing)
    return JsonCalls("json", syntax)


def _tagged_format(probe: ReplyProbe) -> TaggedCalls | None:
    arguments = {_KEY: _TEXT, _NEXT_KEY: _TEXT}
    full = _split(render_calls(probe, [arguments]), _FIRST, _KEY, _TEXT, _NEXT_KEY, _TEXT)
    empty = _split(render_calls(probe, [{}]), _FIRST)
    if not full or not empty:
        return None
    opening, before_key, text_start, between, _, after = full
    head = common_start(before_key, empty[1]).rstrip()
    key_start, closing = before_key.removeprefix(head).lstrip(), empty[1].removeprefix(head).lstrip()
    # A closing tag may be several markers, as Kimi K3's are.
    value_end = between.removesuffix(key_start).rstrip() if between.endswith(key_start) else ""
    if not (key_start and text_start and closing and value_end and after.startswith(value_end)):
        return None
    gaps = (
        before_key.removeprefix(head).removesuffix(key_start),
        between.removeprefix(value_end).removesuffix(key_start),
        after.removeprefix(value_end).removesuffix(closing),
        empty[1].removeprefix(head).removesuffix(closing),
    )
    markup = _split(
        render_calls(probe, [{_KEY: _MARKUP}]), _KEY + re.escape(text_start), re.escape(_MARKUP), re.escape(value_end)
    )
    starts = [_json_start(probe, value) for value in _OTHER_VALUES]
    if "".join(gaps).strip() or not markup or not starts[0] or not starts[1]:
        return None
    wrapper = (markup[1], markup[2]) if markup[1] else None
    json_starts = tuple(dict.fromkeys(filter(None, starts)))
    tags = ArgumentSyntax(key_start, text_start, json_starts, value_end, tuple(dict.fromkeys(gaps)), wrapper)
    two = _split(render_calls(probe, [{}, {}]), _FIRST, _SECOND)
    separator = two[1].removeprefix(head).lstrip() if two else None
    if value_end[0].isspace():
        last_tag = through_first_tag(closing)
        tags, closing = replace(tags, last_tag=last_tag), closing.removeprefix(last_tag)
        separator = separator and separator.removeprefix(last_tag)
    return TaggedCalls("tagged", CallSyntax(opening, head, separator, closing), tags)


def _json_start(probe: ReplyProbe, value: Any) -> str:
    """Return the text between a key and `value`, or "" if the value is not written as JSON or Python would write it."""
    spellings = "|".join(map(re.escape, (json.dumps(value), repr(value))))
    parts = _split(render_calls(probe, [{_KEY: value}]), _KEY, f'(?<!")(?:{spellings})')
    return parts[1] if parts else ""


def _triggers(probe: ReplyProbe, opening: str) -> tuple[Trigger, ...]:
    """Return the texts that start a call after a plain answer."""
    parts = _split(render_calls(probe, [{}], ANSWER), ANSWER, _FIRST)
    after_text = parts[1].lstrip("\n") if parts and probe.answer.header else opening
    literal = literal_start(after_text)
    trigger = common_start(probe.answer.footer, literal) or through_first_tag(literal)
    # Bare JSON or a word would be common in an answer.
    if not (TAG.search(trigger) or trigger.startswith(("<", ">"))):
        return ()
    triggers = [Trigger(trigger, after_text.removeprefix(trigger))]
    if opening == QWEN_OPENING:
        triggers.append(Trigger("<function="))  # Qwen3-Coder often leaves out the outer tag.
    return tuple(triggers)


def _split(text: str, *patterns: str) -> list[str] | None:
    """Return the texts before, between and after matches of `patterns`, or None if one is missing.

    Where a call's name comes again, it is replaced by its placeholder.
    """
    found = re.fullmatch("(.*?)" + "".join(f"(?:{pattern})(.*?)" for pattern in patterns), text, re.DOTALL)
    return [re.sub(f"{_FIRST}|{_SECOND}", NAME, part) for part in found.groups()] if found else None
