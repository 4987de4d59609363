"""The limits that only a connection can see: headers without end, and a client that stops sending or reading."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEADER_BYTES = 64 * 2**10
_LOOKS = 4


class Connection(HttpToolsProtocol):
    """Looks at itself a few times in each `timeout_keep_alive`, which costs a stream's chunks nothing."""

    _head_bytes: int | None = 0
    """None from the end of a request's headers to the end of its body."""
    _progress = 0
    _seen: object = None
    _stalls = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        began_in_head, before = self._head_bytes is not None, self._progress
        super().data_received(data)
        if not began_in_head:
            self._progress += 1
        elif self._head_bytes is not None and self._progress == before:
            self._head_bytes += len(data)
            if self._head_bytes > MOST_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are larger than {MOST_HEADER_BYTES // 2**10} KiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._progress += 1
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._progress += 1
        super().resume_writing()

    def _look(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_clients_turn = unsent or not self.cycle or self.cycle.response_complete or self.cycle.more_body
        state = (self._progress, unsent) if is_clients_turn else None
        self._stalls = self._stalls + 1 if state and state == self._seen else 0
        self._seen = state
        self._next_look: asyncio.TimerHandle = self.loop.call_later(self.timeout_keep_alive / _LOOKS, self._look)
        if self._stalls >= _LOOKS:
            # Not close(), which would wait for the client to read what is unsent.
            self.transport.abort()
