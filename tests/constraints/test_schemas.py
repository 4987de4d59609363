import copy
import datetime
import enum
import functools
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import native
from llamasrv.chat import ChatFormat, Choices, JsonSchema, Regex
from llamasrv.constraints.guided import GrammarCache
from llamasrv.constraints.token_table import TokenTable
from llamasrv.errors import DecodeError, RequestError
from tests.chat.replies import accepts, encode, generate
from tests.constraints.samples import CLOSERS, record


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list[Annotated["Cat | Dog", pydantic.Field(discriminator="kind")]] = pydantic.Field(max_length=1)


class Empty(pydantic.BaseModel):
    pass


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=100_000)
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}\d$")
    age: int | None = pydantic.Field(ge=0, lt=130)
    size: enum.Enum("Size", {"S": "s", "L": "l"})
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    born: datetime.date
    id: uuid.UUID
    key: pydantic.UUID4
    pair: tuple[bool, None]
    nothing: Empty
    counts: dict[str, bool]


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


def chain(length, last):
    links = {str(n): {"properties": {"next": {"$ref": f"#/components/{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/components/0", "components": {**links, str(length): last}}


def test_references_are_followed_up_to_the_limit(model, constrain):
    assert accepts(constrain(JsonSchema(chain(190, {}))), model.vocab, '{"next":{"next":{}}}')


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", ["2024-02-29", "2000-02-29", "2023-02-28", "2023-12-29"], ["2023-02-29", "2100-02-29", "2023-04-31"]),
        (
            "date-time",
            ["2024-02-29T23:59:59Z", "2023-01-29T00:00:00Z"],
            ["2023-02-29T00:00:00Z", "2023-01-01T10:00:60Z"],
        ),
        ("time", ["10:00:59+01:00"], ["10:00:60+01:00"]),
    ],
)
def test_impossible_dates_and_times_are_rejected(model, constrain, name, valid, invalid):
    make = constrain(JsonSchema({"type": "string", "format": name}))
    assert [text for text in valid + invalid if accepts(make, model.vocab, f'"{text}"')] == valid


def test_a_byte_order_mark_is_whitespace_in_a_pattern(model, constrain):
    make = constrain(JsonSchema({"type": "string", "pattern": r"^\S[\S-]\\S$"}))
    texts = ["ab\\S", "\ufeffb\\S", "a\ufeff\\S"]
    assert [accepts(make, model.vocab, json.dumps(text, ensure_ascii=False)) for text in texts] == [True, False, False]


def test_pydantic_schemas_give_valid_objects(model, constrain):
    schema = Owner.model_json_schema()
    before = copy.deepcopy(schema)
    make = constrain(JsonSchema(schema))
    for seed in range(3):
        assert Owner.model_validate_json(model.vocab.decode(generate(make, model.vocab, seed, CLOSERS))).code
    assert schema == before


def test_mcp_schemas_compile(model, constrain):
    schema = record(
        url={"type": "string", "format": "uri"},
        count={"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1, "nullable": True},
        env={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}},
        again={"$ref": "#/properties/count"},
        decimal={"anyOf": [{"type": "number"}, {"type": "string", "pattern": "^(?!^[-+.]*$)[0-9.]*$"}]},
    ) | {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
    text = '{"url":"https://example.com/","count":1,"env":{"a":"b"},"again":2,"decimal":1.5}'
    assert accepts(constrain(JsonSchema(schema)), model.vocab, text)


LEAVES = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "integer", "minimum": -3, "maximum": 40, "multipleOf": 4},
        {"type": "string", "minLength": 1, "maxLength": 3},
        {"type": "string", "pattern": "^a[bc]?$"},
        {"enum": [None, "<|im_end|>", 'é"\n', [1]]},
    ]
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        inner.map(lambda items: {"type": "array", "items": items, "maxItems": 2}),
        st.dictionaries(st.sampled_from(["a", "ab", "$ref", "é"]), inner).map(lambda fields: record(**fields)),
        st.lists(inner, min_size=1, max_size=2).map(lambda branches: {"anyOf": branches}),
    ),
    max_leaves=5,
)


@settings(max_examples=40)
@given(schema=SCHEMAS, seed=st.integers(0, 99))
def test_every_reply_is_valid(model, constrain, schema, seed):
    tokens = generate(constrain(JsonSchema(schema)), model.vocab, seed, CLOSERS)
    jsonschema.validate(json.loads(model.vocab.decode(tokens)), schema)


def test_fixed_text_is_forced_and_the_end_is_known_without_sampling(model, constrain):
    constraint = constrain(JsonSchema(record(first_name={"const": "Ada"}, ok={"type": "boolean"})))()
    for token in encode(model.vocab, '{"first_name": "'):
        constraint.accept(token)
    forced = constraint.forced()
    assert model.vocab.decode(forced) == 'Ada", "ok":'
    assert constraint.allowed([*forced, model.vocab.eos]) == len(forced)
    for token in [*forced, *encode(model.vocab, " true}")]:
        assert not constraint.finished()
        constraint.accept(token)
    logits = np.zeros(model.vocab.size, np.float32)
    constraint.mask(logits, 0)
    assert constraint.finished()
    assert set(np.flatnonzero(logits == 0)) <= model.vocab.eog


def test_a_failed_constraint_does_not_affect_another(model, constrain):
    make = constrain(Choices(["yes"]))
    with pytest.raises(DecodeError):
        make().accept(encode(model.vocab, "no")[0])
    assert accepts(make, model.vocab, "yes")


@pytest.mark.parametrize(
    ("part", "keyword", "valid"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", "[1,1]"),
        ({"not": {"type": "null"}}, "not", "null"),
        ({"type": "string", "pattern": "^(?=a)"}, "pattern", '"b"'),
        ({"type": "string", "format": "iri"}, "format", '"b"'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf", "1"),
    ],
)
def test_strict_names_the_path_and_loose_relaxes(model, constrain, part, keyword, valid):
    with pytest.raises(RequestError, match=f"at #/properties/a/{keyword}: "):
        constrain(JsonSchema(record(a=part)))
    make = constrain(JsonSchema(record(a=part), strict=False))
    assert accepts(make, model.vocab, f'{{"a":{valid}}}')
    assert not accepts(make, model.vocab, "{}")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (JsonSchema(record(a={"$ref": "other.json"}), strict=False), r"#/properties/a/\$ref: only references within"),
        (JsonSchema(record(a={"$ref": "#/$defs/A"})), r"no schema at #/\$defs/A"),
        (JsonSchema({"$ref": "#"}), "cannot be enforced"),
        (JsonSchema(record(a={"type": "text"}), strict=False), "#/properties/a/type"),
        (JsonSchema(record(a={"type": "integer", "minimum": 2, "maximum": 1})), "#/properties/a/m"),
        (JsonSchema(record(a="string")), "#/properties/a: expected a schema"),
        (JsonSchema({"minLength": "é" * 200}), "#/minLength"),
        (JsonSchema({"required": [["a" + "é" * 200]]}), "cannot be enforced"),
        (JsonSchema({"const": float("nan")}), "not JSON"),
        (JsonSchema("{}"), "must be a JSON Schema"),
        (JsonSchema(chain(2000, {})), "references lead more than"),
        (JsonSchema(chain(2000, {"$ref": "#"})), "references lead more than"),
        (JsonSchema(nested(5000)), "nested more than"),
        (JsonSchema({"description": "x" * 2**20}), "larger than"),
        (JsonSchema(record(**{f"p{n}": {} for n in range(1001)})), "at most 1,000 members"),
        (Regex("(a"), "unclosed group"),
        (Regex(r"(a)\1"), "backreferences"),
        (Regex("(" * 4000 + ")" * 4000), "nested"),
        (Regex("a" * 70_000), "larger than"),
        (Regex(r"[^\s\S]"), "cannot be enforced"),
        (Choices([]), "at least one"),
        (Choices("yes"), "list"),
        (Choices([1]), "must be text"),
        ("json", "output must be"),
    ],
)
def test_bad_output_is_refused_with_the_location(constrain, output, message):
    with pytest.raises(RequestError, match=message):
        constrain(output)


@pytest.mark.parametrize(
    ("output", "valid", "invalid"),
    [
        (Regex(r"^\d+/\w\n?$"), ["1/a", "22/b\n"], ["1/", "x1/a", "٣/a"]),
        (Regex("a\nb|/ %json"), ["a\nb", "/ %json"], ["a", "{}"]),
        (Regex(""), [""], ["a"]),
        (Choices(["a", "ab", "", 'x"\\\n\x7f|']), ["a", "ab", "", 'x"\\\n\x7f|'], ["abc", "x"]),
    ],
)
def test_regexes_and_choices_match_the_whole_reply(model, constrain, output, valid, invalid):
    make = constrain(output)
    assert [text for text in valid + invalid if accepts(make, model.vocab, text)] == valid


@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_forced_text_is_exact_and_never_a_marker(upstream, name):
    with native.Model(upstream / f"models/ggml-vocab-{name}.gguf", vocab_only=True) as model:
        text = "one </s> ▁two <|end|>  é🦩"
        tokens = generate(ChatFormat(model.vocab, None).constrain(Choices([text])), model.vocab)
        assert b"".join(model.vocab.piece(token, special=False) for token in tokens).decode() == text


def test_the_cache_keeps_recent_grammars_within_its_cap(model):
    table = TokenTable(model.vocab, (), lambda text: model.vocab.encode(text, add_special=False))
    cache, written = GrammarCache(table, capacity=1 << 20), []
    for key in [*"abacadaeafa", "b"]:
        cache.get(key, lambda key=key: written.append(key) or f'start: "{key}"', "test")
        assert cache.size <= 1 << 20
    assert written == list("abcdefb")
