"""The `defaults` option: what an `LLM`'s calls get for the options that they leave out."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from llamasrv import chat
from llamasrv._options import as_text, from_json
from llamasrv.chat.prompt.effort import Effort
from llamasrv.errors import RequestError
from llamasrv.native.sampling.options import SamplerChainOptions, Seed

logger = logging.getLogger("llamasrv")

_VARIABLES = "chat_template_kwargs"
# The template variables that `reasoning_effort` sets.
_REASONING_VARIABLES = ("enable_thinking", "reasoning_effort")
# The options and template variables that turn reasoning off, with the values that do.
_REASONING_OFF = {"reasoning_effort": "none", "reasoning_budget": 0, "enable_thinking": False}


class RequestDefaults(SamplerChainOptions, total=False):
    """The options that may have a default."""

    seed: Seed
    stop: Annotated[str | list[str] | None, Field(default=None, description="A stop string. Repeat it for several.")]
    max_tokens: Annotated[
        int | None, Field(default=None, ge=1, description="The most output tokens. Default: until the context is full.")
    ]
    system_prompt: Annotated[
        Annotated[str, AfterValidator(as_text)] | None,
        Field(default=None, description="The system message of each conversation that has none."),
    ]
    reasoning_effort: Annotated[
        Effort | None,
        BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
        Field(default=None, description="none, minimal, low, medium, high, xhigh or max. Default: the template's."),
    ]
    reasoning_budget: Annotated[int | None, Field(default=None, ge=0, description="The most reasoning tokens.")]
    chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        BeforeValidator(from_json),
        Field(default=None, description="Variables for the chat template, as a JSON object."),
    ]


def _only_given(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate without filling in the built-in defaults, which would hide those that the GGUF recommends."""
    if not isinstance(given, Mapping):
        return validate(given)
    present = {name: value for name, value in given.items() if value is not None}
    return {name: value for name, value in validate(present).items() if name in present}


Defaults = Annotated[RequestDefaults, WrapValidator(_only_given)]


def usable_defaults(defaults: RequestDefaults, chat_format: chat.ChatFormat, model_name: str) -> RequestDefaults:
    """Return `defaults`, less an effort if the model does not think. Raises for one that its template refuses."""

    def error_with(**options: Any) -> RequestError | None:
        try:
            chat_format.prepare([{"role": "user", "content": "Hi"}], chat.PromptOptions(**options))
        except RequestError as error:
            return error
        return None

    usable = defaults.copy()
    for name in ("reasoning_effort", _VARIABLES):
        # A template that fails without the option too is reported by the first chat.
        if name in defaults and (error := error_with(**{name: defaults.get(name)})) and not error_with():
            if error.param != "reasoning_effort":
                raise RequestError(f"The default {name} does not suit {model_name}: {error}", f"defaults.{name}")
            # This is no error, as one default may be given for several models.
            logger.warning("The default reasoning_effort has no effect on %s, which does not think.", model_name)
            del usable["reasoning_effort"]
    return usable


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in `given` that are not None, and `defaults` for the rest.

    Template variables are merged key by key. Several options control reasoning, so a default also gives way where it
    would overrule another of them in `given`.
    """
    given = {name: value for name, value in given.items() if value is not None}
    own_variables = given.get(_VARIABLES, {})
    if not isinstance(own_variables, Mapping):
        return {**defaults, **given}  # Validation refuses it.
    variables = defaults.get(_VARIABLES, {})
    if "reasoning_effort" in given:
        variables = {name: value for name, value in variables.items() if name not in _REASONING_VARIABLES}
    if any(value != _REASONING_OFF.get(name, value) for name, value in (*given.items(), *own_variables.items())):
        defaults, variables = _without_reasoning_off(defaults), _without_reasoning_off(variables)
    merged = {**defaults, **given}
    if _VARIABLES in merged:
        merged[_VARIABLES] = {**variables, **own_variables}
    return merged


def _without_reasoning_off(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if (name, value) not in _REASONING_OFF.items()}


@contextmanager
def with_system_prompt(
    messages: Sequence[Mapping[str, Any]], prompt: str | None
) -> Iterator[Sequence[Mapping[str, Any]]]:
    """Yield `messages`, after `prompt` if they have no system message. Errors keep the caller's own numbering."""
    if not (prompt and isinstance(messages, list | tuple) and messages) or has_system_message(messages):
        yield messages
        return
    try:
        yield [{"role": "system", "content": prompt}, *messages]
    except RequestError as error:
        if found := re.match(r"messages\[([1-9]\d*)\]", param := error.param or ""):
            place = f"messages[{int(found[1]) - 1}]"
            error.args, error.param = (str(error).replace(found[0], place, 1),), param.replace(found[0], place, 1)
        raise


def has_system_message(messages: object) -> bool:
    """Return whether `messages` is a conversation with a system message."""
    return isinstance(messages, list | tuple) and any(map(_is_system, messages))


def _is_system(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role") in ("system", "developer")
