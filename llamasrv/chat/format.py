"""One model's way of chatting: messages become a prompt, a constraint and a parser for the reply."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llamasrv import native
from llamasrv.chat.messages import fit_system, read_messages
from llamasrv.chat.options import ChatOptions, Output
from llamasrv.chat.parser import Parser
from llamasrv.chat.template import Template
from llamasrv.chat.tokenizer import PromptTokenizer
from llamasrv.engine.constraint import Constraint
from llamasrv.errors import RequestError


@dataclass(frozen=True)
class Turn:
    """All that is needed to generate and read the assistant's next turn."""

    tokens: list[int]
    constraint: Callable[[], Constraint] | None
    visible: frozenset[int]
    parser: Callable[[], Parser]


class ChatFormat:
    """A vocabulary and a chat template. Threads may share one."""

    def __init__(self, vocab: native.Vocab, template: str | None) -> None:
        self._vocab = vocab
        bos, eos = ("" if token is None else vocab.text(token) for token in (vocab.bos, vocab.eos))
        self._template = Template(template, bos, eos)

    def warm(self) -> None:
        """Do now what the first requests would otherwise wait for."""
        _ = self._template.takes_system, self._tokenizer

    def prepare(self, messages: Sequence[Mapping[str, Any]], options: ChatOptions) -> Turn:
        """Check, render and tokenize OpenAI-shaped `messages`."""
        if options.tools or options.output or options.reasoning_effort or options.reasoning_budget is not None:
            raise RequestError("Tools, structured output and reasoning are not supported yet")
        chat = self._tokenizer.shield(fit_system(read_messages(messages), self._template), "messages")
        variables = self._tokenizer.shield(options.chat_template_kwargs, "chat_template_kwargs")
        return Turn(self._tokenizer.encode(self._template.render(chat, (), variables)), None, frozenset(), Parser)

    def constrain(self, output: Output) -> Callable[[], Constraint]:
        """The constraint for a plain completion."""
        raise RequestError("Structured output is not supported yet")

    @cached_property
    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self._vocab, self._template.source)
