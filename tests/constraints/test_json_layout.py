import json

import pytest

from llamasrv.chat import JsonSchema
from tests.chat.replies import accepts, encode
from tests.constraints.samples import record

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
PEOPLE = {"type": "array", "items": record(first_name=TEXT, age=NUMBER)}
SCHEMA = record(name=TEXT, city=TEXT, price=TEXT, change=NUMBER, people=PEOPLE, open={"type": "boolean"})
DOCUMENT = {
    "name": 'Al "x, y": {\\',
    "city": "Tromsø",
    "price": "$5",
    "change": -3,
    "people": [{"first_name": "", "age": 30}, {"first_name": "Bo", "age": 4}],
    "open": True,
}
LAYOUTS = [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_forced_tokens_are_those_that_the_model_would_write(model, constrain, layout):
    tokens = encode(model.vocab, json.dumps(DOCUMENT, ensure_ascii=False, **layout))
    constraint, position, saved = constrain(JsonSchema(SCHEMA))(), 0, 0
    while position < len(tokens):
        forced = constraint.forced()
        assert forced == tokens[position : position + len(forced)], model.vocab.decode(tokens[:position])
        for token in forced or [tokens[position]]:
            assert constraint.allowed([token]) == 1
            constraint.accept(token)
            position += 1
        saved += len(forced)
    assert constraint.finished()
    assert saved >= len(tokens) / 4


def test_the_first_whitespace_is_the_models_choice_and_the_rest_follows_it(model, constrain):
    def forced_after(text):
        constraint = constrain(JsonSchema(record(name=TEXT, home_city=TEXT)))()
        for token in encode(model.vocab, text):
            constraint.accept(token)
        return model.vocab.decode(constraint.forced())

    assert forced_after("") == ""
    assert forced_after('{"name":') == ""
    assert forced_after('{"name": "Al",') == ' "home_city":'
    assert forced_after('{\n  "name": "Al",') == '\n  "home_city":'
    assert forced_after('{\n  "name": "Al",\n  "home_city": "Oslo"') == "\n}"


def test_whitespace_is_bounded_whatever_the_schema_says(model, constrain):
    make = constrain(JsonSchema({"type": "object", "x-guidance": {"whitespace_pattern": r"\s*"}}))
    assert all(accepts(make, model.vocab, text) for text in ('{"a":[1,2]}', '{ "a": 1 }', '{\n\t"a": 1\n}'))
    assert not any(accepts(make, model.vocab, text) for text in (" {}", "{}\n", "{  }", "{\n\n\n}", "[]"))
    assert not accepts(make, model.vocab, "{\n" + " " * 65 + "}")
