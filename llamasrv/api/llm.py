"""The high-level API."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Unpack

from llamasrv import native
from llamasrv.api import loading
from llamasrv.api.adapters import Adapters
from llamasrv.api.aio import AsyncLLM
from llamasrv.api.options import ChatOptions, CompletionOptions, LLMOptions
from llamasrv.api.preparing import Messages, Output, Preparer, Prompts
from llamasrv.api.reading import Reading
from llamasrv.api.results import Result, T
from llamasrv.api.streams import Stream
from llamasrv.api.tool_loop import ToolLoop
from llamasrv.api.vision import Vision
from llamasrv.chat import ChatFormat
from llamasrv.engine.worker import Engine
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native._options import checked
from llamasrv.native._owner import Closing

# The engine times its first passes, so it waits this long for the warm-up to leave it the cores.
WARMING_SECONDS = 0.3


class LLM(Closing):
    """A model and the engine that runs it. Threads and event loops may share one: their calls are batched together.

    `model` is a GGUF file, a folder, or a Hub repository with an optional `:Q4_K_M`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Unpack[LLMOptions]) -> None:
        self.name = os.fspath(model)
        self.options = checked(LLMOptions, options)
        """The options in force, with those that depend on the machine filled in."""
        template = loading.read_template(self.options["chat_template"])
        self.model = loading.load_model(model, self.options)
        chat_format = ChatFormat(self.model.vocab, template or self.model.chat_template)
        # Beside the allocation of the KV cache, which needs neither the GIL nor a second core.
        warming = threading.Thread(target=_warm, args=[chat_format], name="llamasrv-warm-up", daemon=True)
        warming.start()
        try:
            # Before the engine, which fits its KV cache into the memory that is left.
            adapters = Adapters(self.model, self.options["lora"])
            projector = loading.load_projector(model, self.model, self.options)
            self._engine = loading.start_engine(self.model, self.options, partial(warming.join, WARMING_SECONDS))
        except BaseException:
            self.model.close()
            raise
        self.n_ctx = self._engine.stepper.scheduler.pool.capacity
        hosts, n_batch = self.options["image_hosts"], self._engine.stepper.scheduler.n_batch
        vision = Vision(projector, hosts, n_ctx=self.n_ctx, n_batch=n_batch) if projector else None
        self._preparer = Preparer(self.model, chat_format, self._engine, adapters, vision)
        self._close = weakref.finalize(self, _close, warming, self._engine, self.model)

    @property
    def aio(self) -> AsyncLLM:
        """The same calls, for `await`, on the same engine."""
        return AsyncLLM(self, self._preparer, self._engine)

    def chat(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Result[T]:
        """Answer a string or OpenAI-shaped messages. With `output`, the reply takes that form and has `.parsed`."""
        return self.stream(messages, output=output, **options).result

    def stream(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Stream[T]:
        """As `chat`, piece by piece."""
        return self._start([self._preparer.chat(messages, output, options)])[0]

    def complete(self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]) -> Result[T]:
        """Continue text or token ids, with no chat template. A list of prompts gives `n` choices for each."""
        return self.stream_complete(prompt, output=output, **options).result

    def stream_complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> Stream[T]:
        """As `complete`, piece by piece."""
        return self._start([self._preparer.completion(prompt, output, options)])[0]

    def batch(
        self, conversations: Iterable[Messages], *, output: Output[T] = None, **options: Unpack[ChatOptions]
    ) -> list[Result[T]]:
        """`chat` with each, all at once. The results are in the order of the input."""
        with ExitStack() as cancelling:
            streams = self._start(self._preparer.batch(conversations, output, options))
            return [stream.result for stream in list(map(cancelling.enter_context, streams))]

    def run_tools(self, messages: Messages, *, max_rounds: int = 8, **options: Unpack[ChatOptions]) -> Result:
        """Chat, calling the functions in `tools` for the model, until it answers. After `max_rounds` it has to."""
        loop = ToolLoop(messages, max_rounds, options)
        if any(map(inspect.iscoroutinefunction, options["tools"])):
            raise RequestError("Async tools need `await llm.aio.run_tools(...)`.", "tools")
        while calls := loop.calls(result := self.chat(loop.messages, **loop.options)):
            for call in calls:
                loop.answer(call, loop.call(call))
        return result

    def prompt_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """The prompt that `chat` would run, to count or to inspect. It may be longer than the context.

        Negative ids stand for the cells of images.
        """
        return self._preparer.prompt_tokens(messages, options)

    def close(self) -> None:
        """End running calls with `ClosedError`, and free the model. Closing twice is harmless."""
        self._close()

    def _start(self, readings: Sequence[Reading[T]]) -> list[Stream[T]]:
        streams = [Stream(self, reading) for reading in readings]
        self._engine.submit(*(reading.ticket for reading in readings))
        return streams


def _warm(chat_format: ChatFormat) -> None:
    # Whatever is wrong will be raised by the first request that it concerns.
    with suppress(LlamasrvError):
        chat_format.warm()


def _close(warming: threading.Thread, engine: Engine, model: native.Model) -> None:
    if warming is not threading.current_thread():
        warming.join()
    engine.close()
    model.close()
