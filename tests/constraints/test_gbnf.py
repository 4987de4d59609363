import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.chat import Gbnf
from llamasrv.errors import DecodeError, RequestError
from tests.chat.replies import accepts, encode, generate

DOUBLING = "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1} 'a' | r{n + 1} 'b'\n" for n in range(60)) + "r60 ::= 'c'"


def test_the_grammars_that_ship_with_llama_cpp_compile(upstream, model, constrain):
    makers = {path.stem: constrain(Gbnf(path.read_text("utf-8"))) for path in upstream.glob("grammars/*.gbnf")}
    assert accepts(makers["json"], model.vocab, '{"a": [1, "é🦩"]}')
    assert not accepts(makers["json"], model.vocab, '{"a": [1,]}')


def test_a_grammar_of_one_string_forces_it(model, constrain):
    make = constrain(Gbnf('\ufeff# As saved on Windows\r\nroot ::= "Größe 🦩" (\r\n"!"\r\n)\r\n'))
    tokens = generate(make, model.vocab)
    assert model.vocab.decode(tokens) == "Größe 🦩!"
    constraint = make()
    assert constraint.allowed([*tokens, model.vocab.eos, tokens[0]]) == len(tokens) + 1
    for token in tokens:
        assert not constraint.finished()
        constraint.accept(token)
    assert constraint.finished()


@pytest.mark.parametrize("keep", [0, 1, 40])
def test_the_mask_keeps_the_likeliest_allowed_tokens(model, constrain, keep):
    constraint = constrain(Gbnf("root ::= [a-m]+"))()
    logits = np.random.default_rng(0).random(model.vocab.size, np.float32)
    allowed = [token for token in np.argsort(-logits) if set(model.vocab.piece(token) or b"?") <= set(b"abcdefghijklm")]
    constraint.mask(logits, keep)
    assert set(allowed[: keep or None]) <= set(np.flatnonzero(np.isfinite(logits))) <= set(allowed)


def test_a_control_token_does_not_pass_for_its_spelling(model, constrain):
    assert constrain(Gbnf("root ::= .+"))().allowed([model.vocab.markers["<|im_start|>"]]) == 0
    assert accepts(constrain(Gbnf('root ::= <|im_start|> "a"')), model.vocab, "<|im_start|>a")


def test_sets_of_tokens_with_a_common_start_do_not_abort(constrain):
    make = constrain(Gbnf("root ::= <[100,101]> | <[100,102]> | <[100,103]> | <[100-104]>"))
    assert [make().allowed([token]) for token in (99, 100, 104, 105)] == [0, 1, 1, 0]


def test_a_forbidden_token_or_a_dead_end_is_an_error(model, constrain):
    constraint = constrain(Gbnf(r'root ::= "a" [^\x00-\U0010FFFF]'))()
    with pytest.raises(DecodeError):
        constraint.accept(encode(model.vocab, "b")[0])
    with pytest.raises(DecodeError, match="dead end"):
        generate(lambda: constraint, model.vocab)


def test_a_grammar_that_explodes_ends_its_reply(model, constrain):
    make = constrain(Gbnf('root ::= "-" root "a" | "-" root "b" | "."'))
    with pytest.raises(DecodeError, match="ambiguous"):
        make().accept(encode(model.vocab, "-" * 32)[0])


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("", "no rule named root"),
        ('root ::= "a', "line 1, column 10: cannot read"),
        ('root ::= "a"\nb = "c"', "line 2, column 3"),
        ('root ::= "a" missing', "column 14: no rule is named missing"),
        ('root ::= ("a"', "never closed"),
        ('root ::= "a\0"', "as an escape"),
        ('root ::= "a"{1,5000}', "at most 2000"),
        ('root ::= root "a" | "a"', "left recursion"),
        ('root ::= a root "x" | "x"\na ::= b\nb ::= ""', "line 1, column 1: left recursion"),
        ('root ::= ("a"? "b"?)*', "left recursion"),
        (DOUBLING.replace("'", '"'), "alternatives are open"),
        ("root ::= " + "(" * 5000, "nested more than"),
        ("root ::= " + '"a"{2000}' * 200, "expands to more"),
        ("root ::= <no such token>", "llama.cpp refuses"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_grammars_are_refused_with_the_place(constrain, grammar, message):
    with pytest.raises(RequestError, match=message) as error:
        constrain(Gbnf(grammar))
    assert error.value.param == "grammar"


PARTS = st.sampled_from(['"a"', '"é"', '""', "[a-c]", "[^a]", "root", "x", "y", "|", "|", "?", "*", "{2}", '("b" | x)'])
BODIES = st.lists(PARTS, max_size=4).map(" ".join)


@settings(max_examples=150)
@given(root=BODIES, x=BODIES, y=BODIES)
def test_any_grammar_runs_or_raises(model, constrain, root, x, y):
    try:
        make = constrain(Gbnf(f"root ::= ({root})\nx ::= ({x})\ny ::= ({y})"))
        tokens = generate(make, model.vocab, favour=["a", "b"], limit=3)
    except (RequestError, DecodeError):
        return
    assert tokens is None or make().allowed([*tokens, model.vocab.eos]) == len(tokens) + 1
