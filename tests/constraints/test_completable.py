"""A schema that compiles can be completed, and the result validates. Any other is refused before the reply starts."""

import json
from decimal import Decimal, localcontext
from random import Random

import jsonschema
import pytest

from llamasrv.chat import JsonSchema
from llamasrv.errors import RequestError
from tests.chat.replies import accepts, generate
from tests.constraints.test_schemas import CLOSERS, record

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


def random_schema(random, depth=0):
    def inner():
        return random_schema(random, depth + 1)

    def some(**keywords):
        chosen = {key: random.choice(values) for key, values in keywords.items() if random.random() < 0.4}
        return {key: value() if callable(value) else value for key, value in chosen.items()}

    def members():
        return {name: inner() for name in random.sample(["a", "ab", 'é"', ""], random.randint(0, 3))}

    bounds = [-1000, -1.5, 0, 1, 7, 99.25, 86400, 10**7]
    kinds = ["integer", "number", "string", "enum", "$ref"] + ["object", "array", "anyOf", "allOf"] * 2 * (depth < 2)
    match kind := random.choice(kinds):
        case "integer" | "number":
            steps = [0.25, 1, 3, 60, 997, 86400, 999983]
            keywords = some(minimum=bounds, maximum=bounds, exclusiveMaximum=bounds, multipleOf=steps)
            return {"type": kind} | keywords | ({"minimum": 1} if keywords.get("multipleOf") == 86400 else {})
        case "string":
            patterns = ["^a+$", "b", "^[0-9]{3}$", r"^\s", "^$"]
            return {"type": kind} | some(minLength=[0, 2, 5], maxLength=[0, 3, 8], pattern=patterns)
        case "enum":
            return {"enum": random.sample([None, True, 1, 10, 1.5, "", "a b", "\\", [1, {"a": []}], {"a": " "}], 3)}
        case "$ref":
            return {"$ref": "#/$defs/shared"}
        case "object":
            names = [["a"], ["a", "ab"], ["other"]]
            return {"type": kind, "properties": members()} | some(required=names, additionalProperties=[False, inner])
        case "array":
            return {"type": kind, "items": inner()} | some(minItems=[1, 2], maxItems=[0, 1, 3])
    return {kind: [inner(), inner()]}


def exact(text):
    return json.loads(text, parse_float=lambda number: Decimal(number) if Decimal(number) % 1 else int(Decimal(number)))


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)], ids=str)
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
            with localcontext(prec=1000):
                document = exact(model.vocab.decode(tokens))
                assert jsonschema.Draft202012Validator(exact(json.dumps(schema))).is_valid(document), (schema, document)
            completed += 1
    assert completed >= len(seeds) / 3
