"""The wire fields and translations that several routes have in common."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Annotated, Any, Literal, Required

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import AsyncStream, Choices, Event, Gbnf, JsonSchema, Regex, Result
from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS
from llamasrv.server.replies import DONE, Json, sse

Ignored = Annotated[Any, Field(description="Accepted, as it cannot change the output.")]

ANY_OBJECT = {"type": "object"}


class StreamOptions(TypedDict, total=False):
    include_usage: bool | None
    include_obfuscation: Ignored


class NamedSchema(TypedDict, total=False):
    schema: dict[str, Any] | None
    strict: bool | None
    name: str
    description: Annotated[str | None, Field(description="The model sees neither this nor the schema.")]


class ResponseFormat(TypedDict, total=False):
    type: Required[Literal["text", "json_object", "json_schema"]]
    json_schema: NamedSchema | None
    schema: Annotated[dict[str, Any] | None, Field(description="Beside `json_object`, as llama-server takes it.")]


@with_config(STRICT_KEYS)
class WireFields(TypedDict, total=False):
    model: str
    stream: bool
    stream_options: StreamOptions
    response_format: ResponseFormat
    regex: Annotated[str, Field(description="The whole reply matches this regular expression.")]
    choices: Annotated[list[str], Field(description="The reply is one of these.")]
    grammar: Annotated[str, Field(description="The reply follows this GBNF grammar.")]
    user: Ignored


@contextmanager
def renaming(fields: Mapping[str, str]) -> Iterator[None]:
    """Has an error blame the route's own field, where the Python API has another name for it, or none."""
    try:
        yield
    except RequestError as error:
        ours = (error.param or "").partition("[")[0]
        error.param = fields.get(ours, error.param)
        # A name of one word, such as "messages", may stand in the text as a plain word.
        if ours in fields and "_" in ours:
            error.args = (str(error).replace(ours, fields[ours]),)
        raise


def schema_form(named: NamedSchema) -> JsonSchema:
    schema = named.get("schema")
    return JsonSchema(ANY_OBJECT if schema is None else schema, strict=named.get("strict") is not False)


def output_form(body: WireFields) -> JsonSchema | Regex | Choices | Gbnf | None:
    forms: dict[str, JsonSchema | Regex | Choices | Gbnf] = {}
    wanted = body.get("response_format") or ResponseFormat(type="text")
    if wanted["type"] == "json_schema":
        if (named := wanted.get("json_schema")) is None:
            raise RequestError("A response_format of type json_schema needs `json_schema`.", "response_format")
        forms["response_format"] = schema_form(named)
    elif wanted["type"] == "json_object":
        forms["response_format"] = JsonSchema(wanted.get("schema") or ANY_OBJECT)
    if "regex" in body:
        forms["regex"] = Regex(body["regex"])
    if "choices" in body:
        forms["choices"] = Choices(body["choices"])
    if body.get("grammar"):
        forms["grammar"] = Gbnf(body["grammar"])
    if len(forms) > 1:
        raise RequestError(f"Give only one of {' and '.join(forms)}.", next(iter(forms)))
    return next(iter(forms.values()), None)


def usage(result: Result) -> Json:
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
    """Under llama-server's names, so that tools which show its timings show ours."""
    used, took = result.usage, result.timings
    computed = used.prompt_tokens - used.cached_tokens
    return {
        "queue_ms": took.queue * 1000,
        "cache_n": used.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": took.prefill * 1000,
        "prompt_per_second": computed / took.prefill if took.prefill else 0.0,
        "predicted_n": used.completion_tokens,
        "predicted_ms": took.decode * 1000,
        "predicted_per_second": took.tokens_per_second,
        "forward_passes": took.passes,
        "draft_n": took.drafted,
        "draft_n_accepted": took.accepted,
    }


async def encoded(
    stream: AsyncStream, encode: Callable[[Event], bytes], opening: bytes = b""
) -> AsyncGenerator[bytes, None]:
    """Events that are ready together make one write, since each costs far more than encoding an event does."""
    async with stream, aclosing(stream._bursts()) as bursts:
        if opening:
            yield opening
        async for burst in bursts:
            data = b"".join(map(encode, burst))
            burst.clear()
            if data:
                yield data


def last_chunks(head: Json, final: Json, result: Result, body: WireFields) -> bytes:
    """The chunk that finishes the last choice, with the timings; the usage chunk if it was asked for; the end."""
    closing = sse({**head, "choices": [final], "timings": timings(result)})
    if body.get("stream_options", {}).get("include_usage"):
        closing += sse({**head, "choices": [], "usage": usage(result), "timings": timings(result)})
    return closing + DONE
