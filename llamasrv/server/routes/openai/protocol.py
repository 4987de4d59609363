"""The body fields and response parts that several OpenAI routes share."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Annotated, Any, Literal, Required

from pydantic import AfterValidator, Field, StrictInt, with_config
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from llamasrv import AsyncStream, Choice, Choices, Event, Gbnf, JsonSchema, Regex, Result
from llamasrv._options import STRICT_KEYS
from llamasrv.api.streams import event_bursts
from llamasrv.errors import RequestError
from llamasrv.server.http.encoding import PIECE_BYTES, sse
from llamasrv.server.http.responses import DONE, Json

Ignored = Annotated[Any, Field(description="Accepted, as it cannot change the output.")]


def refused(advice: str, *harmless: Any) -> AfterValidator:
    """Return the check of an `Unsupported` field, which passes only the `harmless` values."""

    def check(value: Any) -> Any:
        if value not in harmless:
            raise ValueError(f"This field is not supported. {advice}")
        return value

    return AfterValidator(check)


Unsupported = SkipJsonSchema[Any]
"""A field that would make the reply wrong if it were ignored. Declare it as `Annotated[Unsupported, refused(...)]`."""

ANY_OBJECT = {"type": "object"}
# The logprobs in one chunk of a stream, alternatives included.
MAX_CHUNK_LOGPROBS = 4096
_OPAQUE_FIELD = re.compile("encrypted_.*|id|.*_id|signature|cache_control")
_BASE64 = re.compile(r"\A(?:data:[^,]{0,99},)?[\w+/-]{1000}", re.ASCII)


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
    schema: Annotated[dict[str, Any] | None, Field(description="Beside either JSON type, as in llama-server.")]


@with_config(STRICT_KEYS)
class CommonFields(TypedDict, total=False):
    model: str
    stream: bool
    stream_options: StreamOptions
    response_format: ResponseFormat
    regex: Annotated[str, Field(description="The whole reply matches this regular expression.")]
    choices: Annotated[list[str], Field(description="The reply is one of these.")]
    grammar: Annotated[str, Field(description="The reply follows this GBNF grammar.")]
    stop_token_ids: Annotated[
        list[StrictInt], Field(description="Only tokens that end the model's generation anyway; for others use `stop`.")
    ]
    user: Ignored


@contextmanager
def renamed_error_params(fields: Mapping[str, str]) -> Iterator[None]:
    """Rename the `param` of a `RequestError` from the Python API's name (a key of `fields`) to the route's."""
    try:
        yield
    except RequestError as error:
        api_name = (error.param or "").partition("[")[0]
        error.param = fields.get(api_name, error.param)
        # A name of one word, such as "messages", may be an ordinary word of the message.
        if api_name in fields and "_" in api_name:
            error.args = (str(error).replace(api_name, fields[api_name]),)
        raise


def schema_constraint(named: NamedSchema) -> JsonSchema:
    """Return the constraint for a `json_schema` format. Without a schema, any object is allowed."""
    schema = named.get("schema")
    return JsonSchema(ANY_OBJECT if schema is None else schema, strict=named.get("strict") is not False)


def output_constraint(body: CommonFields) -> JsonSchema | Regex | Choices | Gbnf | None:
    """Return the structured output constraint that the body asks for, if any. Raises if it asks for several."""
    constraints: dict[str, JsonSchema | Regex | Choices | Gbnf] = {}
    wanted = body.get("response_format") or ResponseFormat(type="text")
    if wanted["type"] == "json_schema" and (named := wanted.get("json_schema")) is not None:
        constraints["response_format"] = schema_constraint(named)
    elif wanted["type"] == "json_schema" and wanted.get("schema") is None:
        raise RequestError("A response_format of type json_schema needs `json_schema`.", "response_format")
    elif wanted["type"] != "text":
        constraints["response_format"] = JsonSchema(wanted.get("schema") or ANY_OBJECT)
    if "regex" in body:
        constraints["regex"] = Regex(body["regex"])
    if "choices" in body:
        constraints["choices"] = Choices(body["choices"])
    if body.get("grammar"):
        constraints["grammar"] = Gbnf(body["grammar"])
    if len(constraints) > 1:
        raise RequestError(f"Give only one of {' and '.join(constraints)}.", next(iter(constraints)))
    return next(iter(constraints.values()), None)


def hosted_as_text(item: Json) -> Json:
    """Return a text part that reports what another provider's own tool did, in a history that began there."""

    def readable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: readable(child) for key, child in value.items() if not _OPAQUE_FIELD.fullmatch(key)}
        if isinstance(value, list):
            return list(map(readable, value))
        return "..." if isinstance(value, str) and _BASE64.search(value) else value

    return {"type": "text", "text": f"[A hosted tool's record: {json.dumps(readable(item), ensure_ascii=False)}]"}


def probabilities(choice: Choice) -> Json:
    """Return the field that a reply has if it is one of the request's `choices`."""
    return {} if choice.probabilities is None else {"probabilities": choice.probabilities}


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
        "predicted_n": used.completion_tokens,
        "predicted_ms": times.decode * 1000,
        "predicted_per_second": times.tokens_per_second,
        "forward_passes": times.passes,
        "draft_n": times.drafted,
        "draft_n_accepted": times.accepted,
    }


async def encode_stream(
    stream: AsyncStream, encode: Callable[[Event], bytes], first_chunk: bytes = b""
) -> AsyncGenerator[bytes, None]:
    """Yield the encoded events of `stream`. Those that are ready together are joined, as each write is costly."""
    async with stream, aclosing(event_bursts(stream)) as bursts:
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


def final_chunks(head: Json, final: Json, result: Result, body: CommonFields) -> bytes:
    """Return the end of a stream: the last choice's final chunk, the usage chunk if asked for, and `[DONE]`."""
    chunks = sse({**head, "choices": [final], "timings": timings(result)})
    if body.get("stream_options", {}).get("include_usage"):
        chunks += sse({**head, "choices": [], "usage": usage(result), "timings": timings(result)})
    return chunks + DONE
