"""The replica deployment: the whole server, reached through Ray's calls instead of a socket."""

from __future__ import annotations

import asyncio
import gc
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import ray
from ray import serve
from starlette.types import Message, Scope

from llamasrv.errors import RequestError
from llamasrv.native.devices import machine
from llamasrv.ray._response_store import ReplicaStore, StoreAccess, StoreUpdate, store_access
from llamasrv.server.app import create_app
from llamasrv.server.http.executors import SWITCH_INTERVAL_SECONDS
from llamasrv.server.logs import configure_log
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.registry.specs import model_specs
from llamasrv.server.routes.openai.responses.store import StoredResponse
from llamasrv.server.settings import ServerOptions


def threads_for(cpus: float, asked: int | None) -> int:
    """Return a replica's `n_threads`. Ray accounts for CPUs without enforcing them, so it must limit itself."""
    share = max(1, int(cpus))
    if asked and asked > share:
        raise RequestError(f"n_threads is {asked}, but a replica's num_cpus is {cpus:g}. Raise num_cpus.", "n_threads")
    # Ray counts hyperthreads as CPUs, so its share may exceed the real cores.
    return asked or min(share, machine.usable_cores())


class Replica:
    """Loads the models, and runs the server's ASGI application for the requests that the ingress forwards."""

    async def __init__(self, options: ServerOptions) -> None:  # type: ignore[misc]  # Ray awaits it.
        self._exit_stack = AsyncExitStack()
        configure_log(options)
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)  # type: ignore[no-untyped-call]
        for model in model_specs(options):
            threads_for(cpus, model.settings["n_threads"])
        self._options = options = options | {"n_threads": threads_for(cpus, options["n_threads"])}
        self._registry = await asyncio.to_thread(ModelRegistry, options)
        self._exit_stack.push_async_callback(asyncio.to_thread, self._registry.close)
        self._app = create_app(self._registry, options)
        self._app.state.responses = ReplicaStore()
        await self._exit_stack.enter_async_context(self._app.router.lifespan_context(self._app))
        # What exists by now lives as long as the process, so spare the garbage collector a pause to scan it.
        gc.freeze()
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)

    async def respond(
        self, scope: Scope, body: bytes, stored: StoredResponse | None
    ) -> AsyncIterator[list[Message | StoreUpdate]]:
        """Run one request, and yield its ASGI messages. Each yield is a Ray call, so it takes all that are ready."""
        ready: list[Message | StoreUpdate] = []
        wakeup = asyncio.Event()
        unread = [{"type": "http.request", "body": body}]

        def post(message: Message | StoreUpdate) -> None:
            ready.append(message)
            wakeup.set()

        async def send(message: Message) -> None:
            post(message)

        async def receive() -> Message:
            # When a client disconnects, Ray cancels this call.
            return unread.pop() if unread else await asyncio.Future()

        async def run() -> None:
            store_access.set(StoreAccess(stored, post))
            # Ray's route prefix, which can change without a restart.
            self._options["root_path"] = scope["root_path"]
            await self._app(scope, receive, send)

        task = asyncio.create_task(run())
        task.add_done_callback(lambda _: wakeup.set())
        try:
            while ready or not task.done():
                await wakeup.wait()
                wakeup.clear()
                if ready:
                    batch, ready = ready, []
                    yield batch
            task.result()
        finally:
            task.cancel()

    async def respond_whole(self, scope: Scope) -> tuple[str, list[Message]]:
        """Run a request that is broadcast to every replica. Returns this one's id and its whole response."""
        sent = [message async for batch in self.respond(scope, b"", None) for message in batch]
        return serve.get_replica_context().replica_id.unique_id, [
            one for one in sent if not isinstance(one, StoreUpdate)
        ]

    async def check_health(self) -> None:
        if failure := self._registry.failure:
            raise failure

    async def __del__(self) -> None:
        """Ray awaits this once the replica has drained."""
        await self._exit_stack.aclose()
