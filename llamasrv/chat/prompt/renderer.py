"""Renders a conversation with its tools and documents, so that all of them reach the prompt under any template."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from llamasrv.chat.prompt import documents
from llamasrv.chat.prompt.definitions import DefinitionAdapter
from llamasrv.chat.prompt.history import HistoryAdapter
from llamasrv.chat.prompt.messages import add_instructions
from llamasrv.chat.prompt.roles import RoleAdapter, as_plain_turns
from llamasrv.chat.prompt.template import Message, RefusedError, Template
from llamasrv.chat.prompt.tokenizer import PromptTokenizer
from llamasrv.chat.reasoning import ReasoningFormat
from llamasrv.chat.tools import ToolFormat, Toolset, renders_tools
from llamasrv.chat.tools.derive import PROBE_TOOLS
from llamasrv.chat.tools.generic import results_as_text
from llamasrv.errors import RequestError

# Templates trim texts and write them as JSON, which leaves such a stretch as it is.
_SAMPLE = re.compile(r"\w[\w ]{0,40}\w")
# Each search for a text that is missing reads the whole prompt.
_MAX_COUNTED = 20


class Renderer:
    """One template, and the adapters that fit a request to it. Thread-safe."""

    def __init__(
        self, template: Template, tokenizer: PromptTokenizer, reasoning: ReasoningFormat | None, tool_format: ToolFormat
    ) -> None:
        self._template = template
        self._escape = tokenizer.escape
        self._reasoning = reasoning
        self._tool_format = tool_format
        self._roles = RoleAdapter(template)
        self._definitions = DefinitionAdapter(template)
        self._history = HistoryAdapter(self._probe_history)

    def render(
        self,
        chat: list[Message],
        tools: Toolset | None,
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Render the prompt, with special tokens in the caller's text escaped."""
        if self._reasoning and self._template.splits_at(self._reasoning.end):
            chat = list(map(self._reasoning.split_content, chat))
        # The text added from here on is our own, or is escaped where it is added.
        chat = self._escape(tools.with_aliases(chat) if tools else chat, "messages")
        variables = self._escape(variables, "chat_template_kwargs")
        chat, definitions = self._place_tools(chat, tools)
        chat, variables = self._place_documents(chat, variables)

        def render(messages: list[Message]) -> str:
            return self._template.render(messages, definitions, variables, add_generation_prompt=add_generation_prompt)

        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in chat)
        fitted = self._tool_format.format_history(self._history.adapt(chat)) if has_calls else chat
        # No probe foresees every demand, but every template takes the user's and the assistant's texts by turns.
        try:
            prompt = render(self._roles.adapt(fitted))
        except RefusedError:
            with suppress(RequestError):
                return render(self._as_plain_turns(chat))
            raise
        if n_missing := _count_missing(chat, prompt):
            with suppress(RequestError):
                plain = render(self._as_plain_turns(chat))
                return plain if _count_missing(chat, plain) < n_missing else prompt
        return prompt

    def _as_plain_turns(self, chat: list[Message]) -> list[Message]:
        return as_plain_turns(results_as_text(list(map(self._tool_format.calls_as_text, chat))))

    def _place_tools(self, chat: list[Message], tools: Toolset | None) -> tuple[list[Message], list[dict[str, Any]]]:
        """Return the chat, and the definitions for the template. Those that it cannot render join the system prompt."""
        if not tools:
            return chat, []
        definitions = [tool.definition for tool in tools.offered]
        if self._renders_tools and (adapted := self._definitions.adapt(definitions)):
            return chat, self._escape(adapted, "tools")
        instructions = self._tool_format.instructions(self._escape(definitions, "tools"))
        return add_instructions(chat, instructions), []

    def _place_documents(self, chat: list[Message], variables: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        if not (given := variables.get("documents")):
            return chat, variables
        if (adapted := documents.for_template(self._template, given)) is None:
            chat = add_instructions(chat, documents.as_instructions(given))
        return chat, {**variables, "documents": adapted}

    def _probe_history(self, chat: list[Message]) -> str:
        tools = PROBE_TOOLS if self._renders_tools else ()
        return self._template.probe(self._roles.adapt(self._tool_format.format_history(chat)), tools)

    @cached_property
    def _renders_tools(self) -> bool:
        return renders_tools(self._template, self._tool_format)


def _count_missing(chat: list[Message], prompt: str) -> int:
    """Return how many of the chat's texts and calls are not in the prompt, judging by the start of each."""
    n_missing = position = 0
    for message in chat:
        for text in (message["content"], *(call["function"]["name"] for call in message.get("tool_calls", ()))):
            if not (sample := _SAMPLE.search(text)):
                continue
            if (found := prompt.find(sample[0], position)) < 0 and (found := prompt.rfind(sample[0])) < 0:
                n_missing += 1
                if n_missing == _MAX_COUNTED:
                    return n_missing
            position = found if found >= 0 else position
    return n_missing
