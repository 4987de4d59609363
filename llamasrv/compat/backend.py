"""The `LLM` behind a `Llama`, which samples as llama-cpp-python does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, cast

from llamasrv import LLM, Stream
from llamasrv.api.input.callbacks import Callbacks
from llamasrv.api.options import ChatOptions, CompletionOptions
from llamasrv.api.output.openai_format import Json
from llamasrv.api.output.processor import OutputProcessor
from llamasrv.engine.request import Request
from llamasrv.native.sampling.sampler import BatchSampler

_PENALTIES = {"repeat_penalty", "frequency_penalty", "presence_penalty"}


class Backend(LLM):
    """Adds the caller's callbacks to each request, keeps penalties off its prompt, and remembers its tokens."""

    _latest: OutputProcessor[Any] | None = None

    def callbacks(self, logits_processor: object = None, stopping_criteria: object = None) -> Callbacks:
        """Validate a call's functions. Raises if one of this model's own callbacks is making the call."""
        return Callbacks(self.runtime.engine, logits_processor, stopping_criteria)

    def start_completion(self, prompt: str | Sequence[int], options: Json, callbacks: Callbacks) -> Stream:
        output = options.pop("output", None)
        processor = self.runtime.input_processor.completion(prompt, output, cast(CompletionOptions, options))
        return self._submit(processor, options, callbacks)

    def start_chat(self, messages: Sequence[Mapping[str, Any]], options: Json, callbacks: Callbacks) -> Stream:
        output = options.pop("output", None)
        processor = self.runtime.input_processor.chat(messages, output, cast(ChatOptions, options))
        return self._submit(processor, options, callbacks)

    def computed_tokens(self) -> list[int]:
        """Return the latest call's prompt and reply, less the last token sampled, up to any image."""
        if not (latest := self._latest):
            return []
        tokens = [*latest.handle.sequences[0].request.prompt.tokens, *latest.result().tokens[:-1]]
        return list(takewhile(lambda token: token >= 0, tokens))

    def forget(self) -> None:
        self._latest = None

    def _submit(self, processor: OutputProcessor[Any], options: Json, callbacks: Callbacks) -> Stream:
        if callbacks or _PENALTIES & options.keys():
            prepared = processor.handle.sequences
            processor.handle = self.runtime.engine.prepare([self._adapt(each.request, callbacks) for each in prepared])
            # The output processor has noted the ids, by which the profiler finds a reply's steps.
            for old, new in zip(prepared, processor.handle.sequences, strict=True):
                new.id = old.id
        self._latest = processor
        return self._start(processor)

    def _adapt(self, request: Request, callbacks: Callbacks) -> Request:
        sampler = _ReplySampler(request.sampler, len(request.prompt.tokens))
        return callbacks.attach(replace(request, sampler=sampler), self.model.vocab.eog)


class _ReplySampler(BatchSampler):
    """A copy of a sampler whose penalties see only the reply."""

    def __init__(self, sampler: BatchSampler, prompt_length: int) -> None:
        vars(self).update(vars(sampler))
        self._prompt_length = prompt_length
        self._create_chain()

    def accept_prompt(self, tokens: Sequence[int]) -> None:
        super().accept_prompt(tokens[self._prompt_length :])
