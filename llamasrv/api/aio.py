"""`LLM`'s calls for asyncio. Rendering and tokenizing run on a worker thread, so the event loop never waits."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Iterable, Sequence
from functools import partial
from typing import Literal, Unpack, cast, overload

from llamasrv.api.batches import BatchRun, Finished, ItemError, in_order
from llamasrv.api.input.processor import Messages, Output, Prompts
from llamasrv.api.options import ChatOptions, CompletionOptions, ScoreOptions
from llamasrv.api.results import Result, Score, T, ToolRunResult
from llamasrv.api.runtime import Runtime
from llamasrv.api.scoring import Scoring
from llamasrv.api.streams import AsyncStream
from llamasrv.api.tool_loop import ToolLoop


class AsyncLLM:
    """From `LLM.aio`. Each method is `LLM`'s of the same name; cancelling its task cancels the generation."""

    def __init__(self, owner: object, runtime: Runtime) -> None:
        self._owner = owner
        self._runtime = runtime

    async def chat(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Result[T]:
        """Answer a string or OpenAI-shaped messages."""
        return await self.stream(messages, output=output, **options).wait()

    def stream(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> AsyncStream[T]:
        """As `chat`, piece by piece."""
        prepare = partial(self._runtime.input_processor.chat, messages, output, options)
        return AsyncStream(self._owner, self._runtime.engine, prepare)

    async def complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> Result[T]:
        """Continue text or token ids, with no chat template. With `suffix`, fill in the middle."""
        return await self.stream_complete(prompt, output=output, **options).wait()

    def stream_complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> AsyncStream[T]:
        """As `complete`, piece by piece."""
        prepare = partial(self._runtime.input_processor.completion, prompt, output, options)
        return AsyncStream(self._owner, self._runtime.engine, prepare)

    @overload
    async def batch(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        return_exceptions: Literal[False] = False,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result[T]]: ...

    @overload
    async def batch(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        return_exceptions: bool,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result[T] | ItemError]: ...

    async def batch(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        return_exceptions: bool = False,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result[T]] | list[Result[T] | ItemError]:
        """`chat` with each, all at once. The results are in the order of the input."""
        run = BatchRun(
            self._owner, self._runtime, conversations, output, options, progress=progress, raises=not return_exceptions
        )
        return in_order([finished async for finished in run.results_async()])

    def as_completed(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        progress: bool = False,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Finished[T], None]:
        """As `batch`, but yield each item's index and its result or error as it ends."""
        run = BatchRun(self._owner, self._runtime, conversations, output, options, progress=progress, is_lazy=True)
        return run.results_async()

    async def run_tools(
        self, messages: Messages, *, max_rounds: int = 8, **options: Unpack[ChatOptions]
    ) -> ToolRunResult:
        """Chat with function calling until the model answers. Tools may be async; others run on a worker thread."""
        loop = ToolLoop(messages, max_rounds, options)
        while calls := loop.calls(result := await self.chat(loop.messages, **loop.options)):
            for call in calls:
                value = await asyncio.to_thread(loop.call, call)
                loop.answer(call, await value if inspect.isawaitable(value) else value)
        return loop.finish(result)

    @overload
    async def score(  # type: ignore[overload-overlap]
        self, prompt: Messages, continuations: Sequence[str], **options: Unpack[ScoreOptions]
    ) -> list[Score]: ...

    @overload
    async def score(
        self, prompt: Sequence[Messages], continuations: Sequence[str], **options: Unpack[ScoreOptions]
    ) -> list[list[Score]]: ...

    async def score(
        self, prompt: Messages | Sequence[Messages], continuations: Sequence[str], **options: Unpack[ScoreOptions]
    ) -> list[Score] | list[list[Score]]:
        """Return how likely each continuation is after a prompt, or after each of several."""
        return cast(list[Score], await Scoring(self._owner, self._runtime, prompt, continuations, options).run_async())

    async def prompt_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """Return the prompt that `chat` would run."""
        return await asyncio.to_thread(self._runtime.input_processor.prompt_tokens, messages, options)
