"""The registry of the server's models, which routes look up by name."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

from fastapi import Request

from llamasrv.api.embedder import Embedder
from llamasrv.api.llm import LLM
from llamasrv.errors import ClosedError, DecodeError, LlamasrvError, RequestError
from llamasrv.loading.files import model_header
from llamasrv.models.stores import meant_by
from llamasrv.server.registry.entry import ModelEntry, Observer
from llamasrv.server.registry.loader import Loader
from llamasrv.server.registry.specs import ModelSpec, check_sources, folder_specs, model_specs
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")

_WATCHDOG_SECONDS = 0.25
# A folder that takes longer than this to read is read for at most a tenth of the time.
_SLOW_SCAN_SECONDS = 0.25


class UnknownModelError(RequestError):
    code = "model_not_found"
    status = 404


class ModelRegistry:
    """The server's models and adapters, by name.

    A single model is loaded at once, unless `instance` is that model. Several are only checked, and each loads on first
    use.
    """

    def __init__(self, options: ServerOptions, instance: LLM | Embedder | None = None) -> None:
        specs = model_specs(options)
        self.models: list[ModelEntry] = []
        self.names: dict[str, ModelEntry] = {}
        self.has_several = len(specs) > 1 or bool(options["models_dir"])
        self.is_borrowed = instance is not None
        """Whether its model was loaded by the caller, so that it could not be loaded again."""
        self.loader = Loader(self.models, options, has_several=self.has_several)
        self._options = options
        self._created = int(time.time())
        self._step_timeout = options["step_timeout"]
        self._observers: list[Observer] = []
        self._from_folders: set[ModelEntry] = set()
        self._scanning, self._next_scan = asyncio.Lock(), 0.0
        for spec in specs:
            self._add(spec)
        if instance:
            self.models[0].adopt(instance)
        elif self.has_several:
            for model in self.models:
                _check(model)
            try:
                self._follow(folder_specs(options))
            except OSError as error:
                raise RequestError(f"Cannot read {error.filename}: {error.strerror}.", "models_dir") from None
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

    async def find(self, asked: str | None) -> tuple[str, ModelEntry]:
        """Return the id to report, and the model. No name means the first, as does any name if there is only one."""
        if self.has_several and asked not in self.names:
            await self.refresh()
        takes_any = not asked or (len(self.names) == 1 and not self.has_several)
        if not (name := next(iter(self.names), None) if takes_any else meant_by(asked or "", self.names)):
            problem = f"The model {(asked or '')[:256]!r} does not exist."
            raise UnknownModelError(f"{problem} This server has: {', '.join(self.names) or 'none'}.", "model")
        return name, self.names[name]

    async def refresh(self) -> None:
        """Take in the models that have been added to `models_dir`, and drop those that have gone."""
        if not self._options["models_dir"] or time.monotonic() < self._next_scan:
            return
        async with self._scanning:
            if (start := time.monotonic()) < self._next_scan:
                return
            try:
                self._follow(await asyncio.to_thread(folder_specs, self._options))
            except OSError as error:
                logger.debug("The list of models stays as it is: %s", error)
            if (seconds := time.monotonic() - start) > _SLOW_SCAN_SECONDS:
                self._next_scan = start + 10 * seconds

    def card(self, name: str) -> dict[str, Any]:
        """Return the model object of `/v1/models`. Its `meta` is llama-server's."""
        model = self.names[name]
        fields = {"created": self._created, "owned_by": "llamasrv", "max_model_len": model.max_length}
        parent = {} if name == model.name else {"parent": model.name}
        meta = {"n_ctx": model.max_length} if model.max_length else {}
        if instance := model.instance:
            loaded = instance.model
            meta |= {"n_ctx_train": loaded.n_ctx_train, "n_vocab": loaded.vocab.size, "n_embd": loaded.n_embd}
            meta |= {"n_params": loaded.n_params, "size": loaded.n_bytes}
        return {"id": name, "object": "model", **fields, "loaded": bool(instance), **parent, "meta": meta}

    def slots(self) -> int:
        """Return how many sequences all the models can run at once."""
        return sum(model.slots for model in self.models)

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """Apply `observer` to each generating model whenever it is loaded, for the duration of the block."""
        self._observers.append(observer)
        try:
            for model in list(self.models):
                model.observe(observer)
            yield
        finally:
            self._observers.remove(observer)
            with ExitStack() as stack:
                for model in self.models:
                    stack.callback(model.stop_observing, observer)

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

    def _add(self, spec: ModelSpec) -> ModelEntry:
        self.models.append(model := ModelEntry(spec, self.loader.on_release))
        self.names |= dict.fromkeys((spec.name, *spec.settings["lora"]), model)
        for observer in self._observers:
            model.observe(observer)
        return model

    def _follow(self, specs: list[ModelSpec]) -> None:
        """Make `specs` the models from folders. A loaded one stays until it unloads, and a named one keeps its name."""
        for model in [model for model in self._from_folders if not self.loader.has_pending(model)]:
            if model.spec not in specs:
                self._from_folders.remove(model)
                self.models.remove(self.names.pop(model.name))
                model.close()
        for spec in specs:
            if spec.name not in self.names:
                self._from_folders.add(self._add(spec))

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
    if check_sources(model.spec):
        model.embeds = model.spec.embeds(model_header(model.spec.settings["model"], model.spec.settings["override_kv"]))
    if model.embeds:
        model.spec.check_as_embedder()


def registry(request: Request) -> ModelRegistry:
    """Return the registry of the application that got `request`."""
    found: ModelRegistry = request.app.state.registry
    return found
