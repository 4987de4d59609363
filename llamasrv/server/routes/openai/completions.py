"""`/v1/completions`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Literal, Required

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, with_config

from llamasrv import AsyncStream, Event, Logprob
from llamasrv.api.options import Alternatives, CompletionOptions, SharedOptions
from llamasrv.api.wire import envelope
from llamasrv.engine.text import TextStream
from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS, only
from llamasrv.server import lookup
from llamasrv.server.bodies import documented, read_body
from llamasrv.server.openai_shared import WireFields, encoded, last_chunks, output_form, timings, usage
from llamasrv.server.replies import Json, event_stream, json_reply, sse, unless_client_leaves

router = APIRouter()

# OpenAI's default on this route alone.
DEFAULT_MAX_TOKENS = 16


@with_config(STRICT_KEYS)
class CompletionBody(WireFields, SharedOptions, total=False):
    prompt: Required[
        Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], Field(examples=["Once upon a time"])]
    ]
    echo: bool
    logprobs: Alternatives
    best_of: Annotated[int, Field(description="Only where it equals `n`.")]
    suffix: Literal[""]


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def create_completion(request: Request) -> Response:
    """OpenAI's text completions: no chat template is applied."""
    body = await read_body(request, CompletionBody)
    if body.get("best_of", 1) not in (1, body.get("n", 1)):
        raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick one.", "best_of")
    model, llm, scope = await lookup.generator(request, body)
    options = only(CompletionOptions, {"max_tokens": DEFAULT_MAX_TOKENS, **body, **scope})
    stream = llm.aio.stream_complete(body["prompt"], output=output_form(body), **options)
    head = envelope("cmpl", "text_completion", model)
    if body.get("stream"):
        return event_stream(request, _chunks(await stream, head, body))
    result = await unless_client_leaves(request, stream.wait())
    choices = [
        _choice(index, choice.text, _logprobs(choice.logprobs, TextStream(), body), choice.finish_reason)
        for index, choice in enumerate(result.choices)
    ]
    return json_reply({**head, "choices": choices, "usage": usage(result), "timings": timings(result)})


def _choice(index: int, text: str, logprobs: Json | None, finish_reason: str | None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}


def _name(entry: Logprob) -> str:
    """Tokens are keys here, so the parts of a character must not all become the same replacement mark."""
    return entry.text if entry.text.encode() == entry.bytes else "bytes:" + "".join(f"\\x{b:02x}" for b in entry.bytes)


def _logprobs(entries: Sequence[Logprob], so_far: TextStream, body: CompletionBody) -> Json | None:
    if "logprobs" not in body:
        return None
    offsets = []
    for entry in entries:
        offsets.append(so_far.seen)
        so_far.feed(entry.bytes)
    return {
        "tokens": list(map(_name, entries)),
        "token_logprobs": [entry.logprob for entry in entries],
        # OpenAI always lists the chosen token among the alternatives.
        "top_logprobs": [
            None if entry.logprob is None else {_name(other): other.logprob for other in (*entry.top, entry)}
            for entry in entries
        ],
        "text_offset": offsets,
    }


def _chunks(stream: AsyncStream, head: Json, body: CompletionBody) -> AsyncGenerator[bytes, None]:
    texts = defaultdict[int, TextStream](TextStream)
    unfinished = len(stream.result.choices)

    def encode(event: Event) -> bytes:
        nonlocal unfinished
        logprobs = _logprobs(event.logprobs, texts[event.choice], body)
        choice = _choice(event.choice, event.text, logprobs, event.finish_reason)
        unfinished -= bool(event.finish_reason)
        if not unfinished:
            return last_chunks(head, choice, stream.result, body)
        return sse({**head, "choices": [choice]}) if event.text or event.logprobs or event.finish_reason else b""

    return encoded(stream, encode)
