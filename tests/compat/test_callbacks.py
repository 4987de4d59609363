import contextvars
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llamasrv.compat import Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
from llamasrv.errors import RequestError

CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def llama(tiny):
    llama = Llama(tiny(), n_ctx=256, n_threads=1, chat_format="chatml")
    yield llama
    llama.close()


def text(reply):
    return reply["choices"][0]["text"]


def writing(llama, wanted, logit=1000):
    """Return a processor that makes the reply `wanted`, and the list of the `input_ids` that it gets."""
    tokens, seen = [*llama.tokenize(wanted.encode(), add_bos=False), llama.token_eos()], []

    def processor(input_ids, scores):
        scores[tokens[len(seen)]] = logit
        seen.append(input_ids)
        return scores

    return processor, seen


@pytest.mark.parametrize("logit", [1000, np.inf])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "repeat_penalty": 1.1}])
def test_a_processor_sees_each_token_once_and_decides_the_next(llama, sampling, logit):
    # The repeats are drafted, which must not change what the processor sees.
    prompt, wanted = llama.tokenize(b"abcabcabc"), "abcabcabx"
    processor, seen = writing(llama, wanted, logit)
    reply = llama(prompt, max_tokens=30, logits_processor=LogitsProcessorList([processor]), **sampling)
    tokens = prompt + llama.tokenize(wanted.encode(), add_bos=False)
    assert text(reply).strip() == wanted
    assert [ids.tolist() for ids in seen] == [tokens[:end] for end in range(len(prompt), len(tokens) + 1)]
    assert seen[0].dtype == np.intc


def test_processors_run_in_order_in_a_chat_and_in_the_callers_context(llama):
    variable = contextvars.ContextVar("variable")
    variable.set(0)
    processors = [lambda _, scores: scores * variable.get(), writing(llama, "hi", logit=1)[0]]
    reply = llama.create_chat_completion(CHAT, logits_processor=processors, temperature=0)
    assert reply["choices"][0]["message"]["content"].strip() == "hi"


def test_a_grammar_overrules_a_processor_which_still_sees_every_token(llama):
    (banned,), calls = llama.tokenize(b"!", add_bos=False)[-1:], []

    def processor(input_ids, scores):
        calls.append(len(input_ids))
        scores[banned] = 1000
        return scores

    grammar = LlamaGrammar.from_json_schema('{"const": {"city": "Oslo"}}')
    reply = llama("a", grammar=grammar, logits_processor=[processor], max_tokens=400, temperature=0)
    assert json.loads(text(reply)) == {"city": "Oslo"}
    assert calls == list(range(reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]))


@pytest.mark.parametrize("grammar", [None, LlamaGrammar.from_string("root ::= [ a-f]{20}")])
def test_a_criterion_gets_the_models_logits_and_stops_before_the_next_token(llama, grammar):
    prompt, best = llama.tokenize(b"x"), []
    end = len(prompt) + len(llama.tokenize(b"abc", add_bos=False))
    criteria = StoppingCriteriaList([lambda ids, _: len(ids) == end, lambda _, logits: best.append(logits.max())])
    ask = {"logits_processor": writing(llama, "abcdef")[0], "stopping_criteria": criteria, "grammar": grammar}
    chunks = list(llama(prompt, stream=True, **ask))
    assert ("".join(map(text, chunks)).strip(), chunks[-1]["choices"][0]["finish_reason"]) == ("abc", "stop")
    assert len(best) == end - len(prompt) + 1
    assert max(best) < 1000


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3)])
def test_an_exception_reaches_its_caller_and_harms_nothing_else(llama, error, caplog):
    def fail(*_):
        raise error

    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(llama, "a", max_tokens=40, logits_processor=writing(llama, "b" * 30)[0])
        for call in (
            lambda: llama("a", logits_processor=[fail]),
            lambda: list(llama("a", stopping_criteria=fail, stream=True)),
            lambda: llama.create_chat_completion(CHAT, logits_processor=[fail]),
            lambda: list(llama.create_chat_completion(CHAT, logits_processor=[fail], stream=True)),
        ):
            with pytest.raises(type(error)) as raised:
                call()
            assert raised.value is error
    assert text(bystander.result()).strip() == "b" * 30
    assert not caplog.records


@pytest.mark.parametrize(
    ("processor", "words"),
    [
        (lambda *_: None, "logits, not None"),
        (lambda _, scores: scores[:3], r"not shape \(3,\)"),
        (lambda _, scores: scores * np.nan, "NaN"),
        (lambda _, scores: scores - np.inf, "-inf for every token"),
        ("text", "must be a function"),
    ],
)
def test_a_faulty_processor_is_named(llama, processor, words):
    with pytest.raises(RequestError, match=f"logits_processor.*{words}"):
        llama("a", logits_processor=[processor])


def test_a_callback_may_tokenize_but_not_generate(llama):
    reply = llama("a", stopping_criteria=lambda ids, _: llama.detokenize(ids).endswith(b"a"))
    assert text(reply) == ""
    with pytest.raises(RequestError, match="cannot generate with its own model"):
        llama("a", stopping_criteria=lambda *_: llama("b"))


def test_penalties_see_the_reply_and_not_the_prompt(llama):
    a, b = llama.tokenize(b"ab", add_bos=False)[-2:]

    def prefer_a(_, scores):
        scores[:] = 0
        scores[[a, b]] = 10, 9
        return scores

    assert text(llama([a, a], max_tokens=2, temperature=0, repeat_penalty=2, logits_processor=prefer_a)) == "ab"
