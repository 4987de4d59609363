"""`LLM`'s calls for asyncio. Rendering and tokenizing run on a worker thread, so the event loop never waits."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Unpack

from llamasrv.api.options import ChatOptions, CompletionOptions
from llamasrv.api.preparing import Messages, Output, Preparer, Prompts
from llamasrv.api.results import Result, T
from llamasrv.api.streams import AsyncStream
from llamasrv.api.tool_loop import ToolLoop
from llamasrv.engine.worker import Engine


class AsyncLLM:
    """From `LLM.aio`. Each method is `LLM`'s of the same name; cancelling its task cancels the generation."""

    def __init__(self, owner: object, preparer: Preparer, engine: Engine) -> None:
        self._owner = owner
        self._preparer = preparer
        self._engine = engine

    async def chat(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Result[T]:
        return await self.stream(messages, output=output, **options).wait()

    def stream(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> AsyncStream[T]:
        return AsyncStream(self._owner, self._engine, partial(self._preparer.chat, messages, output, options))

    async def complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> Result[T]:
        return await self.stream_complete(prompt, output=output, **options).wait()

    def stream_complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> AsyncStream[T]:
        return AsyncStream(self._owner, self._engine, partial(self._preparer.completion, prompt, output, options))

    async def batch(
        self, conversations: Iterable[Messages], *, output: Output[T] = None, **options: Unpack[ChatOptions]
    ) -> list[Result[T]]:
        readings = await asyncio.to_thread(self._preparer.batch, conversations, output, options)
        with ExitStack() as cancelling:
            streams = [cancelling.enter_context(closing(AsyncStream(self._owner, self._engine, r))) for r in readings]
            self._engine.submit(*(reading.ticket for reading in readings))
            return [await stream.wait() for stream in streams]

    async def run_tools(self, messages: Messages, *, max_rounds: int = 8, **options: Unpack[ChatOptions]) -> Result:
        """Tools may be async here. The others run on a worker thread."""
        loop = ToolLoop(messages, max_rounds, options)
        while calls := loop.calls(result := await self.chat(loop.messages, **loop.options)):
            for call in calls:
                value = await asyncio.to_thread(loop.call, call)
                loop.answer(call, await value if inspect.isawaitable(value) else value)
        return result

    async def prompt_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        return await asyncio.to_thread(self._preparer.prompt_tokens, messages, options)
