"""Renders a Jinja chat template in a sandbox, with what transformers gives it."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox

from llamasrv.errors import RequestError

Message = dict[str, Any]

MAX_RENDER_SECONDS = 5
MAX_PROMPT_CHARACTERS = 64 << 20

# No template can spell this name.
_DEADLINE = "the deadline"
_PROBE = "a-text-to-look-for"
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})
_FIX = "Give another as the chat template, or use completions, which need none."


class Template:
    """One template, compiled on first use, and what it turns out to be able to render."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.source = (source or "").removeprefix("\ufeff")
        self._constants = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt that asks for the assistant's next turn."""
        if taken := sorted(_RESERVED.intersection(variables or ())):
            raise RequestError(f"chat_template_kwargs cannot set {', '.join(taken)}", "chat_template_kwargs")
        if self._needs_parts:
            messages = list(map(_in_parts, messages))
        return self._run({**(variables or {}), "messages": messages, "tools": tools or self._no_tools})

    def probe(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt, or nothing if the template refuses."""
        try:
            return self.render(messages, tools, variables)
        except RequestError:
            return ""

    def splits_at(self, marker: str) -> bool:
        """Whether the template takes messages apart at `marker`."""
        return f"split('{marker}'" in self.source or f'split("{marker}"' in self.source

    @cached_property
    def takes_system(self) -> bool:
        """Whether a system message at the start reaches the prompt."""
        return _PROBE in self.probe(_chat(system=_PROBE, user="a"))

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether a system message elsewhere reaches the prompt, beside the first."""
        chat = _chat(system=_PROBE + "1", user="a", assistant="b") + _chat(system=_PROBE + "2", user="c")
        prompt = self.probe(chat)
        return _PROBE + "1" in prompt and _PROBE + "2" in prompt

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models that see loop over a message's parts, and make nothing of a string."""

        def shows(message: Message) -> bool:
            with suppress(RequestError):
                return _PROBE in self._run({"messages": [message], "tools": self._no_tools})
            return False

        (message,) = _chat(user=_PROBE)
        return not shows(message) and shows(_in_parts(message))

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """None, as in transformers, unless the template is one made for tools, which loops over them regardless."""
        try:
            self._run({"messages": _chat(user="a"), "tools": None})
        except RequestError as error:
            return [] if isinstance(error.__cause__, TypeError) else None
        return None

    def _run(self, variables: Mapping[str, Any]) -> str:
        if isinstance(self._compiled, str):
            raise RequestError(self._compiled, "messages")
        try:
            deadline = {_DEADLINE: time.thread_time() + MAX_RENDER_SECONDS}
            return _joined(self._compiled.generate({"documents": None, **variables, **self._constants, **deadline}))
        except Exception as error:  # A template is a program, and can fail as any program can.
            reason = str(error).encode(errors="ignore").decode()
            raise RequestError(f"The chat template refused these messages: {reason}", "messages") from error

    @cached_property
    def _compiled(self) -> jinja2.Template | str:
        """The template, or why there is none."""
        if not self.source.strip():
            return f"This model has no chat template. {_FIX}"
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        environment.filters.update(tojson=_tojson, in_time=_in_time)
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = environment.parse(self.source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "in_time", [], [], None, None, lineno=loop.lineno)
            tree.set_environment(environment)
            return environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            return f"The chat template is broken at line {error.lineno}: {error.message} {_FIX}"
        except (RecursionError, SyntaxError) as error:
            return f"The chat template cannot be compiled: {error}. {_FIX}"


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@jinja2.pass_context
def _in_time(context: runtime.Context, items: Any) -> Any:
    """Runs as each loop starts. Some templates loop over all messages for each message."""
    if time.thread_time() > context[_DEADLINE]:
        raise jinja2.TemplateError(f"rendering them took more than {MAX_RENDER_SECONDS} s")
    return items


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > MAX_PROMPT_CHARACTERS:
            raise jinja2.TemplateError(f"they render to more than {MAX_PROMPT_CHARACTERS:,} characters")
        kept.append(piece)
    return "".join(kept)


def _chat(**contents: str) -> list[Message]:
    return [{"role": role, "content": content} for role, content in contents.items()]


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes for HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
