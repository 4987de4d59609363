"""The high-level API on a real model."""

import asyncio
import copy
from enum import Enum

import pytest
from pydantic import BaseModel, Field

from llamasrv import LLM, Choices, Gbnf, Regex
from llamasrv.errors import ContextOverflowError, DecodeError, RequestError
from tests.tiny_models import write_tiny_model

PLANETS = "Name the planets in the solar system."


def test_greedy_text_equals_transformers(llm):
    result = llm.chat(PLANETS, max_tokens=16, temperature=0)
    assert str(result) == "The planets in the solar system are:\n\n1. Mercury: The closest planet"
    assert (result.finish_reason, result.usage.prompt_tokens, result.usage.total_tokens) == ("length", 38, 54)
    assert result.timings.tokens_per_second > 0


def test_a_turn_ends_by_itself_and_the_next_reuses_it(llm):
    messages = [{"role": "user", "content": "Say hello."}]
    before = copy.deepcopy(messages)
    first = llm.chat(messages, temperature=0, max_tokens=60)
    assert (first.finish_reason, messages) == ("stop", before)
    assert first.tokens[-1] in llm.model.vocab.eog
    second = llm.chat([*messages, first.message, {"role": "user", "content": "Again."}], max_tokens=1)
    assert second.usage.cached_tokens >= first.usage.total_tokens - 1


def test_batch_keeps_the_order(llm):
    words = ["apple", "river", "violin"]
    results = llm.batch([f"Define the word {word}." for word in words], temperature=0, max_tokens=8)
    assert [word in result.text.lower() for word, result in zip(words, results, strict=True)] == [True] * 3


def test_choices_share_their_prompt_and_differ_under_a_seed(llm):
    steps = []
    with llm._engine.observed(steps.append):
        result = llm.chat("Name a colour.", n=4, seed=1, temperature=2, max_tokens=5)
    assert len({choice.text for choice in result.choices}) > 1
    assert sum(work.tokens for step in steps for work in step.work if work.is_prefill) == result.usage.prompt_tokens + 3
    assert llm.chat("Name a colour.", n=4, seed=1, temperature=2, max_tokens=5).choices == result.choices


@pytest.mark.parametrize("limit", [None, 2, 5])
def test_a_stream_joins_into_the_reply_even_inside_a_character(llm, limit):
    options = {"output": Gbnf('root ::= "🦩日本語🦩"'), "max_tokens": limit, "temperature": 0}
    stream = llm.stream_complete("Emoji:", **options)
    assert "".join(stream) == stream.result.text == llm.complete("Emoji:", **options).text
    assert "🦩日本語🦩".startswith(stream.result.text.rstrip("\ufffd"))


def test_a_stop_may_start_inside_a_token_and_takes_its_logprobs_with_it(llm):
    result = llm.chat(PLANETS, temperature=0, stop=["never", "lar sys"], logprobs=0)
    assert (result.text, result.finish_reason) == ("The planets in the so", "stop")
    assert "".join(entry.text for entry in result.logprobs) == "The planets in the solar"


def test_echo_scores_the_prompt_even_when_it_is_cached(llm):
    for _ in range(2):
        result = llm.complete("The capital of France is", echo=True, logprobs=2, max_tokens=1, top_k=1)
        assert result.text == "The capital of France is Paris"
        expected = [None, -10.7231, -1.0515, -1.9759, -1.2674, -0.7565]
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=0.35)
        assert [entry.token for entry in result.logprobs[-1].top] == [7042, 260]


class Climate(Enum):
    COLD = "cold"
    HOT = "hot"


class City(BaseModel):
    name_of_the_city: str = Field(max_length=12)
    climate_all_year_round: Climate


def test_output_is_parsed_and_forced_tokens_need_no_pass(llm):
    result = llm.chat("Describe Oslo.", output=City, temperature=0)
    assert isinstance(result.parsed, City)
    assert result.timings.passes < result.usage.completion_tokens / 2
    assert llm.chat("Is water wet?", output=Choices(["yes", "no"])).parsed in ("yes", "no")
    assert llm.chat("A number", output={"type": "integer", "minimum": 1, "maximum": 9}).parsed in range(1, 10)
    with pytest.raises(DecodeError, match="length"):
        _ = llm.chat("Describe Oslo.", output=City, max_tokens=3).parsed


def test_forced_tokens_get_finite_logprobs_when_asked(llm):
    result = llm.chat("Hi", output=Regex("zq xylophone (a|b) end"), logprobs=1)
    assert "".join(entry.text for entry in result.logprobs) == result.text
    assert all(-100 < entry.logprob <= entry.top[0].logprob <= 0 for entry in result.logprobs)


def test_async_calls_equal_the_others_and_blocking_ones_work_inside_a_loop(llm):
    options = {"temperature": 0, "max_tokens": 4}

    async def main():
        streamed = "".join([text async for text in llm.aio.stream(PLANETS, **options)])
        [batched], chatted = await asyncio.gather(llm.aio.batch([PLANETS], **options), llm.aio.chat(PLANETS, **options))
        completed = await llm.aio.complete(await llm.aio.prompt_tokens(PLANETS), **options)
        return {streamed, batched.text, chatted.text, completed.text, llm.chat(PLANETS, **options).text}

    assert asyncio.run(main()) == asyncio.run(main()) == {"The planets in the"}


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda llm: llm.chat("Hi", max_token=3), "Did you mean 'max_tokens'"),
        (lambda llm: llm.chat("Hi", temperature=-1), "temperature"),
        (lambda llm: llm.chat("Hi", n=0), "n: "),
        (lambda llm: llm.chat("Hi", stop=[3]), r"stop\[0\]"),
        (lambda llm: llm.chat("Hi", logit_bias={10**7: 1}), "logit_bias"),
        (lambda llm: llm.chat("Hi", output="[a-z]+"), "Regex"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.complete([10**7]), "vocabulary"),
        (lambda llm: llm.complete([]), "empty"),
        (lambda llm: llm.complete(5), "prompt"),
        (lambda llm: llm.batch("Hi"), "list"),
    ],
)
def test_bad_input_is_named(llm, call, complaint):
    with pytest.raises(RequestError, match=complaint):
        call(llm)


def test_one_request_may_fill_the_context_and_no_more(tiny):
    with LLM(tiny(), n_ctx=100) as small:
        result = small.complete([5] * 90, max_tokens=50, ignore_eos=True)
        assert (result.finish_reason, result.usage.total_tokens) == ("length", 100)
        assert len(small.complete([5] * 100, max_tokens=0, echo=True, logprobs=0).logprobs) == 100
        with pytest.raises(ContextOverflowError, match=r"100 tokens.*101 tokens"):
            small.complete([5] * 101)
        assert small.complete("<s>", max_tokens=0).usage.prompt_tokens == 1, "BOS is not doubled"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_may_be_given_as_text_or_as_a_file(tiny, tmp_path, encoding):
    template = "q\n{{ messages[0].content }}\n"
    (tmp_path / "own.jinja").write_text(template, encoding, newline="\r\n")
    for given in (template, str(tmp_path / "own.jinja")):
        with LLM(tiny(), chat_template=given) as small:
            assert small.model.vocab.decode(small.prompt_tokens("x")) == "q\nx"


def test_a_broken_template_disables_chat_only(tiny):
    with LLM(tiny(), chat_template="{% if") as small:
        with pytest.raises(RequestError, match="template"):
            small.chat("x")
        assert small.complete("x", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_a_models_own_sampling_defaults_hold_until_overridden(tmp_path):
    with LLM(write_tiny_model(tmp_path / "m.gguf", metadata={"general.sampling.top_k": 1})) as small:
        for options, distinct in [({}, 1), ({"top_k": 40}, 4)]:
            result = small.complete("abc", n=4, max_tokens=12, ignore_eos=True, **options)
            assert len({tuple(choice.tokens) for choice in result.choices}) == distinct


def test_run_tools_calls_the_function_and_goes_on(llm):
    seen = []

    def weather(city: Climate) -> dict:
        """Today's weather."""
        seen.append(city)
        return {"degrees": 4}

    options = {"tools": [weather], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 40}
    result = llm.run_tools("Weather?", max_rounds=1, temperature=0, **options)
    assert [type(city) for city in seen] == [Climate]
    assert result.text
    assert not result.tool_calls
