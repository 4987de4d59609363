"""`LLM`'s calls for asyncio. Rendering and tokenizing run on a worker thread, so the event loop never waits."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Unpack

from llamasrv.api.input.processor import InputProcessor, Messages, Output, Prompts
from llamasrv.api.options import ChatOptions, CompletionOptions
from llamasrv.api.results import Result, T
from llamasrv.api.streams import AsyncStream
from llamasrv.api.tool_loop import ToolLoop
from llamasrv.engine.core import Engine


class AsyncLLM:
    """From `LLM.aio`. Each method is `LLM`'s of the same name; cancelling its task cancels the generation."""

    def __init__(self, owner: object, input_processor: InputProcessor, engine: Engine) -> None:
        self._owner = owner
        self._input_processor = input_processor
        self._engine = engine

    async def chat(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Result[T]:
        """Answer a string or OpenAI-shaped messages."""
        return await self.stream(messages, output=output, **options).wait()

    def stream(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> AsyncStream[T]:
        """As `chat`, piece by piece."""
        return AsyncStream(self._owner, self._engine, partial(self._input_processor.chat, messages, output, options))

    async def complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> Result[T]:
        """Continue text or token ids, with no chat template. With `suffix`, fill in the middle."""
        return await self.stream_complete(prompt, output=output, **options).wait()

    def stream_complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> AsyncStream[T]:
        """As `complete`, piece by piece."""
        return AsyncStream(
            self._owner, self._engine, partial(self._input_processor.completion, prompt, output, options)
        )

    async def batch(
        self, conversations: Iterable[Messages], *, output: Output[T] = None, **options: Unpack[ChatOptions]
    ) -> list[Result[T]]:
        """`chat` with each, all at once. The results are in the order of the input."""
        processors = await asyncio.to_thread(self._input_processor.batch, conversations, output, options)
        with ExitStack() as cancelling:
            streams = [cancelling.enter_context(closing(AsyncStream(self._owner, self._engine, p))) for p in processors]
            self._engine.submit(*(processor.handle for processor in processors))
            return [await stream.wait() for stream in streams]

    async def run_tools(self, messages: Messages, *, max_rounds: int = 8, **options: Unpack[ChatOptions]) -> Result:
        """Chat with function calling until the model answers. Tools may be async; others run on a worker thread."""
        loop = ToolLoop(messages, max_rounds, options)
        while calls := loop.calls(result := await self.chat(loop.messages, **loop.options)):
            for call in calls:
                value = await asyncio.to_thread(loop.call, call)
                loop.answer(call, await value if inspect.isawaitable(value) else value)
        return result

    async def prompt_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """Return the prompt that `chat` would run."""
        return await asyncio.to_thread(self._input_processor.prompt_tokens, messages, options)
