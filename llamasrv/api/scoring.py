"""`score`: how likely a model finds each of some continuations. They share the computing of their prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from llamasrv.api.input.processor import Messages
from llamasrv.api.options import ScoreOptions
from llamasrv.api.results import Result, Score
from llamasrv.api.runtime import Runtime
from llamasrv.api.streams import AsyncStream, Stream
from llamasrv.errors import RequestError

# Prompts run this many at a time, which bounds the memory of a long list. Its common prefix stays cached.
WINDOW = 256


class Scoring:
    """One call. `prompts` is a text or a conversation, or a list of those."""

    def __init__(
        self, owner: object, runtime: Runtime, prompts: Any, continuations: Sequence[str], options: ScoreOptions
    ) -> None:
        if not isinstance(prompts, Sequence):
            raise RequestError("score takes text, a list of messages, or a list of either.", "prompt")
        self._owner, self._runtime = owner, runtime
        self._is_one = isinstance(prompts, str) or (bool(prompts) and isinstance(prompts[0], Mapping))
        listed = cast(Sequence[Messages], [prompts] if self._is_one else prompts)
        prepare = runtime.input_processor.scoring
        calls = [partial(prepare, prompt, continuations, options) for prompt in listed]
        self._windows = [calls[start : start + WINDOW] for start in range(0, len(calls), WINDOW)]

    def run(self) -> Any:
        scores: list[list[Score]] = []
        for window in self._windows:
            with ExitStack() as stack:
                streams = [stack.enter_context(Stream(self._owner, prepare())) for prepare in window]
                self._runtime.engine.submit(*(stream.processor.handle for stream in streams))
                scores += [_scores(stream.result) for stream in streams]
        return scores[0] if self._is_one else scores

    async def run_async(self) -> Any:
        scores: list[list[Score]] = []
        for window in self._windows:
            streams = [AsyncStream(self._owner, self._runtime.engine, prepare) for prepare in window]
            with ExitStack() as stack:
                for stream in streams:
                    stack.callback((await stream).close)
                scores += [_scores(await stream.wait()) for stream in streams]
        return scores[0] if self._is_one else scores


def _scores(result: Result) -> list[Score]:
    # Nothing predicts the first token of a text, in a model that has no token to begin with.
    scored = [[entry for entry in choice.logprobs if entry.logprob is not None] for choice in result.choices]
    return [Score(sum(entry.logprob or 0 for entry in entries), entries) for entries in scored]
