"""Translates a generation into the reply of `/completion` or `/infill`, whole or as server-sent events."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import getitem

from fastapi import Request, Response

from llamasrv import LLM, AsyncStream, Event, Logprob, Result
from llamasrv.engine.core import RequestHandle
from llamasrv.engine.stats import SequenceUsage
from llamasrv.server.http.encoding import LazyList, Parts, sse, sse_parts
from llamasrv.server.http.responses import Json, cancel_on_disconnect, event_stream, lazy_json_response
from llamasrv.server.protocol.replies import prompt_progress
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.llamacpp.line_limits import LineLimits
from llamasrv.server.routes.llamacpp.props import generation_settings
from llamasrv.server.routes.llamacpp.request import CompletionFields

# Clients may send `id_slot` back to ask for a slot, and this value asks for none.
_NO_SLOT = -1


@dataclass
class _Choice:
    """What has been kept of one choice."""

    limits: LineLimits
    texts: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None


class CompletionReply:
    """Reads one generation, and writes llama-server's documents for it. `prompts` has the text of each prompt."""

    _stream: AsyncStream
    _handle: RequestHandle
    _choices: list[_Choice]
    _result: Result | None = None

    def __init__(self, model: str, llm: LLM, body: CompletionFields, prompts: Sequence[str]) -> None:
        self._model = model
        self._llm = llm
        self._body = body
        self._prompts = prompts
        self._limits = body.get("n_indent", 0), body.get("t_max_predict_ms", 0)

    async def send(self, request: Request, stream: AsyncStream) -> Response:
        """Run `stream` and return its response: one document, a list of them for several choices, or events."""
        self._stream = await dependencies.start(request, stream)
        self._handle = (await stream.prepare()).handle
        self._choices = [_Choice(LineLimits(*self._limits)) for _ in self._handle.ids]
        if self._body.get("stream"):
            return event_stream(request, self._chunks())
        await cancel_on_disconnect(request, self._read_all())
        documents = LazyList(self._final, range(len(self._choices)))
        return lazy_json_response(request, documents if len(self._choices) > 1 else self._final(0))

    async def _read_all(self) -> None:
        if max(self._limits) <= 0:
            await self._stream.wait()  # This wakes only at the end, and leaves the events to be read.
        async with aclosing(self.bursts()) as bursts:
            async for _ in bursts:
                pass

    async def bursts(self) -> AsyncGenerator[list[Event], None]:
        """Record and yield the events that are ready together, cut to the limits. It stops with the last choice."""
        unfinished = len(self._choices)
        async with self._stream, aclosing(self._stream.bursts()) as bursts:
            async for events in bursts:
                kept = []
                while events:
                    event = events.popleft()
                    if (choice := self._choices[event.choice]).finish_reason:
                        continue
                    event.text, is_cut = choice.limits.feed(event.text)
                    choice.finish_reason = event.finish_reason = "length" if is_cut else event.finish_reason
                    choice.texts.append(event.text)
                    choice.tokens += event.tokens
                    choice.logprobs += event.logprobs
                    unfinished -= bool(event.finish_reason)
                    kept.append(event)
                yield kept
                if not unfinished:
                    return

    async def _chunks(self) -> AsyncGenerator[bytes | Parts, None]:
        counts = [0] * len(self._choices)
        async with aclosing(self.bursts()) as bursts:
            async for events in bursts:
                parts: Parts = []
                for event in events:
                    counts[event.choice] += len(event.tokens)
                    if event.text or event.tokens or event.logprobs or event.progress:
                        partial = self._partial(event, counts[event.choice])
                        parts += sse_parts(partial) if event.logprobs else [sse(partial)]
                    if event.finish_reason:
                        parts += sse_parts(self._final(event.choice))
                if parts:
                    yield parts

    def _partial(self, event: Event, n_generated: int) -> Json:
        return {
            "index": event.choice,
            "content": event.text,
            "tokens": event.tokens,
            "stop": False,
            "id_slot": _NO_SLOT,
            "tokens_predicted": n_generated,
            "tokens_evaluated": self._usage(event.choice).prompt_tokens,
            **_probabilities(event.logprobs),
            **prompt_progress(event),
        }

    def _final(self, index: int) -> Json:
        choice, usage, is_whole = self._choices[index], self._usage(index), not self._body.get("stream")
        text, length = "".join(choice.texts), usage.prompt_tokens + len(choice.tokens)
        stop_string = self._stop_string(index) if choice.finish_reason == "stop" and self._body.get("stop") else None
        document = {
            "index": index,
            "content": text if is_whole else "",
            "tokens": choice.tokens if is_whole and self._body.get("return_tokens") else [],
            "id_slot": _NO_SLOT,
            "stop": True,
            "model": self._model,
            "tokens_predicted": len(choice.tokens),
            "tokens_evaluated": usage.prompt_tokens,
            "generation_settings": self._settings,
            "prompt": self._prompts[index // self._body.get("n", 1)],
            "has_new_line": "\n" in text,
            "truncated": choice.finish_reason == "length" and length >= self._llm.n_ctx,
            "stop_type": "limit" if choice.finish_reason == "length" else "word" if stop_string else "eos",
            "stopping_word": stop_string or "",
            # What the KV cache holds afterwards: the last token has not been computed.
            "tokens_cached": max(usage.prompt_tokens, length - 1),
            "timings": _timings(usage),
            **_probabilities(choice.logprobs if is_whole else ()),
        }
        return _selected(document, paths) if (paths := self._body.get("response_fields")) else document

    def _usage(self, index: int) -> SequenceUsage:
        return self._handle.output_queue.usage[index]

    @cached_property
    def _settings(self) -> Json:
        return generation_settings(self._llm, self._body)

    def _stop_string(self, index: int) -> str | None:
        # Building a result takes time for each choice, so one is kept for as long as it has the answer.
        if not (self._result and self._result.choices[index].finish_reason):
            self._result = self._stream.result
        return self._result.choices[index].stop_string


def _selected(document: Json, paths: Sequence[str]) -> Json:
    """Return the values at `paths`, each under its whole path. One that leads nowhere is left out."""
    selected = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            selected[path] = reduce(getitem, path.split("/"), document)
    return selected


def _probabilities(entries: Sequence[Logprob]) -> Json:
    def scored(entry: Logprob) -> Json:
        return {"id": entry.token, "token": entry.text, "bytes": list(entry.bytes), "logprob": entry.logprob}

    def with_alternatives(entry: Logprob) -> Json:
        return scored(entry) | {"top_logprobs": list(map(scored, entry.top))}

    return {"completion_probabilities": LazyList(with_alternatives, entries)} if entries else {}


def _timings(usage: SequenceUsage) -> Json:
    """Return one choice's `timings`."""
    admitted = usage.admitted or usage.arrived
    ended = max(admitted, usage.last_token)
    first_token = usage.first_token or ended

    def phase(name: str, count: int, timed: int, seconds: float) -> Json:
        return {
            f"{name}_n": count,
            f"{name}_ms": seconds * 1000,
            f"{name}_per_token_ms": seconds * 1000 / timed if timed else 0.0,
            f"{name}_per_second": timed / seconds if seconds else 0.0,
        }

    computed, generated = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "cache_n": usage.cached_tokens,
        **phase("prompt", computed, computed, first_token - admitted),
        **phase("predicted", generated, max(0, generated - usage.first_tokens), ended - first_token),
        **({"draft_n": usage.drafted, "draft_n_accepted": usage.accepted} if usage.drafted else {}),
    }
