"""Renders a Jinja chat template in a sandbox, with the filters and globals that transformers provides."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox

from llamasrv.errors import RequestError

Message = dict[str, Any]
_Adapter = Callable[[Message], Message]

MAX_RENDER_SECONDS = 5
MAX_PROMPT_CHARACTERS = 64 << 20

# A context variable's name. The space keeps templates from reading or setting it.
_DEADLINE = "the deadline"
_PROBE = "a-text-to-look-for"
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})
_ADVICE = "Give another as the chat template, or use completions, which need none."


class RefusedError(RequestError):
    """The template raised an error over its input, so that it may take the same in another form."""


class _LimitError(jinja2.TemplateError):
    """Rendering took too long, or gave too much text."""


class Template:
    """A chat template, compiled on first use. Its capabilities are detected by rendering probe messages."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.source = (source or "").removeprefix("\ufeff")
        self._constants = {"bos_token": bos, "eos_token": eos}

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Render the messages and, if `add_generation_prompt`, the start of the assistant's next one."""
        if reserved := sorted(_RESERVED.intersection(variables or ())):
            raise RequestError(f"chat_template_kwargs cannot set {', '.join(reserved)}", "chat_template_kwargs")
        prompt = self._render(messages, tools, {**(variables or {}), "add_generation_prompt": add_generation_prompt})
        if self.drops_user_message:
            raise RequestError(f"The chat template leaves the user's message out of the prompt. {_ADVICE}", "messages")
        return prompt

    def probe(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Like `render`, but return "" if the template rejects the messages."""
        try:
            return self.render(messages, tools, variables, add_generation_prompt=add_generation_prompt)
        except RequestError:
            return ""

    def splits_at(self, marker: str) -> bool:
        """Whether the template splits message content at `marker`."""
        return f"split('{marker}'" in self.source or f'split("{marker}"' in self.source

    @cached_property
    def drops_user_message(self) -> bool:
        """Whether the prompt is the same whatever the user says, as it is for text that only looks like Jinja."""
        try:
            return self._render(_chat(user=_PROBE)) == self._render(_chat(user="Something else"))
        except RequestError:  # The template may still take other messages than these.
            return False

    @cached_property
    def supports_system(self) -> bool:
        """Whether a system message at the start reaches the prompt."""
        return _PROBE in self.probe(_chat(system=_PROBE, user="a"))

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether content must be a list of parts: some vision models' templates ignore a string."""
        (message,) = _chat(user=_PROBE)
        return _PROBE not in self._probe_as_is(message) and _PROBE in self._probe_as_is(_with_content_parts(message))

    @cached_property
    def _assistant_adapter(self) -> _Adapter:
        """The change that an assistant's message needs, if any, before the template will render its calls."""
        function = {"name": _PROBE, "arguments": {"a": 1}}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        forms: list[_Adapter] = [dict, _with_reasoning, _with_text_arguments, _with_text_arguments_only]
        return next((adapt for adapt in forms if _PROBE in self._probe_as_is(*_chat(user="a"), adapt(message))), dict)

    @cached_property
    def _reasoning_adapter(self) -> _Adapter:
        """The change that an assistant's message needs, if any, before the template will render its reasoning."""
        message = {"role": "assistant", "content": "b", "reasoning_content": _PROBE}
        for adapt in (dict, _with_thinking_field, _with_thinking_part):
            prompt = self._probe_as_is(*_chat(user="a"), adapt(message))
            # A template that does not know of parts may print their list.
            if _PROBE in prompt and "'thinking'" not in prompt and '"thinking"' not in prompt:
                return adapt
        return dict

    @cached_property
    def _empty_tools(self) -> list[Any] | None:
        """The value of `tools` when there are none: None as in transformers, or [] if the template fails on None."""
        try:
            self._execute({"messages": _chat(user="a"), "tools": None})
        except RequestError as error:
            return [] if isinstance(error.__cause__, TypeError) else None
        return None

    def _probe_as_is(self, *messages: Message) -> str:
        """Render `messages` without adapting them, or return "" if the template rejects them."""
        with suppress(RequestError):
            return self._execute({"messages": list(messages), "tools": self._empty_tools})
        return ""

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        messages = [self._assistant_adapter(item) if item["role"] == "assistant" else item for item in messages]
        if self._needs_content_parts:
            messages = list(map(_with_content_parts, messages))
        messages = [self._reasoning_adapter(item) if item.get("reasoning_content") else item for item in messages]
        return self._execute({**(variables or {}), "messages": messages, "tools": tools or self._empty_tools})

    def _execute(self, variables: Mapping[str, Any]) -> str:
        if isinstance(self._compiled, str):
            raise RequestError(self._compiled, "messages")
        try:
            deadline = {_DEADLINE: time.thread_time() + MAX_RENDER_SECONDS}
            # llama-server gives the date under two names. FireFunction's template fails without `functions`.
            dates = {"date_string": _strftime_now("%d %b %Y"), "datetime": _strftime_now("%b %d %Y")}
            defaults = {"documents": None, "functions": "", "add_generation_prompt": True, **dates}
            return _join_within_limit(self._compiled.generate({**defaults, **variables, **self._constants, **deadline}))
        except Exception as error:  # A template is a program, and can fail as any program can.
            reason = str(error).encode(errors="ignore").decode()
            kind = RequestError if isinstance(error, _LimitError) else RefusedError
            raise kind(f"The chat template refused these messages: {reason}", "messages") from error

    @cached_property
    def _compiled(self) -> jinja2.Template | str:
        """The compiled template, or an error message if it is missing or invalid."""
        if not self.source.strip():
            return f"This model has no chat template. {_ADVICE}"
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols])
        # Jinja's own `safe` makes the text that is added to its result escaped for HTML.
        environment.filters.update(tojson=tojson, safe=str, check_deadline=_check_deadline)
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = environment.parse(self.source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "check_deadline", [], [], None, None, lineno=loop.lineno)
            tree.set_environment(environment)
            return environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            return f"The chat template is broken at line {error.lineno}: {error.message} {_ADVICE}"
        except (RecursionError, SyntaxError) as error:
            return f"The chat template cannot be compiled: {error}. {_ADVICE}"


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Lets a template use a list as a stack, as Kimi K2's do. The lists that it is given are copies."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@jinja2.pass_context
def _check_deadline(context: runtime.Context, items: Any) -> Any:
    """Abort a rendering that is over its time limit.

    This filter is inserted at the start of every loop, because some templates are quadratic in the number of messages.
    """
    if time.thread_time() > context[_DEADLINE]:
        raise _LimitError(f"rendering them took more than {MAX_RENDER_SECONDS} s")
    # The loop gets a copy, because one that appends to its own list would never end.
    return items.copy() if isinstance(items, list) else items


def _join_within_limit(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > MAX_PROMPT_CHARACTERS:
            raise _LimitError(f"they render to more than {MAX_PROMPT_CHARACTERS:,} characters")
        kept.append(piece)
    return "".join(kept)


def _chat(**contents: str) -> list[Message]:
    return [{"role": role, "content": content} for role, content in contents.items()]


def _with_content_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _with_thinking_field(message: Message) -> Message:
    return {"thinking": message["reasoning_content"], **message}


def _with_thinking_part(message: Message) -> Message:
    content = message["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)
    return {**message, "content": [{"type": "thinking", "thinking": message["reasoning_content"]}, *parts]}


def _with_reasoning(message: Message) -> Message:
    return {"reasoning_content": "", **message}


def map_calls(message: Message, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """Return `message` with `convert` applied to the `function`, a name and arguments, of each of its tool calls."""
    if "tool_calls" not in message:
        return message
    calls = [{**call, "function": convert(call["function"])} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _with_text_arguments(message: Message) -> Message:
    return map_calls(message, lambda function: {**function, "arguments": tojson(function["arguments"])})


def _with_text_arguments_only(message: Message) -> Message:
    return {**_with_text_arguments(message), "content": None} if "tool_calls" in message else message


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Return `value` as JSON, as transformers' filter does. Jinja's own escapes for HTML and sorts keys."""
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
