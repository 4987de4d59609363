"""Chat templates and grammars for a token loop of the caller's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamasrv import chat, native
from llamasrv.api.input.processor import Messages, Output, as_messages, read_output
from llamasrv.api.input.templates import chat_format_for, read_template
from llamasrv.api.options import Tool
from llamasrv.errors import RequestError


class ChatTemplate:
    """A model's chat template. `template` is Jinja, or its file, to use instead."""

    def __init__(self, model: native.Model, template: str | None = None) -> None:
        self._format = chat_format_for(model, read_template(template))

    def encode(
        self,
        messages: Messages,
        *,
        tools: Sequence[Tool] = (),
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Return the prompt that asks for the assistant's next message. Text in `messages` never becomes a marker."""
        options = chat.PromptOptions(
            tools=[chat.function_tool(tool).definition if callable(tool) else tool for tool in tools],
            reasoning_effort=reasoning_effort,
            chat_template_kwargs=chat_template_kwargs,
        )
        prompt = self._format.prepare(as_messages(messages), options)
        if prompt.images:
            raise RequestError("The low-level API takes only text. Use LLM for images.", prompt.images[0][1].place)
        return prompt.tokens


class Grammar:
    """Keeps one sequence to a form. `output` is what `LLM.chat` takes: a type, a JSON Schema, a `Regex` and so on."""

    def __init__(self, model: native.Model, output: Output[Any]) -> None:
        output_format, _ = read_output(output)
        if output_format is None:
            raise RequestError("A Grammar needs an output to keep to.", "output")
        self._vocab = model.vocab
        self._new_state = chat_format_for(model, None).constrain(output_format)
        self.reset()

    @property
    def finished(self) -> bool:
        """Whether nothing can follow but a token that ends the generation."""
        return self._has_ended or self._state.finished()

    def mask(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a copy of a row of logits in which each token that may not come next is -inf."""
        masked = np.array(logits, np.float32)
        if masked.shape != (self._vocab.size,):
            raise RequestError(f"Expected a row of {self._vocab.size} logits, not shape {masked.shape}.", "logits")
        if self.finished:
            masked[np.isin(np.arange(masked.size), list(self._vocab.eog), invert=True)] = -np.inf
        else:
            self._state.mask(masked, 0)
        return masked

    def accept(self, token: int) -> None:
        """Advance past a token. One that may not come next raises, and changes nothing."""
        [token] = self._vocab.check([token])
        if not (token in self._vocab.eog if self.finished else self._state.allowed([token])):
            raise RequestError(f"The grammar does not allow token {token} here. Sample from `mask(logits)`.", "token")
        if token in self._vocab.eog:
            self._has_ended = True
        else:
            self._state.accept(token)

    def reset(self) -> None:
        """Start again, for another reply. It is much quicker than making another `Grammar`."""
        self._state, self._has_ended = self._new_state(), False

    def fork(self) -> Grammar:
        """Return a grammar at the same point of the reply, which goes on by itself. Copying gives one too."""
        other = object.__new__(Grammar)
        vars(other).update(vars(self), _state=self._state.fork())
        return other

    def __copy__(self) -> Grammar:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Grammar:
        return self.fork()
