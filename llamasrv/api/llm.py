"""`LLM`: the high-level API for generating text."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Literal, Unpack, cast, overload

from llamasrv.api import tracing
from llamasrv.api.aio import AsyncLLM
from llamasrv.api.batches import BatchRun, Finished, ItemError, in_order
from llamasrv.api.input.manifests import with_manifest
from llamasrv.api.input.processor import Messages, Output, Prompts
from llamasrv.api.input.templates import read_template
from llamasrv.api.options import ChatOptions, CompletionOptions, LLMKeywords, ScoreOptions, llm_options
from llamasrv.api.output.processor import OutputProcessor
from llamasrv.api.results import Result, Score, T, ToolRunResult
from llamasrv.api.runtime import Runtime
from llamasrv.api.scoring import Scoring
from llamasrv.api.streams import Stream
from llamasrv.api.tool_loop import ToolLoop
from llamasrv.errors import RequestError
from llamasrv.loading import build
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native.runtime.handles import Closing


class LLM(Closing):
    """A model and the engine that runs it. Threads and event loops may share one: their calls are batched together.

    `model` is a GGUF file, a folder, a Hub repository with an optional `:Q4_K_M`, or a model that Ollama or LM Studio
    has. Sampling options, `max_tokens` and `system` set the defaults of its calls.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Unpack[LLMKeywords]) -> None:
        self.name = os.fspath(model)
        start, settings = perf_counter(), with_manifest(model, llm_options(options))
        template = read_template(settings["chat_template"])
        files = build.find_generator(model, settings)
        self.runtime = runtime = build.within_memory(files, settings, partial(Runtime, self.name, settings, template))
        self.options = runtime.options
        """The options in force, with those that depend on the machine filled in."""
        self.model = runtime.model
        self.n_ctx = runtime.engine.limits.max_model_len
        """The most tokens in one request. The KV cache, of `options["n_ctx"]` tokens, may be larger."""
        trace = ExitStack()
        self._close = weakref.finalize(self, _close, runtime, trace)
        if folder := os.environ.get(tracing.VARIABLE):
            trace.enter_context(tracing.record_beside_others(runtime, Path(folder), perf_counter() - start))

    @property
    def aio(self) -> AsyncLLM:
        """The same calls, for `await`, on the same engine."""
        return AsyncLLM(self, self.runtime)

    def chat(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Result[T]:
        """Answer a string or OpenAI-shaped messages. With `output`, the reply takes that form and has `.parsed`."""
        return self.stream(messages, output=output, **options).result

    def stream(self, messages: Messages, *, output: Output[T] = None, **options: Unpack[ChatOptions]) -> Stream[T]:
        """As `chat`, piece by piece."""
        return self._start(self.runtime.input_processor.chat(messages, output, options))

    def complete(self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]) -> Result[T]:
        """Continue text or token ids, with no chat template. A list of prompts gives `n` choices for each.

        With `suffix`, the model fills in what goes between the prompt and that text.
        """
        return self.stream_complete(prompt, output=output, **options).result

    def stream_complete(
        self, prompt: Prompts, *, output: Output[T] = None, **options: Unpack[CompletionOptions]
    ) -> Stream[T]:
        """As `complete`, piece by piece."""
        return self._start(self.runtime.input_processor.completion(prompt, output, options))

    @overload
    def batch(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        return_exceptions: Literal[False] = False,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result[T]]: ...

    @overload
    def batch(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        return_exceptions: bool,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result[T] | ItemError]: ...

    def batch(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        return_exceptions: bool = False,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result[T]] | list[Result[T] | ItemError]:
        """`chat` with each, all at once. The results are in the order of the input, and a terminal shows progress.

        An item that fails raises an error that names it. With `return_exceptions`, that error takes its place instead.
        """
        run = BatchRun(
            self, self.runtime, conversations, output, options, progress=progress, raises=not return_exceptions
        )
        return in_order(run.results())

    def as_completed(
        self,
        conversations: Iterable[Messages],
        *,
        output: Output[T] = None,
        progress: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Generator[Finished[T], None, None]:
        """As `batch`, but yield each item's index and its result or error as it ends. The input is read as needed."""
        run = BatchRun(self, self.runtime, conversations, output, options, progress=progress, is_lazy=True)
        return run.results()

    def run_tools(self, messages: Messages, *, max_rounds: int = 8, **options: Unpack[ChatOptions]) -> ToolRunResult:
        """Chat, calling the functions in `tools` for the model, until it answers. After `max_rounds` it has to."""
        loop = ToolLoop(messages, max_rounds, options)
        if any(map(inspect.iscoroutinefunction, options["tools"])):
            raise RequestError("Async tools need `await llm.aio.run_tools(...)`.", "tools")
        while calls := loop.calls(result := self.chat(loop.messages, **loop.options)):
            for call in calls:
                loop.answer(call, loop.call(call))
        return loop.finish(result)

    @overload
    def score(  # type: ignore[overload-overlap]
        self, prompt: Messages, continuations: Sequence[str], **options: Unpack[ScoreOptions]
    ) -> list[Score]: ...

    @overload
    def score(
        self, prompt: Sequence[Messages], continuations: Sequence[str], **options: Unpack[ScoreOptions]
    ) -> list[list[Score]]: ...

    def score(
        self, prompt: Messages | Sequence[Messages], continuations: Sequence[str], **options: Unpack[ScoreOptions]
    ) -> list[Score] | list[list[Score]]:
        """Return how likely each continuation is after a text, or as the start of the reply to some messages.

        A list of texts or of conversations gives a list for each. All that they have in common is computed once.
        """
        return cast(list[Score], Scoring(self, self.runtime, prompt, continuations, options).run())

    def prompt_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """The prompt that `chat` would run, to count or to inspect. It may be longer than the context.

        Negative ids are placeholders for images.
        """
        return self.runtime.input_processor.prompt_tokens(messages, options)

    def close(self) -> None:
        """End running calls with `ClosedError`, and free the model. Closing twice is harmless."""
        self._close()

    def _start(self, processor: OutputProcessor[T]) -> Stream[T]:
        stream = Stream(self, processor)
        self.runtime.engine.submit(processor.handle)
        return stream


def _close(runtime: Runtime, trace: ExitStack) -> None:
    runtime.stop()
    trace.close()
    runtime.model.close()
