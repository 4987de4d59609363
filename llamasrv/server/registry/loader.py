"""Loads models when they are asked for, and unloads idle ones: after a time, or to make room."""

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
from llamasrv.native import machine
from llamasrv.server import budget
from llamasrv.server.budget import Budget, Memory
from llamasrv.server.hosted import Hosted
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")

# A failed load answers for this long, so that clients which retry do not keep the disk or the Hub busy.
RETRY_SECONDS = 5
_LOOK_SECONDS = 0.05
_FOLDERS = re.compile(r"(?<![\w:/.])(?:/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+(?=\w)")


class _Refusal(NamedTuple):
    """Text and not an exception, whose traceback would keep a half-loaded model."""

    message: str
    until: float


class Loader:
    def __init__(self, models: Sequence[Hosted], options: ServerOptions) -> None:
        self._models = models
        self._most = options["max_loaded"]
        self._patience = options["load_wait"]
        self._budget = Budget(min(len(models), self._most)) if len(models) > 1 else None
        self._loads: dict[Hosted, asyncio.Task[_Refusal | None]] = {}
        self._refusals: dict[Hosted, _Refusal] = {}
        self._released = asyncio.Event()
        for model in models:
            model.on_release = self._released.set

    async def loaded(self, model: Hosted) -> LLM | Embedder:
        """The caller must hold `model`. All who wait for it share one load, which outlives any of them."""
        while not model.runner:
            refusal = self._refusals.get(model)
            if not refusal or refusal.until <= time.monotonic():
                if model not in self._loads:
                    self._loads[model] = asyncio.create_task(self._load(model))
                await asyncio.wait([load := self._loads[model]])
                refusal = self._refusals[model] if load.cancelled() else load.result()
            if refusal:
                raise HTTPException(503, refusal.message, {"Retry-After": str(RETRY_SECONDS)})
        return model.runner

    def abort(self, failure: LlamasrvError) -> None:
        self._refusals = dict.fromkeys(self._models, _Refusal(str(failure), math.inf))
        for load in self._loads.values():
            load.cancel()

    def unload_idle(self) -> None:
        for model in self._idle():
            if 0 < (model.listed.settings["idle_timeout"] or 0) <= time.monotonic() - model.last_used:
                if not self._budget:
                    gc.unfreeze()  # A lone model was there when the process froze its objects.
                model.unload("idle")
        # Other programs may have grown. The last model stays, or one that barely fits would load for every request.
        loaded = [model for model in self._models if model.runner]
        if len(loaded) > 1 and machine.available_memory() < budget.WORKING_BYTES:
            self._evict(loaded)

    def _idle(self) -> list[Hosted]:
        """The least recently used comes first."""
        idle = (model for model in self._models if model.is_idle and model not in self._loads)
        return sorted(idle, key=lambda model: model.last_used)

    def _unloads(self) -> list[asyncio.Future[None]]:
        return [model.unloading for model in self._models if model.unloading]

    def _evict(self, candidates: Sequence[Hosted]) -> bool:
        """One at a time, as what one gives back may be enough."""
        victim = None if self._unloads() else next((model for model in self._idle() if model in candidates), None)
        if victim:
            victim.unload("room")
        return bool(victim)

    async def _load(self, model: Hosted) -> _Refusal | None:
        try:
            plan = None
            if self._budget:
                plan = await model.in_turn(self._budget.plan, model.listed)
                model.embeds = plan.embeds
                if refusal := await self._reserve(self._budget, model, plan.need):
                    return refusal
            logger.info("Loading %s.", model.name)
            await model.in_turn(model.load, plan)
            logger.info("Loaded %s, with a context of %s tokens.", model.name, model.n_ctx)
            return None
        except Exception as error:
            is_explained = isinstance(error, LlamasrvError | OSError)
            logger.error("Cannot load %s: %s", model.name, error, exc_info=not is_explained)
            # Clients have no business knowing the server's folders.
            cause = _FOLDERS.sub("", str(error)) if is_explained else "The server's log has the cause."
            model.footprint, model.failed_loads = None, model.failed_loads + 1
            refusal = _Refusal(f"The model {model.name} failed to load. {cause}", time.monotonic() + RETRY_SECONDS)
            self._refusals[model] = refusal
            return refusal
        finally:
            del self._loads[model]

    async def _reserve(self, books: Budget, model: Hosted, need: Memory) -> _Refusal | None:
        """Unloads idle models until `need` fits, and waits for busy ones. A model that is alone always gets its try."""
        deadline = time.monotonic() + self._patience
        while True:
            free = await asyncio.to_thread(budget.free_memory)
            if not model.holders:
                return _Refusal("Nobody waits for the model any more.", 0)
            held = {other: other.footprint for other in self._models if other.footprint and other is not model}
            lack, is_full = books.lack(need, list(held.values()), free), len(held) >= self._most
            # A model that is on the CPU frees nothing of a GPU.
            in_the_way = [other for other, part in held.items() if is_full or lack.ram or (lack.gpu and part.gpu)]
            if not in_the_way:
                model.footprint = need
                return None
            if unloads := self._unloads():
                await asyncio.wait(unloads)
            elif self._evict(in_the_way):
                continue
            elif time.monotonic() < deadline:
                self._released.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), _LOOK_SECONDS)
                # At once, as a client that sends one request after another leaves its model idle only for a moment.
                if model.holders:
                    self._evict(in_the_way)
            else:
                limit = f"--max-loaded is {self._most}" if is_full else "memory is short"
                busy = ", ".join(other.name for other in in_the_way)
                return _Refusal(f"There is no room for the model {model.name}: {limit}. In use: {busy}.", 0)
