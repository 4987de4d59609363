"""Runs uvicorn until a signal arrives or an engine fails, and then drains requests within a deadline."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import threading

import uvicorn

from llamasrv.errors import ClosedError
from llamasrv.server.app import create_app
from llamasrv.server.http.connection import GuardedConnection
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")

ENGINE_FAILED = 1
# The time that error events get to reach their clients, and then the time that the process gets to end by itself.
SHUTDOWN_GRACE_SECONDS = 2


class Server(uvicorn.Server):
    """uvicorn's server, with a graceful shutdown that ends unfinished requests with an error."""

    def __init__(self, registry: ModelRegistry, options: ServerOptions) -> None:
        config = uvicorn.Config(
            create_app(registry, options),
            http=GuardedConnection,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=options["client_timeout"],
            ssl_certfile=options["ssl_certfile"],
            ssl_keyfile=options["ssl_keyfile"],
        )
        config.load()
        super().__init__(config)
        self.exit_status = 0
        self._aborted_requests = False
        """Whether requests had to be aborted, in which case an engine may be in a step that never returns."""
        self._registry = registry
        self._options = options

    async def on_tick(self, counter: int) -> bool:
        if failure := self._registry.failure:
            logger.critical("Exiting. %s", failure)
            self.exit_status, self._aborted_requests, self.should_exit = ENGINE_FAILED, True, True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # One engine's failure is no reason to abort the requests of the other models.
        seconds = 0 if self.exit_status and not self._registry.has_several else self._options["drain_timeout"]
        if running := len(self.server_state.tasks):
            logger.info("Stopping: %d requests have %d s to finish.", running, seconds)
        self.config.timeout_graceful_shutdown = seconds + SHUTDOWN_GRACE_SECONDS
        deadline = asyncio.get_running_loop().call_later(seconds, self._abort_requests)
        await super().shutdown(sockets)
        deadline.cancel()

    def _abort_requests(self) -> None:
        if self.server_state.tasks:
            self._aborted_requests = True
            self._registry.abort(ClosedError("The server is shutting down. Send the request again."))

    def exit_if_stuck(self) -> None:
        """Force the process to exit after a grace period, if closing the models might never return.

        Closing a model waits for its step or its load, and nothing but the end of the process interrupts one.
        """
        if self._aborted_requests or any(model.is_loading_or_unloading for model in self._registry.models):
            timer = threading.Timer(SHUTDOWN_GRACE_SECONDS, os._exit, [self.exit_status])
            timer.daemon = True
            timer.start()
