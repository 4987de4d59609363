"""`Choices` picks by the likelihood of each whole choice, on every kind of memory."""

import numpy as np
import pytest

from llamasrv import LLM, Choices, Regex, native
from llamasrv.constraints import choices
from llamasrv.profiling.accuracy.tasks import GOODS, OPINIONS
from tests.support import tiny_heads
from tests.support.tiny_runs import open_llm, words

VALUES = ["abc", "abd", "acb", "ba", "bb", "cab"]


def expected(path, prompt, values):
    """Each value's share of their likelihoods, from a run of its own."""
    scores = []
    with native.Model(path) as model, model.context(n_threads=1) as context:
        for value in values:
            with context.slot() as slot:
                logits, score = slot.eval(prompt), 0.0
                for token in model.vocab.encode("\x02" + value)[len(model.vocab.encode("\x02")) :]:
                    score += logits[token] - np.log(np.exp(logits).sum())
                    logits = slot.eval([token])
            scores.append(np.exp(score))
    return pytest.approx(dict(zip(values, np.array(scores) / sum(scores), strict=True)), abs=0.01)


@pytest.mark.parametrize("options", [{}, {"cache_ram": 0}, {"n_ctx": 128}], ids=str)
def test_the_probabilities_are_those_of_whole_choices(path, options):
    prompts = [words(seed, 62) for seed in range(3)]
    with open_llm(path, **options) as llm:
        result = llm.complete(prompts, output=Choices(VALUES), temperature=0, logprobs=0)
    for prompt, choice in zip(prompts, result.choices, strict=True):
        assert choice.probabilities == expected(path, prompt, VALUES)
        assert choice.parsed == max(VALUES, key=choice.probabilities.get)
        assert [entry.token for entry in choice.logprobs] == choice.tokens


def test_the_prompt_is_computed_once(path):
    steps = []
    with open_llm(path) as llm, llm.runtime.engine.observed(steps.append):
        result = llm.complete(words(1, 400), output=Choices(VALUES))
    assert sum(work.tokens for step in steps for work in step.work) <= 400 + 3 * len(VALUES)
    assert result.usage.completion_tokens == len(result.text)


@pytest.mark.parametrize("head", list(tiny_heads.HEADS)[::2])
def test_a_drafter_changes_nothing(tmp_path, head):
    target, drafter, _ = tiny_heads.write_with_head(tmp_path, head)
    with LLM(target, n_threads=1, draft=str(drafter or "mtp")) as llm:
        proposers = list(llm.runtime.engine._stepper.speculation.proposers)
        for seed in (1, 1, 2):
            result = llm.complete(words(seed, 40), output=Choices(VALUES))
            assert result.probabilities == expected(target, words(seed, 40), VALUES)
        assert llm.runtime.engine._stepper.speculation.proposers == proposers


def test_sampling_follows_the_probabilities(tiny):
    with open_llm(tiny()) as llm:
        result = llm.complete(
            words(1, 9), output=Choices(["ab", "ba", "bb"]), n=128, temperature=1, top_p=1, min_p=0, seed=1
        )
    shares = {value: [choice.text for choice in result.choices].count(value) / 128 for value in result.probabilities}
    assert shares == pytest.approx(result.probabilities, abs=0.12)


def test_many_choices_take_a_bounded_number_of_passes(tiny, monkeypatch):
    monkeypatch.setattr(choices, "MAX_BRANCHES", 5)
    with open_llm(tiny()) as llm:
        result = llm.complete(words(1, 9), output=Choices([f"{number:04}" for number in range(5000)]), temperature=0)
    assert result.timings.passes <= 1 + 5 + 4
    assert sum(result.probabilities.values()) == pytest.approx(1)
    assert result.text == max(result.probabilities, key=result.probabilities.get)


def test_the_likeliest_wins_and_single_tokens_take_one_pass(llm):
    result = llm.chat("What is the capital of France?", output=Choices(["Paris", "Rome", "London"]), temperature=0)
    assert (result.text, list(result.probabilities)) == ("Paris", ["Paris", "Rome", "London"])
    assert llm.chat("Is water wet?", output=Choices(["yes", "no"])).timings.passes == 1
    assert llm.chat("Hi", max_tokens=1).probabilities is None


def test_a_choice_may_start_another(llm):
    for prompt, city in [("The Statue of Liberty is in", " New York"), ("Jazz was born in", " New Orleans")]:
        result = llm.complete(prompt, output=Choices([" New", " New York", " New Orleans", ""]), temperature=0)
        assert result.text == city


def test_choices_are_scored_after_the_reasoning(tiny):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}<think>"
    with LLM(tiny(), chat_template=template, n_threads=1) as llm:
        result = llm.chat("a", output=Choices(VALUES), reasoning_budget=5, temperature=0)
        before = llm.prompt_tokens("a") + result.tokens[: -len(result.text)]
    assert result.reasoning
    assert result.probabilities == expected(tiny(), before, VALUES)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_server_gives_the_probabilities(client, stream):
    fields = {"model": "m", "stream": stream, "extra_body": {"choices": ["yes", "no"]}}
    chat = client.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], **fields)
    for response in (chat, client.completions.create(prompt="Hi", **fields)):
        last = list(response)[-1] if stream else response
        assert sum(last.choices[0].probabilities[value] for value in ("yes", "no")) == pytest.approx(1)


@pytest.mark.parametrize(
    ("output", "text", "stop_string"),
    [
        ({"const": {"a": "b,c"}}, '{"a":"b,c"}', None),
        (Choices(["b,c"]), "b,c", None),
        (Regex("b,c"), "b,c", None),
        (Regex("b,c(,d)*"), "b,c", ","),
        (Regex("(b,)+"), "b,", ","),
    ],
)
def test_a_stop_string_never_cuts_structured_output_short(llm, output, text, stop_string):
    # A random model may fill each of the object's four gaps with 66 tokens of whitespace.
    options = {"stop": [","], "ignore_eos": True, "max_tokens": 300, "output": output}
    for result in (llm.chat("Hi", **options), llm.complete("Hi", **options)):
        assert (result.finish_reason, result.stop_string) == ("stop", stop_string)
        assert "".join(result.text.split()) == text


@pytest.mark.slow
def test_granite_tells_good_reviews_from_bad():
    verdicts = zip(("good", "bad"), OPINIONS.values(), strict=True)
    reviews = {text.format(good): label for label, texts in verdicts for text in texts for good in GOODS}
    with LLM("ibm-granite/granite-4.0-350m:Q4_K_M", n_ctx=4096, temperature=0) as llm:
        results = llm.batch(
            [f"Is this review good or bad? {text}" for text in reviews], output=Choices(["good", "bad"])
        )
    assert sum(result.text == label for result, label in zip(results, reviews.values(), strict=True)) > 0.8 * len(
        reviews
    )
