"""`/v1/completions`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Required

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from llamasrv import AsyncStream, Event, Logprob
from llamasrv._options import only
from llamasrv.api.options import Alternatives, CompletionOptions, ReturnProgress, SharedOptions
from llamasrv.api.output.openai_format import envelope
from llamasrv.engine.output.detokenizer import Detokenizer
from llamasrv.errors import RequestError
from llamasrv.server.http.encoding import LazyList, sse
from llamasrv.server.http.responses import Json, event_stream
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import CommonFields, output_constraint
from llamasrv.server.protocol.replies import encode_stream, final_chunks, probabilities, prompt_progress, whole_response
from llamasrv.server.routes import dependencies

router = APIRouter()

# OpenAI's default on this route alone.
DEFAULT_MAX_TOKENS = 16


class CompletionBody(CommonFields, SharedOptions, total=False):
    prompt: Required[
        Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], Field(examples=["Once upon a time"])]
    ]
    echo: bool
    return_progress: ReturnProgress
    logprobs: Alternatives
    best_of: Annotated[int, Field(description="Only where it equals `n`.")]
    suffix: Annotated[str, Field(description="Fill in the middle: the text that follows the completion.")]


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def create_completion(request: Request) -> Response:
    """OpenAI's text completions: no chat template is applied."""
    body = await read_body(request, CompletionBody)
    if body.get("best_of", 1) not in (1, body.get("n", 1)):
        raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick one.", "best_of")
    model, llm, overrides = await dependencies.llm_for(request, body)
    # Clients send an empty suffix to models that cannot fill in the middle, too.
    given = {"max_tokens": DEFAULT_MAX_TOKENS, **body, **overrides, "suffix": body.get("suffix") or None}
    options = only(CompletionOptions, given)
    stream = llm.aio.stream_complete(body["prompt"], output=output_constraint(body), **options)
    header = envelope("cmpl", "text_completion", model)
    if body.get("stream"):
        return event_stream(request, _chunks(await dependencies.start(request, stream), header, body))
    result = await dependencies.wait(request, stream)

    def whole_choice(index: int) -> Json:
        choice = result.choices[index]
        logprobs = _logprobs(choice.logprobs, Detokenizer(), body)
        return _choice(index, choice.text, logprobs, choice.finish_reason) | probabilities(choice)

    return whole_response(request, header, LazyList(whole_choice, range(len(result.choices))), result)


def _choice(index: int, text: str, logprobs: Json | None, finish_reason: str | None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}


def _token_name(entry: Logprob) -> str:
    """Return a token's text, or its escaped bytes if it is only part of a character.

    Tokens are keys of `top_logprobs`, so those must not all become U+FFFD.
    """
    return entry.text if entry.text.encode() == entry.bytes else "bytes:" + "".join(f"\\x{b:02x}" for b in entry.bytes)


def _logprobs(entries: Sequence[Logprob], detokenizer: Detokenizer, body: CompletionBody) -> Json | None:
    """Return the `logprobs` object, if asked for. `detokenizer` tracks the text offset across chunks."""
    if "logprobs" not in body:
        return None

    def offset(entry: Logprob) -> int:
        seen = detokenizer.seen
        detokenizer.feed(entry.bytes)
        return seen

    return {
        "tokens": LazyList(_token_name, entries, batch=1024),
        "token_logprobs": LazyList(lambda entry: entry.logprob, entries, batch=1024),
        "top_logprobs": LazyList(_alternatives, entries, batch=16),
        "text_offset": LazyList(offset, entries, batch=1024),
    }


def _alternatives(entry: Logprob) -> Json | None:
    # OpenAI always lists the chosen token among them.
    return None if entry.logprob is None else {_token_name(other): other.logprob for other in (*entry.top, entry)}


def _chunks(stream: AsyncStream, header: Json, body: CompletionBody) -> AsyncGenerator[bytes, None]:
    """Return the server-sent events of a streamed completion."""
    detokenizers = defaultdict[int, Detokenizer](Detokenizer)
    unfinished = len(stream.result.choices)

    def encode(event: Event) -> bytes:
        nonlocal unfinished
        if event.progress:
            return sse({**header, "choices": [_choice(event.choice, "", None, None)], **prompt_progress(event)})
        logprobs = _logprobs(event.logprobs, detokenizers[event.choice], body)
        choice = _choice(event.choice, event.text, logprobs, event.finish_reason)
        if event.finish_reason and "choices" in body:
            choice |= probabilities(stream.result.choices[event.choice])
        unfinished -= bool(event.finish_reason)
        if not unfinished:
            return final_chunks(header, choice, stream.result, body)
        return sse({**header, "choices": [choice]}) if event.text or event.logprobs or event.finish_reason else b""

    return encode_stream(stream, encode)
