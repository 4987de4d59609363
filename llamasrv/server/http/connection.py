"""The HTTP connection: oversized headers, offers to upgrade, and clients that stop sending or reading."""

from __future__ import annotations

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 2**10
_CHECKS_PER_TIMEOUT = 4


class GuardedConnection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a cap on header size and a timeout for stalled clients.

    It polls its own progress a few times per `timeout_keep_alive`, which adds no work to a stream's chunks.
    """

    _header_bytes: int | None = 0
    """None from the end of a request's headers to the end of its body."""
    _progress = 0
    _last_state: object = None
    _stalled_checks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check_stall()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        # After a reset uvicorn leaves this timer running, which would keep the last request for a whole timeout.
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        began_in_headers, before = self._header_bytes is not None, self._progress
        self._parse(data)
        if not began_in_headers:
            self._progress += 1
        elif self._header_bytes is not None and self._progress == before:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES // 2**10} KiB.")

    def _parse(self, data: bytes) -> None:
        """Parse `data`, and answer a request that offers another protocol as if it did not.

        httptools takes whatever follows such a request's headers for that protocol, so uvicorn would lose the body.
        """
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self.send_400_response("This server is not a proxy.")
                    return
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                # After `Connection: close`, the old parser would skip the rest.
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        fields = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([start, *fields, b"", b""])

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._header_bytes = None
        self._progress += 1
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def resume_writing(self) -> None:
        self._progress += 1
        super().resume_writing()

    def _check_stall(self) -> None:
        """Drop the connection if it has waited for the client, without progress, for a whole timeout."""
        unsent = self.transport.get_write_buffer_size()
        is_waiting_for_client = unsent or not self.cycle or self.cycle.response_complete or self.cycle.more_body
        state = (self._progress, unsent) if is_waiting_for_client else None
        self._stalled_checks = self._stalled_checks + 1 if state and state == self._last_state else 0
        self._last_state = state
        self._next_check: asyncio.TimerHandle = self.loop.call_later(
            self.timeout_keep_alive / _CHECKS_PER_TIMEOUT, self._check_stall
        )
        if self._stalled_checks >= _CHECKS_PER_TIMEOUT:
            # `close()` would wait for the client to read what is unsent.
            self.transport.abort()
