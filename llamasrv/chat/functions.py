"""Builds a tool definition from a typed Python function, for function calling."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import pydantic

from llamasrv.errors import RequestError

_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises):?$|:(?:param|returns?|raises)\b)", re.M)


class FunctionTool:
    """A Python function and its OpenAI-style tool definition."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        doc = inspect.getdoc(function) or ""
        try:
            self._parameters = list(inspect.signature(function, eval_str=True).parameters.values())
            self._model = self._arguments_model()
            schema = self._model.model_json_schema()
        except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
            raise RequestError(f"{self.name} cannot be a tool: {error}", "tools") from error
        # Titles repeat the names, and would cost prompt tokens.
        del schema["title"]
        for name, parameter in schema["properties"].items():
            parameter.pop("title", None)
            if description := _parameter_description(name, doc):
                parameter.setdefault("description", description)
        summary = _SECTION.split(doc, maxsplit=1)[0].strip()
        self.definition: dict[str, Any] = {
            "type": "function",
            "function": {"name": self.name, "description": summary, "parameters": schema},
        }

    def call(self, arguments: str) -> Any:
        """Validate the JSON `arguments` against the signature, call the function and return its result."""
        try:
            values = [value for _, value in self._model.model_validate_json(arguments or "{}")]
        except pydantic.ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            raise RequestError(f"Wrong arguments for {self.name}: {problems}", "arguments") from error
        pairs = list(zip(self._parameters, values, strict=True))
        return self.function(
            *(value for parameter, value in pairs if parameter.kind is not parameter.KEYWORD_ONLY),
            **{parameter.name: value for parameter, value in pairs if parameter.kind is parameter.KEYWORD_ONLY},
        )

    def _arguments_model(self) -> type[pydantic.BaseModel]:
        # Fields are numbered and aliased, since pydantic reserves names such as `schema` and `_id`.
        fields: dict[str, Any] = {}
        for parameter in self._parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"a model cannot fill in {parameter}; name each parameter")
            fields[f"field_{len(fields)}"] = (
                Any if parameter.annotation is parameter.empty else parameter.annotation,
                ... if parameter.default is parameter.empty else parameter.default,
            )
        aliases = {field: parameter.name for field, parameter in zip(fields, self._parameters, strict=True)}
        config = pydantic.ConfigDict(extra="forbid", alias_generator=aliases.__getitem__)
        return pydantic.create_model(self.name, __config__=config, **fields)


def function_tool(function: Callable[..., Any]) -> FunctionTool:
    """Build a tool from the name, signature and docstring of `function`."""
    return FunctionTool(function)


def _parameter_description(name: str, doc: str) -> str:
    """Extract one parameter's description from a Google-style or Sphinx-style docstring."""
    # Group 1 is the entry's indent. Group 2 is its text, with any following lines that are indented further.
    entry = rf"^( +|(?=:param ))(?::param (?:\S+ )?)?{name}(?: \(.*?\))?:(.*(?:\n\1 +\S.*)*)"
    found = re.search(entry, doc, re.M)
    return " ".join(found[2].split()) if found else ""
