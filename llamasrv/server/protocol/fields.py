"""The body fields that several routes share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Required

from pydantic import AfterValidator, Field, StrictInt, with_config
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from llamasrv import Choices, Gbnf, JsonSchema, Regex
from llamasrv._options import StrictDict
from llamasrv.api.options import MAX_TOP_LOGPROBS, ChatFormatOptions, ReturnProgress
from llamasrv.errors import RequestError
from llamasrv.server.http.responses import Json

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
# OpenAI's limit on the inputs to embed at once. The response grows by a whole vector for each, however short.
MAX_INPUTS = 2048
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


class CommonFields(StrictDict, total=False):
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


@with_config(extra="ignore")
class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Prediction(TypedDict):
    type: Literal["content"]
    content: str | list[TextPart]


class ChatBody(CommonFields, ChatFormatOptions, total=False):
    messages: Required[Annotated[list[dict[str, Any]], Field(examples=[[{"role": "user", "content": "Hello"}]])]]
    tools: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=0)]
    logprobs: bool
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
    prediction: Prediction
    return_progress: ReturnProgress
    modalities: list[Literal["text"]]
    verbosity: Annotated[str, Field(description="Ignored: ask for a length in the prompt.")]
    metadata: Ignored
    store: Ignored
    service_tier: Ignored
    safety_identifier: Ignored
    prompt_cache_key: Ignored
    prompt_cache_options: Ignored
    prompt_cache_retention: Ignored
    functions: Annotated[Unsupported, refused("Use tools.", [])]
    function_call: Annotated[Unsupported, refused("Use tool_choice.", "none", "auto")]
    audio: Annotated[Unsupported, refused("The reply is text only.")]
    web_search_options: Annotated[Unsupported, refused("Offer a search function in tools.")]
    moderation: Annotated[Unsupported, refused("No moderation model runs here.")]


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


def logprobs_option(body: Mapping[str, Any]) -> int | None:
    """Return the Python API's `logprobs` for a body whose `logprobs` is a switch and `top_logprobs` a count."""
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return body.get("top_logprobs", 0) if body.get("logprobs") else None


def hosted_as_text(item: Json) -> Json:
    """Return a text part that reports what another provider's own tool did, in a history that began there."""

    def readable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: readable(child) for key, child in value.items() if not _OPAQUE_FIELD.fullmatch(key)}
        if isinstance(value, list):
            return list(map(readable, value))
        return "..." if isinstance(value, str) and _BASE64.search(value) else value

    return {"type": "text", "text": f"[A hosted tool's record: {json.dumps(readable(item), ensure_ascii=False)}]"}
