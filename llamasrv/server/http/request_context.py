"""The state of one HTTP request: its id, its reservation, its model and its generation."""

from __future__ import annotations

import re
import secrets
from concurrent.futures import Executor
from time import perf_counter
from typing import Any

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import Scope

from llamasrv.api import streams
from llamasrv.api.output.processor import OutputProcessor
from llamasrv.api.results import T
from llamasrv.server.http.admission import AdmissionLimits, Reservation
from llamasrv.server.registry.entry import ModelEntry

CLIENT_CLOSED_REQUEST = 499
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class RequestContext:
    """The state of one request, from its first byte to the last byte of its response."""

    def __init__(self, scope: Scope, limits: AdmissionLimits) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        self.id = offered if _USABLE_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"
        self.start = perf_counter()
        self.status = CLIENT_CLOSED_REQUEST
        """How it ended, which for a stream may differ from the status that was sent."""
        self.reservation = Reservation(limits)
        self.executor: Executor | None = None
        """The threads that prepare it, which its body decides."""
        self.model: ModelEntry | None = None
        self.model_name = ""
        """The name that the request asked for, which may be a LoRA adapter's."""
        self._generation: OutputProcessor[Any] | None = None

    def acquire_model(self, name: str, model: ModelEntry) -> None:
        """Keep `model` from being unloaded until the last byte of the response is out."""
        self.model_name, self.model = name, model
        model.ref_count += 1

    async def admit(self, stream: streams.AsyncStream[T]) -> streams.AsyncStream[T]:
        """Start `stream` if the queue has capacity for its choices. Raises for bad input, or a 429."""
        generation = await stream.prepare(self.executor)
        self.reservation.reserve_sequences(len(generation.handle.ids))
        self._generation = generation
        return await stream

    def counts(self) -> dict[str, int]:
        """Return the token counts for the log and the metrics. They include tokens that the client never read."""
        if not self._generation:
            return {}
        usage, choices = self._generation.usage(), self._generation.handle.usage()
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": sum(choice.completion_tokens for choice in choices),
        }
        if first_tokens := [choice.first_token for choice in choices if choice.first_token]:
            counts["first_token_ms"] = round((min(first_tokens) - self.start) * 1000)
        return counts

    def close(self) -> None:
        """Release the reservation and the model."""
        self.reservation.release()
        if self.model:
            self.model.release()
        # A connection's timers keep this object, and must not keep the samplers with it.
        self._generation = None


def request_context(request: Request) -> RequestContext:
    """Return the context that `RequestMiddleware` gave the request."""
    found: RequestContext = request.state.request_context
    return found
