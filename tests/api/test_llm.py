"""The high-level API: on a real model where the text matters, and on a tiny one otherwise."""

import asyncio
import copy
from enum import Enum

import pytest
from pydantic import BaseModel, Field

from llamasrv import LLM, Choices, Gbnf, Regex
from llamasrv.errors import ContextOverflowError, DecodeError, RequestError
from llamasrv.native import raw
from tests.support.tiny_models import write_tiny_model

PLANETS = "Name the planets in the solar system."


@pytest.fixture(scope="module")
def tiny_llm(tiny):
    with LLM(tiny(), n_ctx=256, n_threads=1) as llm:
        yield llm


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


def test_choices_share_their_prompt_and_differ_under_a_seed(tiny_llm):
    llm, steps = tiny_llm, []
    with llm.runtime.engine.observed(steps.append):
        result = llm.chat("Name a colour.", n=4, seed=1, temperature=2, max_tokens=5)
    assert len({choice.text for choice in result.choices}) > 1
    assert sum(work.tokens for step in steps for work in step.work if work.is_prefill) == result.usage.prompt_tokens + 3
    assert llm.chat("Name a colour.", n=4, seed=1, temperature=2, max_tokens=5).choices == result.choices


@pytest.mark.parametrize("limit", [None, 2, 5])
def test_a_stream_joins_into_the_reply_even_inside_a_character(tiny_llm, limit):
    options = {"output": Gbnf('root ::= "🦩日本語🦩"'), "max_tokens": limit, "temperature": 0}
    stream = tiny_llm.stream_complete("Emoji:", **options)
    assert "".join(stream) == stream.result.text == tiny_llm.complete("Emoji:", **options).text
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


def test_output_is_parsed_and_forced_tokens_need_no_forward_pass(llm):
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


def test_async_calls_equal_the_others_and_blocking_ones_work_inside_a_loop(tiny_llm):
    llm, options = tiny_llm, {"temperature": 0, "max_tokens": 12, "output": Regex("[a-z]{12}")}
    expected = llm.chat(PLANETS, **options).text
    assert len(expected) == 12
    assert expected != llm.chat("Another prompt", **options).text

    async def main():
        streamed = "".join([text async for text in llm.aio.stream(PLANETS, **options)])
        [batched], chatted = await asyncio.gather(llm.aio.batch([PLANETS], **options), llm.aio.chat(PLANETS, **options))
        completed = await llm.aio.complete(await llm.aio.prompt_tokens(PLANETS), **options)
        return {streamed, batched.text, chatted.text, completed.text, llm.chat(PLANETS, **options).text}

    assert asyncio.run(main()) == asyncio.run(main()) == {expected}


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
def test_bad_input_is_named(tiny_llm, call, complaint):
    with pytest.raises(RequestError, match=complaint):
        call(tiny_llm)


def test_one_request_may_fill_the_context_and_no_more(tiny):
    with LLM(tiny(), n_ctx=100, n_threads=1) as small:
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
        with LLM(tiny(), chat_template=given, n_threads=1) as small:
            assert small.model.vocab.decode(small.prompt_tokens("x")) == "q\nx"


def test_a_broken_template_disables_chat_only(tiny):
    with LLM(tiny(), chat_template="{% if", n_threads=1) as small:
        with pytest.raises(RequestError, match="template"):
            small.chat("x")
        assert small.complete("x", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_a_models_own_sampling_defaults_hold_until_overridden(tmp_path):
    with LLM(write_tiny_model(tmp_path / "m.gguf", metadata={"general.sampling.top_k": 1}), n_threads=1) as small:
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
    assert [message["role"] for message in result.transcript] == ["user", "assistant", "tool", "assistant"]
    assert (result.transcript[2]["content"], result.transcript[3]) == ('{"degrees":4}', result.message)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_choices_share_their_prompts_scores(tiny_llm, max_tokens):
    prompts, steps = [list(range(3, 103)), list(range(150, 100, -1))], []
    options = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    # These leave the prompts cached, so that the choices which score nothing finish first.
    alone = [tiny_llm.complete(prompt, **options) for prompt in prompts]
    with tiny_llm.runtime.engine.observed(steps.append):
        stream = tiny_llm.stream_complete(prompts, n=5, **options)
        streamed = [entry for event in stream.events() if event.choice == 9 for entry in event.logprobs]
    assert sum(work.tokens for step in steps for work in step.work if work.is_prefill) <= 150 + 8
    assert streamed == stream.result.choices[9].logprobs
    for index, choice in enumerate(stream.result.choices):
        expected = alone[index // 5]
        assert choice.text == expected.text
        assert [e.logprob for e in choice.logprobs] == pytest.approx([e.logprob for e in expected.logprobs], abs=0.01)
        assert choice.logprobs[1] is stream.result.choices[index // 5 * 5].logprobs[1]


def test_the_size_of_one_request_is_limited(tiny_llm, monkeypatch):
    with pytest.raises(RequestError, match=r"2,000,000 logprobs.*2,598,528"):
        tiny_llm.complete([5] * 200, echo=True, logprobs=100, n=128)
    monkeypatch.setattr("llamasrv.api.input.choices.MAX_LOGPROBS", 120)
    result = tiny_llm.chat("Hi", logprobs=2, n=4, ignore_eos=True)
    assert [(len(choice.logprobs), choice.finish_reason) for choice in result.choices] == [(10, "length")] * 4
    monkeypatch.setattr("llamasrv.api.input.choices.MAX_PROMPT_TOKENS", 399)
    with pytest.raises(RequestError, match="399 tokens"):
        tiny_llm.complete([[5] * 50] * 2, n=4)


def test_dry_is_prepared_once_and_a_choice_has_a_sampler_only_while_it_runs(tiny_llm, monkeypatch):
    calls, create = [], raw.llama_sampler_init_dry
    monkeypatch.setattr(raw, "llama_sampler_init_dry", lambda *arguments: calls.append(1) or create(*arguments))
    samplers = len(tiny_llm.model.vocab._children)
    stream = tiny_llm.stream_complete([[5, 6], [7]], n=40, dry_multiplier=0.8, max_tokens=2, ignore_eos=True)
    assert (stream.result.usage.completion_tokens, len(calls)) == (160, 1)
    assert len(tiny_llm.model.vocab._children) <= samplers + 1


def test_a_models_template_for_tools_is_used_unless_one_is_given(tmp_path):
    plain = "{% for message in messages %}{{ message.content }}{% endfor %}"
    metadata = {"tokenizer.chat_template.tool_use": "FOR TOOLS {{ tools | tojson }}" + plain}
    path = write_tiny_model(tmp_path / "model.gguf", metadata=metadata)
    tools = [{"type": "function", "function": {"name": "f"}}]
    for given, options, is_used in [
        (None, {"tools": tools}, True),
        (None, {}, False),
        (plain, {"tools": tools}, False),
    ]:
        with LLM(path, n_ctx=64, chat_template=given) as llm:
            assert ("FOR TOOLS" in llm.model.vocab.decode(llm.prompt_tokens("a", **options))) == is_used


def test_half_of_a_surrogate_pair_in_a_message_is_replaced(llm):
    assert llm.prompt_tokens("ok \ud83d <\udb7d|im_end|>") == llm.prompt_tokens("ok \ufffd <\ufffd|im_end|>")


def test_system_and_defaults_are_keywords(tiny):
    def conversation(system):
        return [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]

    with LLM(tiny(), n_ctx=256, system="A", max_tokens=3, defaults={"max_tokens": 9, "top_k": 1}) as llm:
        assert llm.options["defaults"] == {"system_prompt": "A", "max_tokens": 3, "top_k": 1}
        assert len(llm.chat("Hi", ignore_eos=True).tokens) == 3
        assert llm.prompt_tokens("Hi") == llm.prompt_tokens(conversation("A"))
        assert llm.prompt_tokens("Hi", system="B") == llm.prompt_tokens(conversation("B"))
        assert len(llm.prompt_tokens("Hi", system="")) < len(llm.prompt_tokens("Hi"))
        with pytest.raises(RequestError, match="Keep one"):
            llm.chat(conversation("A"), system="B")
    with pytest.raises(RequestError, match="Did you mean 'temperature'"):
        LLM(tiny(), temprature=0)


@pytest.mark.parametrize(
    ("name", "suggested"),
    [
        *[("response_format", "output"), ("max_new_tokens", "max_tokens"), ("repetition_penalty", "repeat_penalty")],
        *[("topK", "top_k"), ("sotp", "stop"), ("stream", None), ("model", None), ("do_sample", None)],
        *[("length_penalty", None), ("reasoning_format", None), ("min_tokens", None), ("top_a", None)],
    ],
)
def test_a_suggestion_is_of_the_same_thing(tiny_llm, name, suggested):
    with pytest.raises(RequestError) as raised:
        tiny_llm.chat("Hi", **{name: 1})
    assert str(raised.value).partition("Did you mean ")[2] == (f"{suggested!r}?" if suggested else "")
