"""The models behind the routes, and the names that they answer to."""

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
from llamasrv.server.budget import read_header
from llamasrv.server.hosted import Hosted, Observer
from llamasrv.server.lineup import check_sources, lineup
from llamasrv.server.loader import Loader
from llamasrv.server.settings import ServerOptions

_TICK = 0.25


class UnknownModelError(RequestError):
    code = "model_not_found"
    status = 404


class Served:
    """A lone model loads now, unless `runner` is that model. Each of several is checked, and loads on first use."""

    def __init__(self, options: ServerOptions, runner: LLM | Embedder | None = None) -> None:
        self.models = [Hosted(listed) for listed in lineup(options)]
        self.names = {name: model for model in self.models for name in (model.name, *model.listed.settings["lora"])}
        self.has_several = len(self.models) > 1
        self.loader = Loader(self.models, options)
        self._created = int(time.time())
        self._step_timeout = options["step_timeout"]
        if runner:
            self.models[0].adopt(runner)
        elif self.has_several:
            for model in self.models:
                _check(model)
        else:
            self.models[0].load()

    @property
    def failure(self) -> LlamasrvError | None:
        """Why the server can no longer serve and should be restarted, once that is so."""
        for model in self.models:
            if (engine := model.engine) and engine.failure:
                return engine.failure
            if (runner := model.runner) and runner.model._why_closed:  # An embedder that lost a worker.
                return ClosedError(runner.model._why_closed)
        return None

    def find(self, name: str | None) -> tuple[str, Hosted]:
        """The id to report, and the model. No name means the first, as does any name if there is only one."""
        if not name or len(self.names) == 1:
            name = self.models[0].name
        if name not in self.names:
            known = ", ".join(self.names)
            raise UnknownModelError(f"The model {name[:256]!r} does not exist. This server has: {known}.", "model")
        return name, self.names[name]

    def card(self, asked: str) -> dict[str, Any]:
        name, model = self.find(asked)
        facts = {"created": self._created, "owned_by": "llamasrv", "max_model_len": model.max_length}
        parent = {} if name == model.name else {"parent": model.name}
        return {"id": name, "object": "model", **facts, "loaded": bool(model.runner), **parent}

    def slots(self) -> int:
        return sum(model.slots for model in self.models)

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """`observer` is entered for each model that generates, for as long as that is loaded."""
        with ExitStack() as stack:
            for model in self.models:
                stack.callback(model.stop_observing, observer)
                model.observe(observer)
            yield

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Meanwhile idle models are unloaded, and an engine that hangs is made to fail."""
        task = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            task.cancel()

    def abort(self, failure: LlamasrvError) -> None:
        """Ends every request that generates or waits for a model."""
        self.loader.abort(failure)
        for model in self.models:
            model.abort(failure)

    def close(self) -> None:
        with ExitStack() as stack:
            for model in self.models:
                stack.callback(model.close)

    async def _watch(self) -> None:
        # Counting ticks rather than reading a clock keeps a suspended process from looking like a hung one.
        ticks = Counter[tuple[Hosted, float]]()
        while True:
            await asyncio.sleep(_TICK)
            self.loader.unload_idle()
            ticks = Counter({step: ticks[step] + 1 for step in self._steps()})
            for (model, _), count in ticks.items():
                if 0 < self._step_timeout < (count - 1) * _TICK:
                    cause = f"a step of {model.name} took over {self._step_timeout:g} s (see --step-timeout)"
                    model.abort(DecodeError(f"The engine hung: {cause}."))

    def _steps(self) -> list[tuple[Hosted, float]]:
        """The steps under way, by when they began."""
        return [(model, start) for model in self.models if (engine := model.engine) and (start := engine.busy_since)]


def _check(model: Hosted) -> None:
    if path := check_sources(model.listed):
        model.embeds = model.embeds or read_header(path).embeds
    if model.embeds:
        model.listed.check_as_embedder()


def served(request: Request) -> Served:
    found: Served = request.app.state.served
    return found
