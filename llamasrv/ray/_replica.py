"""One replica: the whole server, reached by Ray's calls in place of a socket."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import ray
from ray import serve
from starlette.types import Message, Scope

from llamasrv.errors import RequestError
from llamasrv.native import machine
from llamasrv.ray._stored import Change, LentStore, Loan, loan
from llamasrv.server.app import create_app
from llamasrv.server.lineup import lineup
from llamasrv.server.logs import configure_log
from llamasrv.server.responses.store import Stored
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions


def threads_for(cpus: float, asked: int | None) -> int:
    """Ray only keeps books of CPUs and confines nobody, so a replica must hold itself to its share."""
    share = max(1, int(cpus))
    if asked and asked > share:
        raise RequestError(f"n_threads is {asked}, but a replica's num_cpus is {cpus:g}. Raise num_cpus.", "n_threads")
    # Ray counts hyperthreads.
    return asked or min(share, machine.usable_cores())


class Replica:
    async def __init__(self, options: ServerOptions) -> None:  # type: ignore[misc]  # Ray awaits it.
        self._closing = AsyncExitStack()
        configure_log(options)
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)  # type: ignore[no-untyped-call]
        for model in lineup(options):
            threads_for(cpus, model.settings["n_threads"])
        self._options = options = options | {"n_threads": threads_for(cpus, options["n_threads"])}
        self._served = await asyncio.to_thread(Served, options)
        self._closing.push_async_callback(asyncio.to_thread, self._served.close)
        self._app = create_app(self._served, options)
        self._app.state.responses = LentStore()
        await self._closing.enter_async_context(self._app.router.lifespan_context(self._app))
        # What exists by now lives as long as the process, so no collection should stall a token to walk it.
        gc.freeze()

    async def respond(self, scope: Scope, body: bytes, stored: Stored | None) -> AsyncIterator[list[Message | Change]]:
        """The app's messages. Each yield is a trip through Ray, so it takes all that are ready."""
        ready: list[Message | Change] = []
        news = asyncio.Event()
        unread = [{"type": "http.request", "body": body}]

        def post(message: Message | Change) -> None:
            ready.append(message)
            news.set()

        async def send(message: Message) -> None:
            post(message)

        async def receive() -> Message:
            # When a client leaves, Ray cancels this call.
            return unread.pop() if unread else await asyncio.Future()

        async def run() -> None:
            loan.set(Loan(stored, post))
            # Ray's route prefix, which can change without a restart.
            self._options["root_path"] = scope["root_path"]
            await self._app(scope, receive, send)

        task = asyncio.create_task(run())
        task.add_done_callback(lambda _: news.set())
        try:
            while ready or not task.done():
                await news.wait()
                news.clear()
                if ready:
                    batch, ready = ready, []
                    yield batch
            task.result()
        finally:
            task.cancel()

    async def respond_whole(self, scope: Scope) -> tuple[str, list[Message]]:
        """For a request that goes to every replica: this one's id, and its answer."""
        sent = [message async for batch in self.respond(scope, b"", None) for message in batch]
        return serve.get_replica_context().replica_id.unique_id, [one for one in sent if not isinstance(one, Change)]

    async def check_health(self) -> None:
        if failure := self._served.failure:
            raise failure

    async def __del__(self) -> None:
        """Ray awaits this once the replica has drained."""
        await self._closing.aclose()
