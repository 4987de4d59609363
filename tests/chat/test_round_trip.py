import json

import pytest

from llamasrv import LLM

pytestmark = pytest.mark.slow
GREEDY = {"temperature": 0, "max_tokens": 60}


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"{city}: 7 degrees Celsius, light rain"


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


TOOLS = [get_weather, multiply]


@pytest.fixture(scope="module")
def llm():
    with LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0", n_ctx=2048) as llm:
        yield llm


@pytest.mark.parametrize(
    ("question", "answer"), [("What is the weather in Oslo?", "7 degrees"), ("What is 1234 times 567?", "699678")]
)
def test_the_model_calls_a_tool_and_answers_from_its_result(llm, question, answer):
    result = llm.run_tools(question, tools=TOOLS, max_rounds=2, **GREEDY)
    assert answer in result.text.replace(",", "")


def test_calls_in_parallel(llm):
    result = llm.chat("What is the weather in Paris and in Rome?", tools=TOOLS, **GREEDY)
    assert [json.loads(call.arguments) for call in result.tool_calls] == [{"city": "Paris"}, {"city": "Rome"}]
    assert result.finish_reason == "tool_calls"


def test_a_question_that_no_tool_fits_gets_text(llm):
    result = llm.chat("Who wrote Hamlet?", tools=TOOLS, **GREEDY)
    assert (bool(result.text), result.tool_calls, result.finish_reason) == (True, [], "stop")
