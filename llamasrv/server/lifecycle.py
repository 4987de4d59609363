"""Runs the HTTP server until a signal or an engine's end, and then drains it within a deadline."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import threading

import uvicorn
from sse_starlette.sse import AppStatus

from llamasrv.errors import ClosedError
from llamasrv.server.app import create_app
from llamasrv.server.connection import Connection
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")

ENGINE_FAILED = 1
# The time that error events get to reach their clients, and then the time that the process gets to end by itself.
LAST_WORDS = 2


class Server(uvicorn.Server):
    def __init__(self, served: Served, options: ServerOptions) -> None:
        config = uvicorn.Config(
            create_app(served, options),
            http=Connection,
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
        self._is_cut_short = False
        """Whether requests had to be ended, in which case an engine may be in a step that never returns."""
        self._served = served
        self._options = options
        # Left on, it would cut every stream at the first signal.
        AppStatus.enable_automatic_graceful_drain = False

    async def on_tick(self, counter: int) -> bool:
        if failure := self._served.failure:
            logger.critical("Exiting. %s", failure)
            self.exit_status, self._is_cut_short, self.should_exit = ENGINE_FAILED, True, True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # One engine's end is no reason to cut off the requests of the other models.
        seconds = 0 if self.exit_status and not self._served.has_several else self._options["drain_timeout"]
        if running := len(self.server_state.tasks):
            logger.info("Stopping: %d requests have %d s to finish.", running, seconds)
        self.config.timeout_graceful_shutdown = seconds + LAST_WORDS
        deadline = asyncio.get_running_loop().call_later(seconds, self._cut_short)
        await super().shutdown(sockets)
        deadline.cancel()

    def _cut_short(self) -> None:
        if self.server_state.tasks:
            self._is_cut_short = True
            self._served.abort(ClosedError("The server is shutting down. Send the request again."))

    def exit_if_stuck(self) -> None:
        """Closing a model waits for its step or its load, and nothing but the end of the process interrupts one."""
        if self._is_cut_short or any(model.is_working for model in self._served.models):
            timer = threading.Timer(LAST_WORDS, os._exit, [self.exit_status])
            timer.daemon = True
            timer.start()
