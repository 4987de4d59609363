import itertools
import re
from random import Random

import numpy as np
import pytest

from llamasrv.chat import Gbnf
from llamasrv.errors import DecodeError, RequestError
from tests.chat.replies import accepts, encode, generate
from tests.constraints.llama_cpp_gbnf import NativeGrammar, is_left_recursive

DOUBLING = "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1} 'a' | r{n + 1} 'b'\n" for n in range(60)) + "r60 ::= 'c'"
DOUBLING = DOUBLING.replace("'", '"')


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


def test_a_control_token_does_not_match_its_text(model, constrain):
    assert constrain(Gbnf("root ::= .+"))().allowed([model.vocab.markers["<|im_start|>"]]) == 0
    assert accepts(constrain(Gbnf('root ::= <|im_start|> "a"')), model.vocab, "<|im_start|>a")


def test_sets_of_tokens_with_a_common_start_do_not_abort(constrain):
    make = constrain(Gbnf("root ::= <[100,101]> | <[100,102]> | <[100,103]> | <[100-104]>"))
    assert [make().allowed([token]) for token in (99, 100, 104, 105)] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        (
            'root ::= <[1000]> | s\ns ::= . s "0" | . s "1" | . s "2" | "!"',
            "international " * 9 + "!" + "1" * 126,
            "a!",
        ),
        ('root ::= root "a" | <|im_start|>', "<|im_start|>aa", "a"),
        ('root ::= !<|im_start|>* <|im_start|> "b"', "any words<|im_start|>b", "<|im_start|><|im_start|>b"),
        ('root ::= (!<|im_start|> | .)* "!"', "many words " * 20 + "!", "many words"),
    ],
    ids=["doubling", "left recursion", "until a token", "two readings"],
)
def test_grammars_that_refer_to_tokens_take_bounded_work(model, constrain, grammar, valid, invalid):
    make = constrain(Gbnf(grammar))
    assert accepts(make, model.vocab, valid)
    assert not accepts(make, model.vocab, invalid)
    constraint = make()
    for token in encode(model.vocab, valid)[:5]:
        constraint.mask(logits := np.zeros(model.vocab.size, np.float32), 0)
        assert logits[token] == 0
        constraint.accept(token)


def test_a_forbidden_token_is_an_error(model, constrain):
    with pytest.raises(DecodeError):
        constrain(Gbnf('root ::= "a"'))().accept(encode(model.vocab, "b")[0])


def test_a_branch_that_cannot_end_is_never_entered(model, constrain):
    make = constrain(Gbnf('root ::= "a" [^\\x00-\\U0010FFFF] | "b" loop | "c"\nloop ::= "b" loop'))
    assert [make().allowed(encode(model.vocab, text)) for text in "abc"] == [0, 0, 1]


def chain(length):
    return "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(length)) + f'r{length} ::= "b"'


ARITHMETIC = 'root ::= e\ne ::= t "+" e | t "-" e | t\nt ::= f "*" t | f "/" t | f\nf ::= [0-9]+ | "(" e ")"'


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        (ARITHMETIC, "(" * 40 + "1" + "+2)*3" * 40, "((1+2)*3"),
        ('root ::= "-" root "a" | "-" root "b" | "."', "-" * 140 + "." + "ab" * 70, "-" * 70 + "." + "a" * 69),
        ('root ::= x root "a" | y root "b" | "."\nx ::= "-"\ny ::= [-+]', "-" * 70 + "." + "ba" * 35, "+.a"),
        ('root ::= root "+" root | "(" root ")" | [0-9]', "1+" * 30 + "(2+3)", "1+"),
        ('root ::= ("a"? "b"?)* "c"', "abba" * 20 + "c", "ab"),
        (DOUBLING, "c" + "ab" * 30, "c" + "a" * 59),
        ('root ::= [a-z]+ "s" [a-z]{2,2000}', "mississippi", "miss"),
        ('root ::= ([a-z]+ " "?)+ "."', "word" * 300 + ".", "a  b."),
        ('root ::= "(" root ")" | (([a-z]{1,2} | "")+ " "?)* "."', "(" + "word" * 300 + ".)", "(a."),
        ('root ::= ([a-z ]{1,50} ","?){1,100} "."', "hello " * 50 + ".", "a,,."),
        (chain(3000), "a" * 3000 + "b", "a" * 2999 + "b"),
        ('root ::= [a-z ] root | "."', "a long line " * 200 + ".", "a"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_and_left_recursive_grammars_work(model, constrain, grammar, valid, invalid):
    make = constrain(Gbnf(grammar))
    assert accepts(make, model.vocab, valid)
    assert not accepts(make, model.vocab, invalid)
    constraint, tokens = make(), encode(model.vocab, valid)
    for token in tokens[: len(tokens) // 2]:
        constraint.accept(token)
    logits = np.zeros(model.vocab.size, np.float32)
    constraint.mask(logits, 0)
    assert logits[tokens[len(tokens) // 2]] == 0


def test_a_long_list_of_words_can_be_completed(model, constrain):
    words = {"".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefghijklmnop"), (9000, 6))}
    make = constrain(Gbnf('root ::= word (" " word){3}\nword ::= ' + " | ".join(f'"{word}"' for word in sorted(words))))
    reply = model.vocab.decode(generate(make, model.vocab)).split()
    assert len(reply) == 4
    assert words.issuperset(reply)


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
        ("root ::= <[9,]>", "expected token ids"),
        ("root ::= <[99999999]>", "matches no text"),
        (chain(25_000), "more than 20,000 levels deep"),
        ('root ::= "a" root', "matches no text"),
        (DOUBLING.replace('"a" |', "").replace('"b"', ""), "shortest text"),
        ("root ::= " + "(" * 5000, "nested more than"),
        ("root ::= " + '"a"{2000}' * 200, "expands to more"),
        ("root ::= <no such token>", "not one token"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_grammars_are_refused_with_the_location(constrain, grammar, message):
    with pytest.raises(RequestError, match=message) as error:
        constrain(Gbnf(grammar))
    assert error.value.param == "grammar"


ITEMS = ['"a"', '"ab"', '"é"', '"-"', '""', "[a-b]", "[^a]", "[b-a]", r"[\x61\-]", "[a-]", "[]", ".", "root", "x", "y"]
REPEATS = ["", "", "", "", "?", "*", "+", "{2}", "{0}", "{1,3}", "{2,}", "+?"]
TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("abé-", repeat=length)]


def random_body(random, depth=0):
    def item():
        atom = f"({random_body(random, depth + 1)})" if depth < 2 and random.random() < 0.2 else random.choice(ITEMS)
        return atom + ("" if atom in ('""', "[]") else random.choice(REPEATS))

    return " | ".join(" ".join(item() for _ in range(random.randint(1, 3))) for _ in range(random.randint(1, 3)))


def random_grammar(seed):
    random = Random(seed)
    root, x, y = (random_body(random) for _ in range(3))
    # A third are regular, a third have regular parts, and a third are recursive throughout.
    if seed % 3 < 2:
        root, x, y = root.replace("root", "x"), re.sub(r"root|(?<!\\)x", "y", x), re.sub(r"root|(?<!\\)[xy]", '"b"', y)
    return f"root ::= {root}" + ' | "-" root "a"' * (seed % 3 == 1) + f"\nx ::= {x}\ny ::= {y}"


def language(make, vocab):
    """The texts of up to four characters that a constraint allows."""
    constraint, tokens = make(), {letter: encode(vocab, letter) for letter in "abé-"}
    replies = {text: [*(token for letter in text for token in tokens[letter]), vocab.eos] for text in TEXTS}
    return {text for text, reply in replies.items() if constraint.allowed(reply) == len(reply)}


TOO_AMBIGUOUS = object()


def compiled(constrain, grammar):
    """The constraint's factory, or None for a grammar that matches no text."""
    try:
        return constrain(Gbnf(grammar))
    except RequestError as error:
        return TOO_AMBIGUOUS if "Too many items" in str(error) else None


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 250), marks=pytest.mark.slow)], ids=str)
def test_a_grammar_has_the_language_that_llama_cpp_gives_it(model, constrain, seeds):
    compared, [letter] = 0, encode(model.vocab, "a")
    for grammar in map(random_grammar, seeds):
        if is_left_recursive(grammar, model.vocab):
            continue
        expected = language(lambda grammar=grammar: NativeGrammar(grammar, model.vocab), model.vocab)
        # In the second, one token may match both as a reference and as text.
        for text in (grammar, grammar.replace('"a"', f"<[{letter}]>")):
            if (make := compiled(constrain, text)) is not TOO_AMBIGUOUS:
                compared += 1
                assert (language(make, model.vocab) if make else set()) == expected, text
    assert compared >= len(seeds) / 5


@pytest.mark.parametrize(("low", "high"), [(0, 13), (5, 37), (16, 16), (21, 70), (33, "")])
def test_repetitions_count_exactly(model, constrain, low, high):
    constraint, [letter] = constrain(Gbnf(f"root ::= [a-z]{{{low},{high}}}"))(), encode(model.vocab, "a")
    counts = [count for count in range(80) if constraint.allowed([letter] * count + [model.vocab.eos]) > count]
    assert counts == list(range(low, (high or 79) + 1))


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 100), marks=pytest.mark.slow)], ids=str)
def test_a_grammar_that_compiles_has_no_dead_end(model, constrain, seeds):
    for seed in seeds:
        try:
            make = constrain(Gbnf(random_grammar(seed).replace("[^a]", "[c-e]").replace(".", '"."')))
        except RequestError:
            continue
        tokens = generate(make, model.vocab, seed, limit=4)
        assert tokens is None or make().allowed([*tokens, model.vocab.eos]) == len(tokens) + 1
