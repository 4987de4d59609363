import copy
import json

import numpy as np
import pytest
from pydantic import BaseModel

from llamasrv import ChatTemplate, Choices, Gbnf, Grammar, Regex, native
from llamasrv.errors import RequestError


class City(BaseModel):
    capital: str


def generate(model, prompt, grammar):
    with model.context(n_ctx=256) as context:
        slot, sampler, tokens, reply = context.slot(), native.Sampler(model.vocab, temperature=0), prompt, []
        for _ in range(40):
            tokens = [sampler.sample(grammar.mask(slot.eval(tokens)))]
            grammar.accept(tokens[0])
            if tokens[0] in model.vocab.eog:
                assert grammar.finished
                return model.vocab.decode(reply)
            reply += tokens
    raise AssertionError(model.vocab.decode(reply))


def test_a_template_gives_the_prompt_of_llm(model, llm):
    def weather(city: str) -> str:
        """Today's weather."""

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<|im_end|> Hi"}]
    assert ChatTemplate(model).encode(messages, tools=[weather]) == llm.prompt_tokens(messages, tools=[weather])
    assert ChatTemplate(model).encode(messages).count(model.vocab.markers["<|im_end|>"]) == 2
    assert model.vocab.decode(ChatTemplate(model, "Q: {{ messages[0].content }}").encode("Hi")) == "Q: Hi"


@pytest.mark.parametrize(
    ("output", "read"),
    [
        (City, lambda text: json.loads(text)["capital"]),
        (Choices(["Rome", "Paris"]), str),
        (Regex("P[a-z]{4}"), str),
        (Gbnf('root ::= "Pa" ("ris" | "nama")'), str),
    ],
)
def test_a_grammar_keeps_an_own_loop_to_its_form(model, output, read):
    prompt, grammar = ChatTemplate(model).encode("What is the capital of France?"), Grammar(model, output)
    assert read(generate(model, prompt, grammar)) == "Paris"


def test_a_forbidden_token_changes_nothing_and_reset_starts_again(model):
    grammar = Grammar(model, Choices(["yes"]))
    [yes], [no] = model.vocab.encode("yes"), model.vocab.encode("no")
    for _ in range(2):
        for token in (no, model.vocab.eos, -1):
            with pytest.raises(RequestError):
                grammar.accept(token)
        grammar.accept(yes)
        assert grammar.finished
        grammar.reset()
    with pytest.raises(RequestError, match="row of"):
        grammar.mask([0.0])


@pytest.mark.parametrize("fork", [Grammar.fork, copy.copy, copy.deepcopy])
@pytest.mark.parametrize(
    "output", [{"type": "object"}, Choices(["{}", "{a"]), Regex("[{}]{2}"), Gbnf('root ::= !<[5]> "}"')]
)
def test_a_fork_goes_on_by_itself(model, output, fork):
    grammar, logits = Grammar(model, output), np.zeros(model.vocab.size, np.float32)
    before = grammar.mask(logits)
    other = fork(grammar)
    other.accept(model.vocab.encode("{")[0])
    assert (grammar.mask(logits) == before).all()
    assert (fork(other).mask(logits) == other.mask(logits)).all()
    assert (other.mask(logits) != before).any()
