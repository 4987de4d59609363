"""Loads models on demand, and unloads idle ones after a timeout or to free memory for another."""

from __future__ import annotations

import asyncio
import gc
import logging
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from fastapi import HTTPException

from llamasrv.api.embedder import Embedder
from llamasrv.api.llm import LLM
from llamasrv.errors import LlamasrvError
from llamasrv.loading.memory import WORKING_BYTES, MemorySize
from llamasrv.native.devices import machine
from llamasrv.native.header import ModelKind
from llamasrv.server.registry.budget import Budget
from llamasrv.server.registry.entry import ModelEntry, UnloadReason
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")

# A failed load's error is repeated for this long, so that clients which retry do not keep the disk or the Hub busy.
RETRY_SECONDS = 5
_POLL_SECONDS = 0.05
_DIRECTORIES = re.compile(r"(?<![\w:/.])(?:/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+(?=\w)")


class _LoadFailure(NamedTuple):
    """Why a model cannot be loaded, and until when. Not an exception, whose traceback would keep the model alive."""

    message: str
    until: float


class Loader:
    """Decides which models are in memory. Only the event loop uses it."""

    def __init__(self, models: Sequence[ModelEntry], options: ServerOptions, *, has_several: bool) -> None:
        self._models = models
        self._max_loaded = options["max_loaded"]
        self._load_wait = options["load_wait"]
        self._budget = Budget() if has_several else None
        self._loads: dict[ModelEntry, asyncio.Task[_LoadFailure | None]] = {}
        self._failures: dict[ModelEntry, _LoadFailure] = {}
        self._released = asyncio.Event()

    def on_release(self, model: ModelEntry) -> None:
        """Note that a request has finished with `model`."""
        self._released.set()
        if model.keep_alive == 0:
            self.unload_unless_busy(model)

    def has_pending(self, model: ModelEntry) -> bool:
        """Return whether `model` is loaded, loading, unloading or awaited."""
        return bool(model.instance or model.ref_count or model.unloading or model in self._loads)

    async def ensure_loaded(self, model: ModelEntry) -> LLM | Embedder:
        """Return the model's instance, loading it if need be, or raise a 503.

        The caller must hold a reference to `model`. All waiters share one load, which goes on if they disconnect.
        """
        while not model.instance:
            failure = self._failures.get(model)
            if not failure or failure.until <= time.monotonic():
                if model not in self._loads:
                    self._loads[model] = asyncio.create_task(self._load(model))
                await asyncio.wait([load := self._loads[model]])
                failure = self._failures[model] if load.cancelled() else load.result()
            if failure:
                raise HTTPException(503, failure.message, {"Retry-After": str(RETRY_SECONDS)})
        return model.instance

    def abort(self, failure: LlamasrvError) -> None:
        """Fail every pending and future load with `failure`."""
        self._failures = dict.fromkeys(self._models, _LoadFailure(str(failure), math.inf))
        for load in self._loads.values():
            load.cancel()

    def unload_idle(self) -> None:
        """Unload the models that are past their idle timeout, and evict one if RAM has run low."""
        for model in self._idle():
            if model.idle_seconds <= time.monotonic() - model.last_used:
                self._unload(model, "idle")
        # Other programs may have grown. The last model stays, or one that barely fits would load for every request.
        loaded = [model for model in self._models if model.instance]
        if len(loaded) > 1 and machine.available_memory() < WORKING_BYTES:
            self._evict(loaded)

    def unload_unless_busy(self, model: ModelEntry) -> bool:
        """Start unloading `model` if it is loaded. Returns False, and does nothing, if it is in use or loading."""
        if model in self._idle():
            self._unload(model, "request")
        return not (model.instance or model in self._loads)

    def _unload(self, model: ModelEntry, reason: UnloadReason) -> None:
        if not self._budget:
            gc.unfreeze()  # A single model was loaded before `gc.freeze()`, and could not be collected.
        model.unload(reason)

    def _idle(self) -> list[ModelEntry]:
        """Return the idle models, least recently used first."""
        idle = (model for model in self._models if model.is_idle and model not in self._loads)
        return sorted(idle, key=lambda model: model.last_used)

    def _unloads(self) -> list[asyncio.Future[None]]:
        return [model.unloading for model in self._models if model.unloading]

    def _evict(self, candidates: Sequence[ModelEntry]) -> bool:
        """Unload the least recently used idle candidate, and return whether there was one.

        Does nothing while another unload is in progress, as that may free enough.
        """
        victim = None if self._unloads() else next((model for model in self._idle() if model in candidates), None)
        if victim:
            victim.unload("room")
        return bool(victim)

    async def _load(self, model: ModelEntry) -> _LoadFailure | None:
        """Plan, reserve memory for and load `model`. Returns None on success."""
        try:
            plan = None
            if self._budget:
                n_models = min(len(self._models), self._max_loaded)
                plan = await model.run_in_thread(self._budget.plan, model.spec, n_models)
                model.embeds = plan.files.kind is ModelKind.EMBEDDER
                if failure := await self._reserve(self._budget, model, plan.need):
                    return failure
            logger.info("Loading %s.", model.name)
            await model.run_in_thread(model.load, plan)
            logger.info("Loaded %s, with a context of %s tokens.", model.name, model.n_ctx)
            return None
        except Exception as error:
            is_expected = isinstance(error, LlamasrvError | OSError)
            logger.error("Cannot load %s: %s", model.name, error, exc_info=not is_expected)
            # Do not reveal the server's directories to clients.
            cause = _DIRECTORIES.sub("", str(error)) if is_expected else "The server's log has the cause."
            model.footprint, model.failed_loads = None, model.failed_loads + 1
            failure = _LoadFailure(f"The model {model.name} failed to load. {cause}", time.monotonic() + RETRY_SECONDS)
            self._failures[model] = failure
            return failure
        finally:
            del self._loads[model]

    async def _reserve(self, budget: Budget, model: ModelEntry, need: MemorySize) -> _LoadFailure | None:
        """Reserve `need` for `model`: evict idle models until it fits, and wait for busy ones to become idle.

        With no other model in memory, the load is always attempted.
        """
        deadline = time.monotonic() + self._load_wait
        while True:
            free = await model.run_in_thread(budget.free)
            if not model.ref_count:
                return _LoadFailure("Nobody waits for the model any more.", 0)
            held = {other: other.footprint for other in self._models if other.footprint and other is not model}
            shortfall, is_full = budget.shortfall(need, list(held.values()), free), len(held) >= self._max_loaded
            # A model that is on the CPU frees nothing of a GPU.
            blocking = [
                other for other, part in held.items() if is_full or shortfall.ram or (shortfall.gpu and part.gpu)
            ]
            if not blocking:
                model.footprint = need
                return None
            if unloads := self._unloads():
                await asyncio.wait(unloads)
            elif self._evict(blocking):
                continue
            elif time.monotonic() < deadline:
                self._released.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), _POLL_SECONDS)
                # Evict now, as a client that sends one request after another leaves its model idle only for a moment.
                if model.ref_count:
                    self._evict(blocking)
            else:
                limit = f"--max-loaded is {self._max_loaded}" if is_full else "memory is short"
                busy = ", ".join(other.name for other in blocking)
                return _LoadFailure(f"There is no room for the model {model.name}: {limit}. In use: {busy}.", 0)
