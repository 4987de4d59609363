"""A schema that compiles can be completed, and the result validates. Any other is refused before the reply starts."""

import json
from contextlib import suppress
from decimal import Decimal, localcontext
from random import Random

import jsonschema
import numpy as np
import pytest

from llamasrv.chat import JsonSchema
from llamasrv.errors import RequestError
from tests.chat.replies import accepts, encode, generate
from tests.constraints.samples import CLOSERS, record

LARGE = 1234567890123456789
DAYS = {"type": "integer", "multipleOf": 86400}
ENDLESS = record(next={"$ref": "#/$defs/endless"})


@pytest.mark.parametrize("count", [501, pytest.param(1000, marks=pytest.mark.slow)])
def test_an_object_of_many_optional_properties_can_be_completed(model, constrain, count):
    make = constrain(JsonSchema({"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(count)}}))
    assert accepts(make, model.vocab, '{"p0": null, "p1": null, "p500": null}')
    assert set(json.loads(model.vocab.decode(generate(make, model.vocab, prefer=CLOSERS))).values()) <= {None}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (DAYS | {"minimum": 0, "maximum": 365 * 86400}, [0, 86400, 365 * 86400], [1, -86400, 366 * 86400]),
        (DAYS | {"exclusiveMinimum": -86400, "exclusiveMaximum": 172800}, [0, 86400], [-86400, 172800]),
        (DAYS | {"type": ["integer", "null"], "minimum": 1, "maximum": 99999}, [None, 86400], [0]),
        (DAYS | {"enum": [1, 86400, 864000], "minimum": 1, "maximum": 199999}, [86400], [1, 172800, 864000]),
        ({"type": "integer", "multipleOf": 999983, "minimum": 1, "maximum": 10**9}, [999983000], [0, 999984]),
        ({"type": "number", "multipleOf": 0.01, "minimum": 0, "maximum": 10**6}, [19.99], [19.999]),
    ],
)
def test_bounded_multiples_are_exact(model, constrain, schema, valid, invalid):
    make = constrain(JsonSchema(schema))
    assert [value for value in valid + invalid if accepts(make, model.vocab, json.dumps(value))] == valid


@pytest.mark.parametrize(
    "part",
    [
        {"type": "integer", "multipleOf": 999983},
        {"type": "number", "multipleOf": 0.999983},
        DAYS | {"minimum": 0, "maximum": 10**15},
        {"type": "integer", "allOf": [{"multipleOf": 997}, {"multipleOf": 991}]},
        {"allOf": [DAYS], "maximum": 10**15},
    ],
)
def test_slow_multiples_are_refused_or_relaxed(model, constrain, part):
    with pytest.raises(RequestError, match=r"at #/properties/a/.*multipleOf: .* at most 100,000"):
        constrain(JsonSchema(record(a=part)))
    assert accepts(constrain(JsonSchema(record(a=part), strict=False)), model.vocab, '{"a": 997}')


@pytest.mark.parametrize(
    "schema",
    [
        ENDLESS | {"$defs": {"endless": ENDLESS}},
        {"type": "array", "minItems": 1, "items": {"$ref": "#"}},
        {"type": "array", "minItems": 10**9},
    ],
)
def test_a_schema_of_endless_documents_is_refused(constrain, schema):
    with pytest.raises(RequestError, match="every valid document is endless"):
        constrain(JsonSchema(schema))


def test_an_endless_branch_is_never_entered(model, constrain):
    make = constrain(JsonSchema({"anyOf": [ENDLESS, {"type": "null"}], "$defs": {"endless": ENDLESS}}))
    assert model.vocab.decode(generate(make, model.vocab)) == "null"


@pytest.mark.parametrize(
    ("bounds", "valid", "invalid"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.5 0.1 0.000001", "0 0.0 -0 0.6"),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.5}, "1.1 1.4 1.49", "1 1.0 1.5 1.00000000000000000001"),
        ({"minimum": -0.25, "exclusiveMaximum": 0}, "-0.2 -0.25 -0.01", "-0 0 -0.0 -0.3"),
        ({"exclusiveMaximum": 1}, "0 0.9 0.99 -5", "1 0.99999999999999999999"),
        ({"maximum": 12.34, "multipleOf": 0.02}, "12.3 12.34 12", "12.36 12.31"),
        ({"type": "integer", "exclusiveMinimum": LARGE, "maximum": 2**61}, f"{LARGE + 10**5}", f"{LARGE} {LARGE - 1}"),
    ],
)
def test_bounds_are_exact(model, constrain, bounds, valid, invalid):
    make = constrain(JsonSchema({"type": "number"} | bounds))
    assert [text for text in f"{valid} {invalid}".split() if accepts(make, model.vocab, text)] == valid.split()


def test_a_long_number_is_written_exactly(model, constrain):
    assert model.vocab.decode(generate(constrain(JsonSchema({"enum": [LARGE]})), model.vocab)) == str(LARGE)
    ids = {"type": "array", "items": {"$ref": "#/$defs/id"}, "minItems": 1}
    schema = record(name={"type": "string"}, ids=ids) | {"$defs": {"id": {"type": "integer", "enum": [1, LARGE]}}}
    make = constrain(JsonSchema(schema))
    for layout in ({}, {"indent": 2}, {"separators": ",:"}):
        assert accepts(make, model.vocab, json.dumps({"name": "a", "ids": [LARGE, 1]}, **layout))
        assert not accepts(make, model.vocab, json.dumps({"name": "a", "ids": [int(float(LARGE))]}, **layout))
    with pytest.raises(RequestError, match=r"#/prefixItems/0/const: a number of so many digits"):
        constrain(JsonSchema({"prefixItems": [{"const": LARGE}]}))


def closed(patterns, **keywords):
    members = {pattern: {"type": "null"} for pattern in patterns}
    return {"type": "object", "patternProperties": members, "additionalProperties": False, **keywords}


@pytest.mark.parametrize(
    ("schema", "start", "allowed", "refused"),
    [
        ({"type": "object", "minProperties": 2}, '{"a": {"a": 1}, "a', 'b"', '"'),
        ({"type": "object"}, '{"a\\n": 1, "a\\u000', 'b"', 'a"'),
        ({}, '[{"a": 1}, {"b": "a", "a": "b", ', '"c"', '"b"'),
        (closed(["^[a-z]{2}$"]), '{"en": null, "e', "s", "n"),
        (closed(["^[ab]$"]), '{"a": null, "b": null', "}", ","),
        (closed(["^a$"], properties={"a": {}}), '{"a": null', "}", ","),
    ],
)
def test_no_key_repeats_and_no_object_runs_out_of_keys(model, constrain, schema, start, allowed, refused):
    constraint = constrain(JsonSchema(schema))()
    for token in encode(model.vocab, start):
        constraint.accept(token)
    for text, expected in [(allowed, True), (refused, False)]:
        tokens, ahead = encode(model.vocab, text), constraint.fork()
        assert (constraint.allowed(tokens) == len(tokens)) == expected
        for token in tokens:
            ahead.mask(logits := np.zeros(model.vocab.size, np.float32), 0)
            if logits[token]:
                break
            ahead.accept(token)
        assert (logits[token] == 0) == expected


def test_an_object_with_too_few_keys_is_refused(constrain):
    with pytest.raises(RequestError, match="#/minProperties: the object allows fewer keys"):
        constrain(JsonSchema(closed(["^[ab]$"], minProperties=3)))


def random_schema(random, depth=0):
    def inner():
        return random_schema(random, depth + 1)

    def some(**keywords):
        chosen = {key: random.choice(values) for key, values in keywords.items() if random.random() < 0.4}
        return {key: value() if callable(value) else value for key, value in chosen.items()}

    def members():
        return {name: inner() for name in random.sample(["a", "ab", 'é"', ""], random.randint(0, 3))}

    bounds = [-1000, -1.5, -0.25, 0, 0.5, 1, 7, 99.25, 86400, 10**7, 2**60 + 1]
    kinds = ["integer", "number", "string", "enum", "$ref"] + ["object", "array", "anyOf", "allOf"] * 2 * (depth < 2)
    match kind := random.choice(kinds):
        case "integer" | "number":
            steps = [0.25, 1, 3, 60, 997, 86400, 999983]
            keywords = some(minimum=bounds, maximum=bounds, multipleOf=steps)
            keywords |= some(exclusiveMinimum=bounds, exclusiveMaximum=bounds)
            return {"type": kind} | keywords | ({"minimum": 1} if keywords.get("multipleOf") == 86400 else {})
        case "string":
            patterns = ["^a+$", "b", "^[0-9]{3}$", r"^\s", "^$"]
            return {"type": kind} | some(minLength=[0, 2, 5], maxLength=[0, 3, 8], pattern=patterns)
        case "enum":
            values = [None, True, 1, 10, 1.5, "", "a b", "\\", [1, {"a": []}], {"a": " "}, LARGE, [0.1 + 0.2]]
            return {"enum": random.sample(values, 3)}
        case "$ref":
            return {"$ref": "#/$defs/shared"}
        case "object":
            names = [["a"], ["a", "ab"], ["other"]]
            patterns = [lambda name=name: {name: inner()} for name in ("^a$", "^[ab]$", "^a[bc]?$", "^x")]
            keywords = some(required=names, additionalProperties=[False, False, inner], patternProperties=patterns)
            return {"type": kind, "properties": members()} | keywords | some(minProperties=[1, 2, 3])
        case "array":
            return {"type": kind, "items": inner()} | some(minItems=[1, 2], maxItems=[0, 1, 3])
    return {kind: [inner(), inner()]}


def exact(text):
    def without_repeats(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    def number(digits):
        return Decimal(digits) if Decimal(digits) % 1 else int(Decimal(digits))

    return json.loads(text, parse_float=number, object_pairs_hook=without_repeats)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 2000), marks=pytest.mark.slow)], ids=str)
def test_random_schemas_are_refused_or_completed_validly(model, constrain, seeds):
    completed = 0
    for seed in seeds:
        random = Random(seed)
        schema = random_schema(random) | {"$defs": {"shared": random_schema(random, 1)}}
        try:
            make = constrain(JsonSchema(schema))
        except RequestError:
            continue
        # A dead end raises. Random text may outlast the limit, though.
        if (tokens := generate(make, model.vocab, seed, CLOSERS, limit=60)) is not None:
            # The validator follows a reference that is one of its own alternatives for ever.
            with localcontext(prec=1000), suppress(RecursionError):
                document = exact(model.vocab.decode(tokens))
                assert jsonschema.Draft202012Validator(exact(json.dumps(schema))).is_valid(document), (schema, document)
            completed += 1
    assert completed >= len(seeds) / 3
