"""The registry of the server's models, which routes look up by name."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

from fastapi import Request

from llamasrv.api.embedder import Embedder
from llamasrv.api.llm import LLM
from llamasrv.errors import ClosedError, DecodeError, LlamasrvError, RequestError
from llamasrv.native.header import read_header
from llamasrv.server.registry.entry import ModelEntry, Observer
from llamasrv.server.registry.loader import Loader
from llamasrv.server.registry.specs import check_sources, model_specs
from llamasrv.server.settings import ServerOptions

_WATCHDOG_SECONDS = 0.25


class UnknownModelError(RequestError):
    code = "model_not_found"
    status = 404


class ModelRegistry:
    """The server's models and adapters, by name.

    A single model is loaded at once, unless `instance` is that model. Several are only checked, and each loads on first
    use.
    """

    def __init__(self, options: ServerOptions, instance: LLM | Embedder | None = None) -> None:
        self.models = [ModelEntry(spec) for spec in model_specs(options)]
        self.names = {name: model for model in self.models for name in (model.name, *model.spec.settings["lora"])}
        self.has_several = len(self.models) > 1
        self.is_borrowed = instance is not None
        """Whether its model was loaded by the caller, so that it could not be loaded again."""
        self.loader = Loader(self.models, options)
        self._created = int(time.time())
        self._step_timeout = options["step_timeout"]
        if instance:
            self.models[0].adopt(instance)
        elif self.has_several:
            for model in self.models:
                _check(model)
        else:
            self.models[0].load()

    @property
    def failure(self) -> LlamasrvError | None:
        """The error that stops the server from serving and calls for a restart, if there is one."""
        for model in self.models:
            if (worker := model.worker) and worker.failure:
                return worker.failure
            # An embedder closes when it loses an RPC worker.
            if (instance := model.instance) and (reason := instance.model.why_closed):
                return ClosedError(reason)
        return None

    def find(self, name: str | None) -> tuple[str, ModelEntry]:
        """Return the id to report, and the model. No name means the first, as does any name if there is only one."""
        if not name or len(self.names) == 1:
            name = self.models[0].name
        if name not in self.names:
            known = ", ".join(self.names)
            raise UnknownModelError(f"The model {name[:256]!r} does not exist. This server has: {known}.", "model")
        return name, self.names[name]

    def card(self, asked: str) -> dict[str, Any]:
        """Return the model object of `/v1/models`."""
        name, model = self.find(asked)
        fields = {"created": self._created, "owned_by": "llamasrv", "max_model_len": model.max_length}
        parent = {} if name == model.name else {"parent": model.name}
        return {"id": name, "object": "model", **fields, "loaded": bool(model.instance), **parent}

    def slots(self) -> int:
        """Return how many sequences all the models can run at once."""
        return sum(model.slots for model in self.models)

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """Apply `observer` to each generating model whenever it is loaded, for the duration of the block."""
        with ExitStack() as stack:
            for model in self.models:
                stack.callback(model.stop_observing, observer)
                model.observe(observer)
            yield

    @asynccontextmanager
    async def watchdog(self) -> AsyncIterator[None]:
        """For the duration of the block, unload idle models and fail any engine that hangs."""
        task = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            task.cancel()

    def abort(self, failure: LlamasrvError) -> None:
        """End every request that is generating or waiting for a model."""
        self.loader.abort(failure)
        for model in self.models:
            model.abort(failure)

    def close(self) -> None:
        with ExitStack() as stack:
            for model in self.models:
                stack.callback(model.close)

    async def _watch(self) -> None:
        # Counting ticks rather than reading a clock keeps a suspended process from looking like a hung one.
        ticks = Counter[tuple[ModelEntry, float]]()
        while True:
            await asyncio.sleep(_WATCHDOG_SECONDS)
            self.loader.unload_idle()
            ticks = Counter({step: ticks[step] + 1 for step in self._running_steps()})
            for (model, _), count in ticks.items():
                if 0 < self._step_timeout < (count - 1) * _WATCHDOG_SECONDS:
                    cause = f"a step of {model.name} took over {self._step_timeout:g} s (see --step-timeout)"
                    model.abort(DecodeError(f"The engine hung: {cause}."))

    def _running_steps(self) -> list[tuple[ModelEntry, float]]:
        """Return each model that is in a step, with the time at which that began."""
        return [(model, start) for model in self.models if (worker := model.worker) and (start := worker.busy_since)]


def _check(model: ModelEntry) -> None:
    """Raise now for a model that is sure to fail on first use, and record whether it embeds."""
    if path := check_sources(model.spec):
        model.embeds = model.spec.embeds(read_header(path, model.spec.settings["override_kv"]))
    if model.embeds:
        model.spec.check_as_embedder()


def registry(request: Request) -> ModelRegistry:
    """Return the registry of the application that got `request`."""
    found: ModelRegistry = request.app.state.registry
    return found
