"""Tool call formats with a tag for each argument and strings without quotes, as Qwen3-Coder's and GLM's have."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from llamasrv.chat.lark import ANY_TEXT, LarkBuilder, one_of, quote
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.prompt.template import Message, map_calls, tojson
from llamasrv.chat.tools import fields
from llamasrv.chat.tools.base import ToolFormat
from llamasrv.chat.tools.members import Member, any_order
from llamasrv.chat.tools.toolset import Tool
from llamasrv.constraints.schema.normalize import json_rule
from llamasrv.constraints.schema.tree import OBJECT_KEYWORDS, Node, detach

QWEN_OPENING = "<tool_call>\n<function="

_NULLS = ("null", "None")


@dataclass(frozen=True)
class ArgumentSyntax:
    """An argument has the form `key_start key value_start value value_end`."""

    key_start: str
    text_start: str
    """The `value_start` of a string."""
    json_starts: tuple[str, ...]
    """The `value_start` of other values. It is `text_start` unless the syntax names a value's type."""
    value_end: str
    gaps: tuple[str, ...]
    """The white space that may come before an argument, and after the last."""
    wrapper: tuple[str, str] | None = None
    """What is written around a string that has markup in it, such as XML's CDATA."""
    last_tag: str = ""
    """The tag after the arguments, if `value_end` starts with a line break.

    Models often leave that break out. The rest of `value_end` is also common in XML, so without the break it ends a
    value only if this tag or another argument follows.
    """

    @property
    def bare_end(self) -> str:
        return self.value_end.lstrip()

    @property
    def followers(self) -> list[str]:
        """The texts before which `bare_end` ends a value."""
        return [gap + tag for gap in self.gaps for tag in (self.key_start, self.last_tag)] if self.last_tag else []

    @property
    def is_typed(self) -> bool:
        return self.text_start not in self.json_starts


class _Encoding(Enum):
    """How an argument's value is written between its tags."""

    TEXT = auto()
    TEXT_OR_NULL = auto()
    JSON = auto()
    JSON_OR_TEXT = auto()


@dataclass(frozen=True)
class TaggedCalls(ToolFormat):
    """Such as Qwen3-Coder's `<tool_call><function=f><parameter=a>value</parameter></function></tool_call>`."""

    arguments: ArgumentSyntax

    @property
    def texts(self) -> list[str]:
        tags = self.arguments
        return [*super().texts, tags.key_start, tags.text_start, *tags.json_starts, tags.value_end, tags.last_tag]

    @property
    def calls_while_reasoning(self) -> bool:
        return self.syntax.opening == QWEN_OPENING

    def arguments_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        root, parameters, tags = tool.enforceable_schema(), tool.parameters, self.arguments
        node = fields.check_keywords(tool, root, root, "#", OBJECT_KEYWORDS)
        spaces = [quote(gap) for gap in tags.gaps if gap]
        gap = lark.terminal(one_of(spaces)) + ("?" if "" in tags.gaps else "") if spaces else ""
        key_start, last_tag = lark.with_markers(tags.key_start), ""
        if tags.last_tag:
            # Each of the followers has to be one lexeme, as the lexer tells it from more of a value only at its end.
            key_start, last_tag = (
                lark.rule(one_of(lark.with_markers(space + tag) for space in tags.gaps))
                for tag in (tags.key_start, tags.last_tag)
            )
            gap = ""
        members = []
        for name, (schema, is_required) in fields.named_properties(node).items():
            if any(start in name for start in (tags.text_start, *tags.json_starts)):
                tool.schema.refuse("#/properties", f"this model's syntax for calls cannot express the name {name!r}")
            value = self._value_grammar(lark, self._encoding_of(tool, parameters, name), root, schema)
            members.append(Member(f"{key_start} {quote(name)} {value} {gap}", is_required))
        if not members and node.get("additionalProperties", True) is True:
            value = self._value_grammar(lark, _Encoding.JSON_OR_TEXT, root, True)
            return f"{gap} ({key_start} /[a-zA-Z0-9_.-]+/ {value} {gap})* {last_tag}"
        return f"{gap} {any_order(lark, members)} {last_tag}"

    def parse_arguments(self, scanner: Scanner, tool: Tool | None) -> ParseCoroutine[None]:
        tags, parameters, separator = self.arguments, tool.parameters if tool else {}, "{"
        yield from scanner.skip(" \n")
        while (yield from scanner.consume(tags.key_start)):
            key, start = yield from scanner.collect_until(tags.text_start, *tags.json_starts)
            scanner.emit_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if tags.is_typed:
                encoding = _Encoding.TEXT if start == tags.text_start else _Encoding.JSON
            else:
                encoding = self._encoding_of(tool, parameters, key) if tool else _Encoding.JSON_OR_TEXT
            yield from self._parse_value(scanner, encoding)
            separator = ", "
            yield from scanner.skip(" \n")
        scanner.emit_arguments("{}" if separator == "{" else "}")
        yield from scanner.consume(tags.last_tag)

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        tags, gap = self.arguments, self.arguments.gaps[0]
        values = {
            key: tags.text_start + value if isinstance(value, str) else tags.json_starts[0] + tojson(value)
            for key, value in arguments.items()
        }
        written = "".join(tags.key_start + key + value + tags.value_end + gap for key, value in values.items())
        return gap + written + tags.last_tag

    def format_history(self, chat: list[Message]) -> list[Message]:
        chat = super().format_history(chat)
        # Some templates would print lists and objects as Python does, which the model would then copy.
        return chat if self.arguments.is_typed else [map_calls(message, _with_json_containers) for message in chat]

    def _encoding_of(self, tool: Tool, parameters: Node, name: str) -> _Encoding:
        """Choose an argument's encoding from the caller's original schema, so that grammar and parser agree."""
        properties = fields.named_properties(fields.validation_keywords(parameters, parameters))
        branches = _branches(parameters, properties.get(name, (True, False))[0])
        texts = [branch for branch in branches if branch.get("type") != "null"]
        if len(texts) == 1 and _is_text(texts[0], tool.schema.strict, self.arguments.bare_end):
            if len(branches) == 1:
                return _Encoding.TEXT
            if not any(word in _NULLS for word in fields.allowed_values(texts[0]) or ()):
                return _Encoding.TEXT_OR_NULL
        return _Encoding.JSON_OR_TEXT if branches == [{}] else _Encoding.JSON

    def _value_grammar(self, lark: LarkBuilder, encoding: _Encoding, root: Node, schema: Any) -> str:
        """Return the expression for what follows a key."""
        tags, branches = self.arguments, _branches(root, schema)
        ends = list(dict.fromkeys([tags.value_end, tags.bare_end]))
        text_start, end = lark.with_markers(tags.text_start), one_of(map(lark.with_markers, ends))
        json_start = one_of(map(lark.with_markers, tags.json_starts))
        if encoding in (_Encoding.JSON, _Encoding.JSON_OR_TEXT):
            types = [branch.get("type") for branch in branches if len(branch) == 1]
            words = ["True", "False"] * ("boolean" in types) + ["None"] * ("null" in types)
            value = one_of([lark.rule(json_rule(detach(root, schema), "inline")), *map(quote, words)])
            as_json, as_text = f"{json_start} {value} {end}", f"{text_start} {self._text_until_end(lark, ANY_TEXT)}"
            if encoding is _Encoding.JSON:
                return as_json
            return one_of([as_json, as_text]) if tags.is_typed else as_text
        node = next(branch for branch in branches if branch.get("type") != "null")
        if values := fields.allowed_values(node):
            text = one_of(_word_grammar(lark, value, end) for value in values for end in ends)
        else:
            text = self._text_until_end(lark, fields.text_regex(node))
        nulls = [_word_grammar(lark, word, end) for word in _NULLS for end in ends]
        if encoding is _Encoding.TEXT:
            return f"{text_start} {text}"
        return one_of([f"{text_start} {text}", f"{json_start} {one_of(nulls)}"])

    def _text_until_end(self, lark: LarkBuilder, text: str) -> str:
        """Return the expression for the regex `text`, and the end of its value."""
        tags = self.arguments
        if not tags.last_tag:
            return lark.until(tags.value_end, text)

        def pieces(text: str) -> tuple[str, str]:
            """Return `text` up to the first closing tag: with the line break before that, and without."""
            text = f"{text} & ~({ANY_TEXT} {quote(tags.bare_end)} {ANY_TEXT})"
            unbroken = f"{text} & ~({ANY_TEXT} {quote(tags.value_end.removesuffix(tags.bare_end))})"
            return lark.until(tags.value_end, text), lark.until(tags.bare_end, unbroken)

        ended, bare = pieces(text)
        if text != ANY_TEXT:
            return lark.rule(f"{ended} | {bare}")
        more_ended, more_bare = pieces(f"{ANY_TEXT} & ~({one_of(map(quote, tags.followers))} {ANY_TEXT})")
        return lark.rule(f"{ended} | {bare} {more_bare}* {more_ended}?")

    def _parse_value(self, scanner: Scanner, encoding: _Encoding) -> ParseCoroutine[None]:
        tags = self.arguments
        ends = [tags.value_end, *(tags.bare_end + follower for follower in tags.followers)]
        nulls = [word + end for word in _NULLS for end in ends]
        if encoding is _Encoding.TEXT_OR_NULL and (found := (yield from scanner.consume(*nulls))):
            scanner.emit_arguments("null")
        elif encoding is _Encoding.JSON:
            if word := (yield from scanner.consume(*fields.PYTHON_WORDS)):
                scanner.emit_arguments(fields.PYTHON_WORDS[word])
            found = yield from scanner.read_until(*ends, sink=scanner.emit_arguments)
        elif tags.wrapper and (yield from scanner.consume(tags.wrapper[0])):
            found = yield from scanner.read_raw_string(*(tags.wrapper[1] + end for end in ends), *ends)
        elif encoding is _Encoding.JSON_OR_TEXT:
            text, found = yield from scanner.collect_until(*ends)
            scanner.emit_arguments(_as_json(text))
        else:
            found = yield from scanner.read_raw_string(*ends)
        scanner.unread = found.partition(tags.bare_end)[2] + scanner.unread


def _word_grammar(lark: LarkBuilder, word: str, end: str) -> str:
    """Return the expression for `word`, which is never a marker, and then `end`.

    They share a lexeme if they can, because one word may be a prefix of another.
    """
    markers = lark.with_markers(end)
    if markers == quote(end):
        return quote(word + end)
    return f"{quote(word)} {markers}" if word else markers


def _with_json_containers(function: dict[str, Any]) -> dict[str, Any]:
    given = function["arguments"]
    arguments = {key: tojson(value) if isinstance(value, dict | list) else value for key, value in given.items()}
    return {**function, "arguments": arguments}


def _branches(root: Node, schema: Any) -> list[Node]:
    """Return the alternatives of an `anyOf` or a list of types, or else the schema alone."""
    node = fields.validation_keywords(root, schema)
    if node.keys() == {"anyOf"}:
        return [fields.validation_keywords(root, branch) for branch in node["anyOf"]]
    if isinstance(node.get("type"), list) and fields.allowed_values(node) is None:
        return [{**node, "type": name} for name in node["type"]]
    return [node]


def _is_text(node: Node, strict: bool, end: str) -> bool:
    """Whether the value can go without quotes. Only as JSON can a pattern or a format be enforced."""
    values = fields.allowed_values(node)
    if values is not None:
        is_plain = node.keys() <= {"type", "enum"} or node.keys() <= {"type", "const"}
        are_words = all(isinstance(value, str) and end not in value for value in values)
        return bool(values) and is_plain and are_words and node.get("type", "string") == "string"
    return node.get("type") == "string" and (not strict or node.keys() <= {"type", "minLength", "maxLength"})


def _as_json(text: str) -> str:
    """Return `text` as JSON: the value that it parses to, or else a string."""
    try:
        return json.dumps(json.loads(fields.PYTHON_WORDS.get(text, text)), ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
