"""Whatever is valid for the API renders under every template of llama.cpp's, and all of it is in the prompt."""

import itertools
import json
import re
from random import Random

import pytest
from pydantic import BaseModel, Field

from tests.chat.templates import PATHS, Bundled

QUICK = {
    *("ibm-granite-granite-4.0", "ibm-granite-granite-3.3-2B-Instruct", "google-gemma-4-31B-it", "openai-gpt-oss-120b"),
    *("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "mistralai-Mistral-Nemo-Instruct-2407", "Qwen3.5-4B"),
}
ASK = [{"role": "user", "content": "Go."}]
WORD = re.compile(r"word\d+x")


@pytest.fixture(
    scope="module", params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PATHS]
)
def template(request, tmp_path_factory):
    return Bundled(request.param, tmp_path_factory.mktemp("vocab"))


class Writer(Random):
    """Makes up requests in which every text is a word of its own."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = itertools.count()

    def word(self):
        return f"word{next(self.numbers)}x"

    def schema(self, definitions, depth=0):
        def child():
            return self.schema(definitions, depth + 1)

        def reference():
            name = f"Model{len(definitions)}"
            definitions[name] = {}
            definitions[name] = self.record(definitions, depth + 1)
            if self.random() < 0.3:
                definitions[name]["properties"][self.word()] = {"$ref": f"#/$defs/{name}"}
            return {"$ref": f"#/$defs/{name}"}

        leaves = [
            lambda: {"type": self.choice(["string", "integer", "number", "boolean", "object", "array"])},
            lambda: {"type": ["string", "null"]},
            lambda: {"type": ["string", "integer"], "default": None},
            lambda: {"type": "integer", "enum": [1, 2], "default": 1},
            lambda: {"type": "string", "enum": [self.word(), self.word()]},
            lambda: {"enum": [self.word(), None]},
            lambda: {"const": self.word()},
            dict,
        ]
        branches = [
            lambda: {"type": "array", "items": child()},
            lambda: {"type": "array", "prefixItems": [child(), child()]},
            lambda: {"type": "object", "additionalProperties": child()},
            lambda: {"anyOf": [child(), {"type": "null"}]},
            lambda: {self.choice(["anyOf", "oneOf"]): [child(), child()]},
            lambda: {"allOf": [child()]},
            lambda: self.record(definitions, depth + 1),
            reference,
        ]
        node = self.choice(leaves + branches if depth < 3 else leaves)()
        return node | {"description": self.word()} if self.random() < 0.6 else node

    def record(self, definitions, depth):
        names = [self.word() for _ in range(self.randrange(3))]
        names += self.sample(["type", "description", "items", "required"], self.random() < 0.3)
        properties = {name: self.schema(definitions, depth) for name in names}
        return {"type": "object", "properties": properties, "required": names[:1]}

    def tool(self):
        definitions = {}
        parameters = self.record(definitions, 0) | ({"$defs": definitions} if definitions else {})
        name = self.word() + self.choice(["", "", " of Mine"])
        return {"type": "function", "function": {"name": name, "description": self.word(), "parameters": parameters}}

    def call(self, tools, number):
        values = [self.word, lambda: [self.word(), 1], lambda: {self.word(): None}, lambda: True, dict]
        arguments = {self.word(): self.choice(values)() for _ in range(self.randrange(3))}
        name = self.choice(tools)["function"]["name"] if tools and self.random() < 0.8 else self.word()
        call_id = self.choice([f"call_{number}_0", f"call_{number:024}", f"id{number:07}"])
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}

    def conversation(self, tools):
        """A conversation with calls, from which a client has then trimmed some messages."""
        chat = [{"role": "system", "content": self.word()}] * (self.random() < 0.5)
        for _ in range(self.randint(1, 3)):
            chat.append({"role": "user", "content": self.word()})
            for _ in range(self.randrange(3)):
                calls = [self.call(tools, next(self.numbers)) for _ in range(self.randint(1, 2))]
                chat.append({"role": "assistant", "content": self.choice([None, self.word()]), "tool_calls": calls})
                chat += [{"role": "system", "content": self.word()}] * (self.random() < 0.1)
                results = [{"role": "tool", "tool_call_id": call["id"], "content": self.word()} for call in calls]
                chat += self.sample(results, len(results))
            chat.append({"role": "assistant", "content": self.word()})
        share = self.choice([0, 0.3])
        return [message for message in chat[:-1] if self.random() >= share] or ASK

    def documents(self):
        shapes = [
            self.word,
            lambda: {"title": self.word(), "text": self.word()},
            lambda: {"doc_id": 7, "text": self.word()},
            lambda: {"content": self.word(), "source": {"url": self.word()}},
        ]
        return [self.choice(shapes)() for _ in range(self.randint(1, 2))]


def missing(template, messages, **options):
    return set(WORD.findall(json.dumps([messages, options]))) - set(WORD.findall(template.prompt(messages, **options)))


def test_every_tool_parameter_and_description_is_in_the_prompt(template):
    for seed in range(30):
        tools = [Writer(seed).tool()]
        assert not missing(template, ASK, tools=tools, tool_choice="none"), tools


def test_every_message_call_and_result_is_in_the_prompt(template):
    for seed in range(60):
        writer = Writer(seed)
        tools = [writer.tool() for _ in range(seed % 3)]
        messages = writer.conversation(tools)
        assert not missing(template, messages, tools=tools, tool_choice="none"), messages


def test_every_document_is_in_the_prompt(template):
    for seed in range(12):
        writer = Writer(seed)
        tools = [writer.tool() for _ in range(seed % 2)]
        variables = {"documents": writer.documents()}
        assert not missing(template, writer.conversation(tools), tools=tools, chat_template_kwargs=variables), seed


class Address(BaseModel):
    word1x: str = Field(description="word2x")


class Person(BaseModel):
    word3x: Address
    word4x: list[Address] | None = None


def test_a_nested_models_fields_are_in_the_prompt(template):
    tools = [{"type": "function", "function": {"name": "f", "parameters": Person.model_json_schema()}}]
    assert not missing(template, ASK, tools=tools)


def test_a_parameter_may_be_named_like_a_keyword(template):
    def prompt(name):
        parameters = {"type": "object", "properties": {"a": {"type": "string"}, name: {"type": "boolean"}}}
        return template.prompt(ASK, tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])

    assert prompt("nullable").count("nullable") > prompt("other").count("nullable")
