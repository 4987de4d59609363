"""The parts of replies that several routes share."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace

from fastapi import Request, Response

from llamasrv import AsyncStream, Choice, Event, Result
from llamasrv.server.http.encoding import PIECE_BYTES, LazyList, sse
from llamasrv.server.http.responses import DONE, Json, lazy_json_response
from llamasrv.server.protocol.fields import CommonFields

# The logprobs in one chunk of a stream, alternatives included.
MAX_CHUNK_LOGPROBS = 4096


def probabilities(choice: Choice) -> Json:
    """Return the field that a reply has if it is one of the request's `choices`."""
    return {} if choice.probabilities is None else {"probabilities": choice.probabilities}


def prompt_progress(event: Event) -> Json:
    """Return llama-server's field for an event that has `progress`, and nothing for any other."""
    if not event.progress:
        return {}
    total, cached, processed, seconds = event.progress
    return {
        "prompt_progress": {"total": total, "cache": cached, "processed": processed, "time_ms": round(1000 * seconds)}
    }


def usage(result: Result) -> Json:
    """Return OpenAI's `usage` object."""
    used = result.usage
    return {
        "prompt_tokens": used.prompt_tokens,
        "completion_tokens": used.completion_tokens,
        "total_tokens": used.total_tokens,
        "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": used.accepted_prediction_tokens,
            "rejected_prediction_tokens": used.rejected_prediction_tokens,
        },
    }


def timings(result: Result) -> Json:
    """Return the `timings` object. It uses llama-server's names, so that tools which show those work."""
    used, times = result.usage, result.timings
    computed = used.prompt_tokens - used.cached_tokens
    return {
        "queue_ms": times.queue * 1000,
        "cache_n": used.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": times.prefill * 1000,
        "prompt_per_second": computed / times.prefill if times.prefill else 0.0,
        "prompt_per_token_ms": times.prefill * 1000 / max(1, computed),
        "predicted_n": used.completion_tokens,
        "predicted_ms": times.decode * 1000,
        "predicted_per_second": times.tokens_per_second,
        "predicted_per_token_ms": 1000 / times.tokens_per_second if times.tokens_per_second else 0.0,
        "forward_passes": times.passes,
        "draft_n": times.drafted,
        "draft_n_accepted": times.accepted,
    }


async def encode_stream(
    stream: AsyncStream, encode: Callable[[Event], bytes], first_chunk: bytes = b""
) -> AsyncGenerator[bytes, None]:
    """Yield the encoded events of `stream`. Those that are ready together are joined, as each write is costly."""
    async with stream, aclosing(stream.bursts()) as bursts:
        if first_chunk:
            yield first_chunk
        async for events in bursts:
            data = bytearray()
            while events:
                event = events.popleft()
                for part in _split_logprobs(event) if event.logprobs else (event,):
                    data += encode(part)
                    if len(data) >= PIECE_BYTES:
                        yield bytes(data)
                        data.clear()
            if data:
                yield bytes(data)


def _split_logprobs(event: Event) -> Iterator[Event]:
    """Yield `event` in parts of at most `MAX_CHUNK_LOGPROBS`. The first has the text, the last the finish reason."""
    entries = event.logprobs
    size = MAX_CHUNK_LOGPROBS // (1 + len(entries[-1].top))
    if len(entries) <= size:
        yield event
        return
    yield replace(event, logprobs=entries[:size], finish_reason=None)
    for start in range(size, len(entries), size):
        finish_reason = event.finish_reason if start + size >= len(entries) else None
        yield Event(event.choice, logprobs=entries[start : start + size], finish_reason=finish_reason)


def whole_response(request: Request, head: Json, choices: LazyList, result: Result) -> Response:
    """Return a completion that is not streamed."""
    return lazy_json_response(request, {**head, "choices": choices, "usage": usage(result), "timings": timings(result)})


def final_chunks(head: Json, final: Json, result: Result, body: CommonFields) -> bytes:
    """Return the end of a stream: the last choice's final chunk, the usage chunk if asked for, and `[DONE]`."""
    chunks = sse({**head, "choices": [final], "timings": timings(result)})
    if body.get("stream_options", {}).get("include_usage"):
        chunks += sse({**head, "choices": [], "usage": usage(result), "timings": timings(result)})
    return chunks + DONE
