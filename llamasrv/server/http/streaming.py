"""A streamed response that keeps its connection alive, and stops when the client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

# The last keeps nginx from holding events back.
HEADERS = {"Cache-Control": "no-store", "Connection": "keep-alive", "X-Accel-Buffering": "no"}


class KeepAliveStream(StreamingResponse):
    """Sends `chunks`, and between them the result of `ping` every `interval` seconds; never, if that is 0.

    A general library's nested task groups would delay each first token, and take much of the event loop in a burst.
    """

    def __init__(
        self, chunks: AsyncGenerator[bytes, None], media_type: str, ping: Callable[[], bytes], interval: float
    ) -> None:
        super().__init__(chunks, headers=HEADERS, media_type=media_type)
        self._chunks = chunks
        self._ping = ping
        self._interval = interval or None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        tasks = asyncio.create_task(self._send_chunks(send)), asyncio.create_task(self.listen_for_disconnect(receive))
        body, disconnect = tasks
        try:
            while not (body.done() or disconnect.done()):
                done, _ = await asyncio.wait(tasks, timeout=self._interval, return_when=asyncio.FIRST_COMPLETED)
                if not done:
                    await send({"type": "http.response.body", "body": self._ping(), "more_body": True})
            if not disconnect.done():
                body.result()
                await send({"type": "http.response.body", "body": b"", "more_body": False})
        finally:
            disconnect.cancel()
            # The generation must have been cancelled before the request's model is released.
            if body.cancel():
                await asyncio.wait([body])

    async def _send_chunks(self, send: Send) -> None:
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
