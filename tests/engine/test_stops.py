"""A chat's stop strings count in its answer alone, and a completion's in all of its text."""

import json
from dataclasses import replace

import pytest

from llamasrv import LLM, Gbnf
from tests.support.tiny_models import TEMPLATE

THINKING = TEMPLATE + "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
THOUGHT = "one\n\ntwo\n</think>\n\n"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def literal(text):
    return Gbnf(f"root ::= {json.dumps(text)}")


@pytest.fixture(scope="module")
def thinker(tiny):
    with LLM(tiny(), chat_template=THINKING, n_threads=1) as llm:
        yield llm


@pytest.fixture
def reply(thinker, monkeypatch):
    """A function that streams a chat in which the model writes the given text."""
    chat_format = thinker.runtime.input_processor.format
    prepare = chat_format.prepare

    def reply(text, **options):
        constraint = chat_format.constrain(literal(text))
        monkeypatch.setattr(chat_format, "prepare", lambda *given: replace(prepare(*given), constraint=constraint))
        stream = thinker.stream("hi", **options)
        assert "".join(stream) == stream.result.text == thinker.chat("hi", **options).text
        return stream.result

    return reply


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        (["\n\n"], "three", "\n\n"),
        (["two", "think", ">\n"], "three\n\nfour", None),
        (["three"], "", "three"),
        (["four!"], "three\n\nfour", None),
        (["ree", "e"], "thr", "e"),
    ],
)
def test_reasoning_and_its_markers_do_not_stop_a_chat(reply, stop, text, found):
    result = reply(THOUGHT + "three\n\nfour", stop=stop)
    assert (result.reasoning, result.text, result.stop_string) == ("one\n\ntwo", text, found)
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_generation_and_logprobs_end_at_the_stop(reply, tools):
    result = reply(THOUGHT + "three\n\n" + "four" * 50, stop="\n\n", logprobs=0, tools=tools)
    assert "".join(entry.text for entry in result.logprobs) == THOUGHT + "three"
    assert result.usage.completion_tokens <= len(THOUGHT + "three\n\nf")


def test_a_tool_call_does_not_stop_a_chat(thinker):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    result = thinker.chat("hi", stop=["Oslo", '"', "\n", "weather"], seed=1, max_tokens=300, **options)
    assert result.finish_reason == "tool_calls"
    assert [json.loads(call.arguments)["city"] for call in result.tool_calls] == ["Oslo"]


def test_a_completion_stops_anywhere(thinker):
    assert thinker.complete("<think>", output=literal(THOUGHT), stop="\n\n").text == "one"
