"""One model's life in the server: loaded, held by requests, unloaded, and loaded again."""

from __future__ import annotations

import asyncio
import gc
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, TypeVar

from llamasrv.api.embedder import Embedder
from llamasrv.api.llm import LLM
from llamasrv.api.loading import EmbeddingModelError
from llamasrv.api.options import LLMOptions
from llamasrv.engine.worker import Engine
from llamasrv.errors import LlamasrvError
from llamasrv.native._heap import trim_heap
from llamasrv.native._options import only
from llamasrv.server.budget import Memory, Plan
from llamasrv.server.lineup import EMBEDDER_OPTIONS, Listed

logger = logging.getLogger("llamasrv.server")

T = TypeVar("T")
Observer = Callable[[str, LLM], AbstractContextManager[object]]
"""Given a model's name, it is entered as the model loads and left before it unloads."""
Reason = Literal["idle", "room"]


class Hosted:
    """Its state belongs to the event loop. Loads and unloads take turns on a thread of its own, and stall nobody."""

    def __init__(self, listed: Listed) -> None:
        self.listed = listed
        self.name = listed.name
        self.runner: LLM | Embedder | None = None
        self.embeds: bool | None = True if listed.settings["pooling"] else None
        """None until its file has been seen."""
        self.n_ctx: int | None = None
        """As of its last load."""
        self.holders = 0
        """The requests that use it or wait for it."""
        self.on_release: Callable[[], None] = lambda: None
        self.last_used = time.monotonic()
        self.footprint: Memory | None = None
        """What it is expected to take, from before a load until after the unload."""
        self.unloading: asyncio.Future[None] | None = None
        self.loads = self.failed_loads = 0
        self.load_seconds = 0.0
        self.unloads = Counter[Reason]()
        self._observers: dict[Observer, ExitStack] = {}
        self._observing = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "llamasrv-loader")
        self._work: set[Future[Any]] = set()

    @property
    def engine(self) -> Engine | None:
        """An embedding model has none."""
        runner = self.runner
        return runner._engine if isinstance(runner, LLM) else None

    @property
    def max_length(self) -> int | None:
        """A context that is given for every model may be more than an embedding model takes."""
        is_settled = self.embeds is False or "n_ctx" in self.listed.own
        return self.n_ctx or (self.listed.settings["n_ctx"] if is_settled else None)

    @property
    def slots(self) -> int:
        return len(engine.stepper.scheduler.pool.slots) if (engine := self.engine) else 1

    @property
    def is_idle(self) -> bool:
        """An engine that hangs or has failed is never idle: unloading it would hide that."""
        engine = self.engine
        return bool(self.runner) and not self.holders and not (engine and (engine.busy_since or engine.failure))

    @property
    def is_working(self) -> bool:
        """Whether it is being downloaded, loaded or unloaded."""
        return bool(self._work)

    def release(self) -> None:
        self.holders -= 1
        self.last_used = time.monotonic()
        self.on_release()

    def in_turn(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        self._work.add(future := self._worker.submit(work, *arguments))
        future.add_done_callback(self._work.discard)
        return asyncio.wrap_future(future)

    def load(self, plan: Plan | None = None) -> None:
        start = time.monotonic()
        runner = self._open(plan)
        try:
            self.adopt(runner)
        except BaseException:
            self._free([runner])
            raise
        self.load_seconds += time.monotonic() - start

    def adopt(self, runner: LLM | Embedder) -> None:
        with self._observing:
            if isinstance(runner, LLM):
                for observer, stack in self._observers.items():
                    stack.enter_context(observer(self.name, runner))
            self.embeds, self.n_ctx, self.last_used = isinstance(runner, Embedder), runner.n_ctx, time.monotonic()
            self.loads += 1
            self.runner = runner

    def unload(self, reason: Reason) -> None:
        """From now on a request finds it unloaded, and its load waits behind this."""

        def forget(done: asyncio.Future[None]) -> None:
            self.footprint = self.unloading = None
            if not done.cancelled() and (error := done.exception()):
                logger.error("Unloading %s failed", self.name, exc_info=error)

        logger.info("Unloading %s: %s.", self.name, "it is idle" if reason == "idle" else "its room is needed")
        self.unloads[reason] += 1
        self.unloading = self.in_turn(self._free_and_collect, self._give_up())
        self.unloading.add_done_callback(forget)

    def abort(self, failure: LlamasrvError) -> None:
        if engine := self.engine:
            engine.abort(failure)

    def observe(self, observer: Observer) -> None:
        with self._observing:
            stack = self._observers[observer] = ExitStack()
            if isinstance(self.runner, LLM):
                stack.enter_context(observer(self.name, self.runner))

    def stop_observing(self, observer: Observer) -> None:
        with self._observing:
            self._observers.pop(observer).close()

    def close(self) -> None:
        """Waits for a load that is under way, as nothing can interrupt one."""
        self._worker.shutdown()
        if self.runner:
            self._free([self.runner])

    def _open(self, plan: Plan | None) -> LLM | Embedder:
        settings: dict[str, Any] = {**self.listed.settings, **(plan.fitted if plan else {})}
        if not (plan.embeds if plan else self.embeds):
            try:
                return LLM(settings["model"], **only(LLMOptions, settings | {"lora": self.listed.adapters}))
            except EmbeddingModelError:
                pass
        self.listed.check_as_embedder()
        # Its batches are of another kind, so a size that is given for every model is not meant for it.
        names = [*EMBEDDER_OPTIONS, *self.listed.own & {"n_batch"}]
        return Embedder(settings["model"], **{name: settings[name] for name in names})

    def _give_up(self) -> list[LLM | Embedder]:
        """In a list, so that the thread which frees it can drop the last reference."""
        runner, self.runner = self.runner, None
        return [runner] if runner else []

    def _free(self, runners: list[LLM | Embedder]) -> None:
        with runners.pop(), self._observing:
            for stack in self._observers.values():
                stack.close()

    def _free_and_collect(self, runners: list[LLM | Embedder]) -> None:
        self._free(runners)
        # Cycles hold the cached prefixes and the tables of the vocabulary, and an idle server never collects.
        gc.collect()
        trim_heap()
