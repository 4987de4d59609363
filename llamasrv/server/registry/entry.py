"""One model's state in the server: loading it, counting the requests that use it, and unloading it."""

from __future__ import annotations

import asyncio
import gc
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, TypeVar

from llamasrv.api.embedder import Embedder
from llamasrv.api.llm import LLM
from llamasrv.api.passes import PassThread
from llamasrv.engine.core import Engine
from llamasrv.errors import LlamasrvError
from llamasrv.loading.memory import MemorySize
from llamasrv.loading.plan import LoadPlan
from llamasrv.native.runtime.heap import trim_heap
from llamasrv.server.registry.specs import ModelSpec

logger = logging.getLogger("llamasrv.server")

T = TypeVar("T")
Observer = Callable[[str, LLM], AbstractContextManager[object]]
"""Makes a context manager from a model's name and `LLM`. That is entered after a load, and left before the unload."""
UnloadReason = Literal["idle", "room", "request"]  # These are label values of a metric.
_SHARED_SIZES = ("n_ctx", "max_model_len", "n_batch", "n_parallel", "max_rollback", "cache_ram")
_WHY = {"idle": "it is idle", "room": "its memory is needed", "request": "a client asked"}


class ModelEntry:
    """A model that the server can serve, loaded or not.

    Its state belongs to the event loop. Loads and unloads run one at a time on its own thread, so they block no other
    model.
    """

    def __init__(self, spec: ModelSpec, on_release: Callable[[ModelEntry], None]) -> None:
        self.spec = spec
        self.name = spec.name
        self.instance: LLM | Embedder | None = None
        self.embeds: bool | None = True if spec.settings["pooling"] else None
        """Whether it is an embedding or reranking model. None until its header has been read."""
        self.n_ctx: int | None = None
        """The context length at its last load."""
        self.ref_count = 0
        """The number of requests that use it or wait for it."""
        self.key_indexes: set[int] = set()
        """The API keys that have asked for it since it was last unloaded."""
        self.keep_alive: float | None = None
        """The idle seconds before it unloads, if a request has said. They hold until it is unloaded."""
        self._on_release = on_release
        self.last_used = time.monotonic()
        self.footprint: MemorySize | None = None
        """The memory reserved for it, from before a load until after the unload."""
        self.unloading: asyncio.Future[None] | None = None
        self.loads = self.failed_loads = 0
        self.load_seconds = 0.0
        self.unloads = Counter[UnloadReason]()
        self._observers: dict[Observer, ExitStack] = {}
        self._observers_lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "llamasrv-loader")
        self._pending: set[Future[Any]] = set()

    @property
    def engine(self) -> Engine | None:
        """The engine, or None if the model is unloaded or is an embedding model."""
        instance = self.instance
        return instance.runtime.engine if isinstance(instance, LLM) else None

    @property
    def worker(self) -> Engine | PassThread | None:
        """The engine or thread that runs its forward passes, if it is loaded."""
        instance = self.instance
        return instance.pass_thread if isinstance(instance, Embedder) else self.engine

    @property
    def max_length(self) -> int | None:
        """The context length, if it is known. An `n_ctx` may exceed what an embedding model can take."""
        settings = self.spec.settings
        is_certain = self.embeds is False or (self.embeds is None and "max_model_len" in self.spec.own)
        return self.n_ctx or (settings["max_model_len"] or settings["n_ctx"] if is_certain else None)

    @property
    def slots(self) -> int:
        """How many sequences it can run at once."""
        return engine.limits.n_seq if (engine := self.engine) else 1

    @property
    def idle_seconds(self) -> float:
        """How long it stays loaded without a request."""
        return (self.spec.settings["idle_timeout"] or math.inf) if self.keep_alive is None else self.keep_alive

    @property
    def is_idle(self) -> bool:
        """Whether it is loaded and unused. A hung or failed engine is never idle, as unloading would hide that."""
        worker = self.worker
        return worker is not None and not (self.ref_count or worker.busy_since or worker.failure)

    @property
    def is_loading_or_unloading(self) -> bool:
        """Whether its thread has work: a download, a load or an unload."""
        return bool(self._pending)

    def release(self) -> None:
        """Drop one request's reference."""
        self.ref_count -= 1
        self.last_used = time.monotonic()
        self._on_release(self)

    def run_in_thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Run `work` on the model's own thread, after any earlier work."""
        self._pending.add(future := self._executor.submit(work, *arguments))
        future.add_done_callback(self._pending.discard)
        return asyncio.wrap_future(future)

    def load(self, plan: LoadPlan | None = None) -> None:
        """Load the model, blocking the calling thread."""
        start = time.monotonic()
        instance = self._open(plan)
        try:
            self.adopt(instance)
        except BaseException:
            self._free([instance])
            raise
        self.load_seconds += time.monotonic() - start

    def adopt(self, instance: LLM | Embedder) -> None:
        """Start serving `instance`, which is already loaded."""
        with self._observers_lock:
            if isinstance(instance, LLM):
                for observer, stack in self._observers.items():
                    stack.enter_context(observer(self.name, instance))
            self.embeds, self.n_ctx, self.last_used = isinstance(instance, Embedder), instance.n_ctx, time.monotonic()
            self.loads += 1
            self.instance = instance

    def unload(self, reason: UnloadReason) -> None:
        """Start unloading. From now on requests find the model unloaded, and a new load waits for this to end."""

        def on_unloaded(done: asyncio.Future[None]) -> None:
            self.footprint = self.unloading = None
            if not done.cancelled() and (error := done.exception()):
                logger.error("Unloading %s failed", self.name, exc_info=error)

        logger.info("Unloading %s: %s.", self.name, _WHY[reason])
        self.unloads[reason] += 1
        self.key_indexes.clear()
        self.keep_alive = None
        self.unloading = self.run_in_thread(self._free_and_collect, self._detach())
        self.unloading.add_done_callback(on_unloaded)

    def abort(self, failure: LlamasrvError) -> None:
        """End the model's requests with `failure`."""
        if worker := self.worker:
            worker.abort(failure)

    def observe(self, observer: Observer) -> None:
        """Apply `observer` to the model now if it is loaded, and at each later load."""
        with self._observers_lock:
            stack = self._observers[observer] = ExitStack()
            if isinstance(self.instance, LLM):
                stack.enter_context(observer(self.name, self.instance))

    def stop_observing(self, observer: Observer) -> None:
        with self._observers_lock:
            self._observers.pop(observer, ExitStack()).close()

    def close(self) -> None:
        """Free the model. Waits for a load in progress, as nothing can interrupt one."""
        self._executor.shutdown()
        if self.instance:
            self._free([self.instance])

    def _open(self, plan: LoadPlan | None) -> LLM | Embedder:
        """Load the model as an `LLM`, or as an `Embedder` if that is what it is."""
        name = self.spec.settings["model"]
        embeds, options = self.spec.keywords()
        if embeds:
            return Embedder(name, **options)
        if plan:
            # The model's share decides its sizes. Layers are fitted again, since other programs may have taken memory.
            options |= {size: plan.options.get(size) for size in _SHARED_SIZES}
            options["bf16_copies"] = options["bf16_copies"] if plan.copy_bytes else 0
            if not plan.files.projector and "image_hosts" not in self.spec.own:
                options["image_hosts"] = []  # Shared hosts are meant for the models that take images.
        return LLM(name, **options)

    def _detach(self) -> list[LLM | Embedder]:
        """Remove the instance. It is returned in a list, so that the freeing thread can drop the last reference."""
        instance, self.instance = self.instance, None
        return [instance] if instance else []

    def _free(self, instances: list[LLM | Embedder]) -> None:
        with instances.pop(), self._observers_lock:
            for stack in self._observers.values():
                stack.close()

    def _free_and_collect(self, instances: list[LLM | Embedder]) -> None:
        self._free(instances)
        # Reference cycles hold the cached prefixes and the vocabulary's tables, and an idle server runs no GC.
        gc.collect()
        trim_heap()
