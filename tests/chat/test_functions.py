from typing import Annotated, Literal

import pydantic
import pytest

from llamasrv.chat import PromptOptions, function_tool
from llamasrv.errors import RequestError


class Place(pydantic.BaseModel):
    city: str


def forecast(
    place: Place, /, days: Annotated[int, pydantic.Field(ge=1)] = 1, *, schema: Literal["C", "F"] = "C"
) -> tuple:
    """Get the forecast.

    Args:
        days: How far ahead,
            from today.
        schema (str): The unit.
    """
    return place, days, schema


def test_the_definition_comes_from_signature_and_docstring(smol):
    definition = function_tool(forecast).definition
    function = definition["function"]
    assert (function["name"], function["description"]) == ("forecast", "Get the forecast.")
    assert function["parameters"]["required"] == ["place"]
    assert function["parameters"]["properties"] == {
        "place": {"$ref": "#/$defs/Place"},
        "days": {"type": "integer", "minimum": 1, "default": 1, "description": "How far ahead, from today."},
        "schema": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "The unit."},
    }
    assert smol.prepare([{"role": "user", "content": "Hi"}], PromptOptions([definition])).constraint


def test_sphinx_docstrings_describe_parameters_too():
    def double(x: int):
        """Double it.

        :param x: A number.
        :returns: Twice that.
        """

    function = function_tool(double).definition["function"]
    assert (function["description"], function["parameters"]["properties"]["x"]["description"]) == (
        "Double it.",
        "A number.",
    )


def test_a_call_gets_typed_arguments():
    assert function_tool(forecast).call('{"place": {"city": "Oslo"}, "schema": "F"}') == (Place(city="Oslo"), 1, "F")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [("{}", "place: Field required"), ('{"place": {"city": "Oslo"}, "days": 0}', "days"), ('{"pl', "Invalid JSON")],
)
def test_wrong_arguments_never_reach_the_function(arguments, problem):
    with pytest.raises(RequestError, match=problem):
        function_tool(forecast).call(arguments)


def test_a_function_that_a_model_cannot_call_is_refused():
    with pytest.raises(RequestError, match=r"\*numbers"):
        function_tool(lambda *numbers: sum(numbers))
