"""Translates llama-server's and vLLM's spellings of fields into ours, before a body is validated.

`read_body` does this for every route. A spelling is translated only if the route declares our field and not that one.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from llamasrv._options import INT32_MAX
from llamasrv.errors import RequestError
from llamasrv.native.sampling.options import BANNED_BIAS

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "n_cmpl": "n",
    "repetition_penalty": "repeat_penalty",
    "reasoning_budget_tokens": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
    "thinking_token_budget": "reasoning_budget",
}
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_CONSTRAINTS = {
    "json_schema": "response_format",
    "guided_json": "response_format",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
}
_STRUCTURED_OUTPUTS = {"json": "response_format", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_TEMPLATE_VARIABLES = {"enable_thinking": (bool, "true or false"), "documents": (list, "a list")}
# Without these the reply would be wrong, and not only worded differently. An empty or false value asks for nothing.
_UNSUPPORTED = {
    "allowed_token_ids": "Use choices, regex or logit_bias.",
    "bad_words": "Ban their tokens with logit_bias.",
    "chat_template": "Start the server with --chat-template.",
    "grammar_lazy": "A grammar applies to the whole answer.",
    "lora": "Name the adapter in model, and give its strength as lora_scale.",
    "prompt_embeds": "Send text or token ids.",
    "structural_tag": "Use tools or a grammar.",
}


@dataclass
class Respelled:
    """What `respell` did to a body."""

    sources: dict[str, str] = field(default_factory=dict)
    """The client's name for each of our fields that it spelled differently."""
    ignored: list[str] = field(default_factory=list)
    """The fields that were dropped, because another overrides them or they have no counterpart."""

    def rename_param(self, error: RequestError) -> None:
        """Make an error about one of our fields name the one that the client sent."""
        param = error.param or ""
        if source := self.sources.get(param.partition(".")[0].partition("[")[0]):
            error.args, error.param = (str(error).replace(param, source, 1),), source


def respell(fields: dict[str, Any], declared: Collection[str]) -> Respelled:
    """Rewrite `fields`, a body without nulls, in the spellings of a route that has the `declared` fields.

    A value of the wrong type is moved as it is, for validation to refuse.
    """
    done = Respelled()
    foreign = fields.keys() - declared
    # Only the routes that generate declare `temperature`.
    if foreign and "temperature" in declared:
        for name in sorted(foreign & _UNSUPPORTED.keys()):
            _refuse_unless_empty(name, fields.pop(name), _UNSUPPORTED[name])
        _rename(fields, declared, done)
        _constraints(fields, declared, done)
        _template_variables(fields, declared, done)
        if "add_generation_prompt" in foreign and "messages" in declared:
            _generation_prompt(fields)
    _special_values(fields, declared)
    if "min_tokens" in foreign and "ignore_eos" in declared:
        _min_tokens(fields, done)
    return done


def _refuse_unless_empty(name: str, value: Any, advice: str) -> None:
    if value:
        raise RequestError(f"{name!r} is not supported. {advice}", name)


def _rename(fields: dict[str, Any], declared: Collection[str], done: Respelled) -> None:
    if "n_predict" in fields and "n_predict" not in declared and "max_tokens" in declared:
        # As in llama-server, it overrides OpenAI's names.
        limit = fields.pop("n_predict")
        done.ignored += [name for name in _TOKEN_LIMITS if fields.pop(name, limit) != limit]
        fields["max_tokens"], done.sources["max_tokens"] = limit, "n_predict"
    for theirs, ours in _RENAMED.items():
        if theirs in fields and theirs not in declared and ours in declared:
            value = fields.pop(theirs)
            if ours not in fields:
                fields[ours], done.sources[ours] = value, theirs
            elif fields[ours] != value:
                done.ignored.append(theirs)


def _constraints(fields: dict[str, Any], declared: Collection[str], done: Respelled) -> None:
    """Translate `json_schema`, vLLM's `structured_outputs`, and the `guided_*` fields that it had before."""
    asked = [
        (theirs, ours, fields.pop(theirs))
        for theirs, ours in _CONSTRAINTS.items()
        if theirs in fields and theirs not in declared and ours in declared
    ]
    if "structured_outputs" in fields and "structured_outputs" not in declared and "response_format" in declared:
        asked += _structured_outputs(fields.pop("structured_outputs"), done)
    for theirs, ours, value in asked:
        if value == "" and ours != "regex":
            continue
        # Clients of llama-server send these formats beside `json_schema`.
        is_replaceable = ours not in done.sources and fields.get(ours) in (
            "",
            {"type": "text"},
            {"type": "json_object"},
        )
        if ours in fields and not is_replaceable:
            raise RequestError(f"Give only one of {done.sources.get(ours, ours)} and {theirs}.", theirs)
        fields[ours], done.sources[ours] = _schema_format(value) if ours == "response_format" else value, theirs


def _structured_outputs(given: Any, done: Respelled) -> list[tuple[str, str, Any]]:
    """Return the client's name, our name and the value of each constraint in `given`."""
    if not isinstance(given, dict):
        raise RequestError("structured_outputs must be an object.", "structured_outputs")
    asked = []
    for name, value in given.items():
        path = f"structured_outputs.{name}"
        if name in _STRUCTURED_OUTPUTS and value is not None:
            asked.append((path, _STRUCTURED_OUTPUTS[name], value))
        elif name == "json_object" and value:
            asked.append((path, "response_format", {}))
        elif name == "structural_tag":
            _refuse_unless_empty(path, value, _UNSUPPORTED[name])
        elif value:
            done.ignored.append(path)
    return asked


def _schema_format(schema: Any) -> dict[str, Any]:
    """Return the `response_format` for a schema, which vLLM also takes as text."""
    if isinstance(schema, str):
        with suppress(ValueError):
            schema = from_json(schema, allow_inf_nan=False)
    return {"type": "json_object", "schema": schema}


def _template_variables(fields: dict[str, Any], declared: Collection[str], done: Respelled) -> None:
    """Move the fields that are variables of the chat template into `chat_template_kwargs`."""
    variables = fields.get("chat_template_kwargs", {})
    if "chat_template_kwargs" not in declared or not isinstance(variables, dict):
        return
    for name, (kind, wording) in _TEMPLATE_VARIABLES.items():
        if name not in fields or name in declared:
            continue
        if not isinstance(value := fields.pop(name), kind):
            raise RequestError(f"{name} must be {wording}.", name)
        fields["chat_template_kwargs"] = variables
        if variables.setdefault(name, value) != value:
            done.ignored.append(name)
        elif value is False and "reasoning_budget" in declared:
            # Some templates of models that think do not read the variable.
            fields.setdefault("reasoning_budget", 0)


def _generation_prompt(fields: dict[str, Any]) -> None:
    """Drop `add_generation_prompt`, which must be the opposite of `continue_final_message`."""
    if fields.pop("add_generation_prompt") is bool(fields.get("continue_final_message")):
        message = "add_generation_prompt must be false with continue_final_message, and true without it."
        raise RequestError(message, "add_generation_prompt")


def _min_tokens(fields: dict[str, Any], done: Respelled) -> None:
    """Honour a `min_tokens` that asks for exactly `max_tokens`, as benchmarks send it."""
    least, most = fields.pop("min_tokens"), fields.get("max_completion_tokens", fields.get("max_tokens"))
    if least and least == most and not fields.get("stop"):
        fields["ignore_eos"] = True
    elif least:
        done.ignored.append("min_tokens")


def _special_values(fields: dict[str, Any], declared: Collection[str]) -> None:
    """Translate the values that llama-server takes in fields of the same name."""
    for name in _TOKEN_LIMITS:
        if fields.get(name) == -1:
            # Removing the field would bring back a default limit. The context's length still limits the reply.
            fields[name] = INT32_MAX
    if fields.get("reasoning_budget") == -1:
        del fields["reasoning_budget"]
    if fields.get("continue_final_message") == "content":
        fields["continue_final_message"] = True
    if "logit_bias" in declared and isinstance(fields.get("logit_bias"), dict | list):
        fields["logit_bias"] = _logit_bias(fields["logit_bias"])


def _logit_bias(given: dict[str, Any] | list[Any]) -> dict[Any, Any]:
    """Return the biases by token. They may come as [token, bias] pairs, which add up, and `false` bans a token."""
    if isinstance(given, dict):
        return {token: BANNED_BIAS if bias is False else bias for token, bias in given.items()}
    biases: dict[int, float] = {}
    for index, pair in enumerate(given):
        match pair:
            case [int(token), False]:
                biases[token] = BANNED_BIAS
            case [int(token), int(bias) | float(bias)] if abs(bias) <= -BANNED_BIAS:
                biases[token] = max(BANNED_BIAS, biases.get(token, 0) + bias)
            case _:
                param = f"logit_bias[{index}]"
                raise RequestError(f"{param} must be [token id, bias or false]. For a text, tokenize it first.", param)
    return biases
