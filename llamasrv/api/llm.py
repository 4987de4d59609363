"""`LLM`: the high-level API for generating text."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, Unpack

from llamasrv import native
from llamasrv._options import checked
from llamasrv.api import fitting, loading
from llamasrv.api.aio import AsyncLLM
from llamasrv.api.defaults import usable_defaults
from llamasrv.api.input.adapters import Adapters
from llamasrv.api.input.processor import InputProcessor, Messages, Output, Prompts
from llamasrv.api.input.vision import Vision
from llamasrv.api.options import ChatOptions, CompletionOptions, LLMOptions
from llamasrv.api.output_processor import OutputProcessor
from llamasrv.api.results import Result, T
from llamasrv.api.streams import Stream
from llamasrv.api.tool_loop import ToolLoop
from llamasrv.chat import ChatFormat
from llamasrv.engine.core import Engine
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native.runtime.handles import Closing

# The engine times its first forward passes, so it waits up to this long for the chat template's warm-up to finish.
MAX_WARM_UP_SECONDS = 0.3


class LLM(Closing):
    """A model and the engine that runs it. Threads and event loops may share one: their calls are batched together.

    `model` is a GGUF file, a folder, or a Hub repository with an optional `:Q4_K_M`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Unpack[LLMOptions]) -> None:
        self.name = os.fspath(model)
        options = checked(LLMOptions, options)
        template = loading.read_template(options["chat_template"])
        loaded = fitting.load_within_memory(options, partial(_load, model, template))
        self.options = loaded.options
        """The options in force, with those that depend on the machine filled in."""
        self.model = loaded.model
        self.n_ctx = loaded.engine.limits.max_model_len
        """The most tokens in one request. The KV cache, of `options["n_ctx"]` tokens, may be larger."""
        self._engine, self._input_processor = loaded.engine, loaded.input_processor
        self._close = weakref.finalize(self, _close, loaded.warm_up, self._engine, self.model)

    @property
    def aio(self) -> AsyncLLM:
        """The same calls, for `await`, on the same engine."""
        return AsyncLLM(self, self._input_processor, self._engine)

    def chat(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Result[T]:
        """Answer a string or OpenAI-shaped messages. With `output`, the reply takes that form and has `.parsed`."""
        return self.stream(messages, output=output, **options).result

    def stream(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Stream[T]:
        """As `chat`, piece by piece."""
        return self._start([self._input_processor.chat(messages, output, options)])[0]

    def complete(self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]) -> Result[T]:
        """Continue text or token ids, with no chat template. A list of prompts gives `n` choices for each.

        With `suffix`, the model fills in what goes between the prompt and that text.
        """
        return self.stream_complete(prompt, output=output, **options).result

    def stream_complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> Stream[T]:
        """As `complete`, piece by piece."""
        return self._start([self._input_processor.completion(prompt, output, options)])[0]

    def batch(
        self, conversations: Iterable[Messages], *, output: Output[T] = None, **options: Unpack[ChatOptions]
    ) -> list[Result[T]]:
        """`chat` with each, all at once. The results are in the order of the input."""
        with ExitStack() as cancelling:
            streams = self._start(self._input_processor.batch(conversations, output, options))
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

        Negative ids are placeholders for images.
        """
        return self._input_processor.prompt_tokens(messages, options)

    def close(self) -> None:
        """End running calls with `ClosedError`, and free the model. Closing twice is harmless."""
        self._close()

    def _start(self, processors: Sequence[OutputProcessor[T]]) -> list[Stream[T]]:
        streams = [Stream(self, processor) for processor in processors]
        self._engine.submit(*(processor.handle for processor in processors))
        return streams


def engine_of(llm: LLM) -> Engine:
    """Return the engine of an `LLM`, for the server and the profiler. It is no part of the public API."""
    return llm._engine  # noqa: SLF001


def chat_format_of(llm: LLM) -> ChatFormat:
    """Return the chat format of an `LLM`, for the server. It is no part of the public API."""
    return llm._input_processor.format  # noqa: SLF001


class _Loaded(NamedTuple):
    options: LLMOptions
    model: native.Model
    engine: Engine
    input_processor: InputProcessor
    warm_up: threading.Thread


def _load(name: str | os.PathLike[str], template: str | None, options: LLMOptions, usable: float) -> _Loaded:
    """Load a model and start its engine, counting on the share `usable` of the GPUs' free memory."""
    model = loading.load_model(name, options, usable)
    tool_template = None if template else model.metadata.get("tokenizer.chat_template.tool_use")
    chat_format = ChatFormat(model.vocab, template or model.chat_template, tool_template, options["tool_format"])
    # It overlaps the allocation of the KV cache, which needs neither the GIL nor a second core.
    warm_up = threading.Thread(target=_warm_up_template, args=[chat_format], name="llamasrv-warm-up", daemon=True)
    warm_up.start()
    try:
        defaults = options["defaults"] = usable_defaults(options["defaults"], chat_format, os.fspath(name))
        # Before the engine, which fits its KV cache into the memory that is left.
        adapters = Adapters(model, options["lora"])
        projector = loading.load_projector(name, model, options)
        engine = loading.start_engine(model, options, chat_format, usable, partial(warm_up.join, MAX_WARM_UP_SECONDS))
    except BaseException:
        # The thread holds the weights, whose memory a smaller plan is about to need.
        warm_up.join()
        model.close()
        raise
    sizes = {"n_ctx": engine.limits.max_model_len, "n_batch": engine.limits.n_batch}
    vision = Vision(projector, options["image_hosts"], **sizes) if projector else None
    return _Loaded(
        options, model, engine, InputProcessor(model, chat_format, engine, adapters, vision, defaults), warm_up
    )


def _warm_up_template(chat_format: ChatFormat) -> None:
    # Whatever is wrong will be raised by the first request that it concerns.
    with suppress(LlamasrvError):
        chat_format.warm()


def _close(warm_up: threading.Thread, engine: Engine, model: native.Model) -> None:
    if warm_up is not threading.current_thread():
        warm_up.join()
    engine.close()
    model.close()
