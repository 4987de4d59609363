"""Sends requests to a server, with a client light enough to take no core from what it measures."""

from __future__ import annotations

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.profiling.documents import cell_text

Json = dict[str, Any]
TIMEOUT_SECONDS = 600


class MeasurementError(LlamasrvError):
    """What was to be measured did not start, or did not do the work that it was given."""


class ResponseError(MeasurementError):
    """A server answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """A minimal client of an OpenAI-compatible server. `url` may end in /v1 or not."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port
        except ValueError as error:
            raise RequestError(f"{url} is not a URL: {error}.") from None
        self._connection_class = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.name = parts.netloc.rpartition("@")[2] + self._root

    def is_healthy(self) -> bool:
        with suppress(MeasurementError), self._response("/health"):
            return True
        return False

    def call(self, path: str, body: Json | None = None) -> Any:
        """GET `path`, or POST `body` to it, and return the JSON response."""
        with self._response(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: Json) -> list[tuple[float, Json]]:
        """Return each server-sent event with its seconds since the call. They are parsed only once all have arrived."""
        start, reads = time.perf_counter(), []
        with self._response(path, {**body, "stream": True}) as response:
            while data := response.read1():
                reads.append((time.perf_counter() - start, data))
            events, rest = [], b""
            for seconds, data in reads:
                *lines, rest = (rest + data).split(b"\n")
                payloads = (line[5:].strip() for line in lines if line.startswith(b"data:"))
                events += [(seconds, json.loads(payload)) for payload in payloads if payload.startswith(b"{")]
        for _, event in events:
            if "error" in event:
                raise MeasurementError(f"{self.name} failed in mid-stream: {cell_text(event['error'])[:300]}")
        return events

    @contextmanager
    def _response(self, path: str, body: Json | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(self._connection_class(*self._address, timeout=TIMEOUT_SECONDS)) as connection:
                data = None if body is None else json.dumps(body).encode()
                connection.request("POST" if data else "GET", self._root + path, data, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    reason = cell_text(response.read(300).decode(errors="replace"))
                    message = f"{self.name} answered {path} with status {response.status}: {reason}"
                    raise ResponseError(message, response.status)
                yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MeasurementError(f"{self.name} gave no usable answer to {path}: {error}") from None
