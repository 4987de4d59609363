import copy
import json
from dataclasses import dataclass

import jsonschema
import pytest

from llamasrv.chat import ChatOptions, JsonSchema, TextDelta, ToolCallDelta
from llamasrv.errors import RequestError
from tests.chat.replies import accepts, encode, generate, parse, shown


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


STRING, INTEGER = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}
SEARCH = record(
    ["count", "query"],
    count=INTEGER,
    exact={"type": "boolean"},
    near={"$ref": "#/$defs/Place"},
    note={"anyOf": [STRING, {"type": "null"}]},
    query=STRING,
    tags={"type": "array", "items": STRING, "maxItems": 2},
    unit={"type": "string", "enum": ["m", "mile"]},
) | {"$defs": {"Place": record(["name"], inside={"$ref": "#/$defs/Place"}, name={"type": "string", "maxLength": 9})}}
TOOLS = [tool("search", SEARCH, description="Search the web.", strict=True), tool("search_again"), tool("now")]
ARGUMENTS = {
    "count": 3,
    "exact": True,
    "near": {"inside": {"name": "Norge"}, "name": "Oslo"},
    "note": None,
    "query": 'a "b" \\ {c}: [d],\n<e> é🦩 ',
    "tags": ["12", ""],
    "unit": "mile",
}
ASK = [{"role": "user", "content": "Look it up."}]


@dataclass
class Family:
    template: str
    vocab: str
    format: str
    end: str
    parallel: bool = True
    header: str = ""


# llama.cpp ships no vocabulary for Mistral, DeepSeek V3.1 or gpt-oss, so one is made with their markers.
FAMILIES = [
    Family("Qwen-Qwen3-0.6B", "qwen35", "Hermes", "<|im_end|>"),
    Family("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "llama-bpe", "Hermes", "<|im_end|>"),
    Family("Qwen3-Coder", "qwen35", "QwenXml", "<|im_end|>"),
    Family("Qwen3.5-4B", "qwen35", "QwenXml", "<|im_end|>"),
    Family("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", "Llama", "<|eot_id|>", parallel=False),
    Family("Mistral-Small-3.2-24B-Instruct-2506", "llama-spm", "Mistral", "</s>"),
    Family("Mistral-Small-3.2-24B-Instruct-2506", "made", "Mistral", "</s>"),
    Family("google-gemma-4-31B-it", "gemma-4", "Gemma", "<|tool_response>"),
    Family("deepseek-ai-DeepSeek-V3.1", "made", "DeepSeek", "<｜end▁of▁sentence｜>"),
    Family("openai-gpt-oss-120b", "made", "Harmony", "<|call|>", False, "<|channel|>final<|message|>"),
    Family("microsoft-Phi-3.5-mini-instruct", "phi-3", "Generic", "<|end|>"),
]
NO_THINKING = {"enable_thinking": False}


class Harness:
    def __init__(self, family, chat, vocab):
        self.family, self.chat, self.vocab = family, chat, vocab

    def turn(self, messages=ASK, tools=TOOLS, **options):
        return self.chat.prepare(messages, ChatOptions(tools, chat_template_kwargs=NO_THINKING, **options))

    def prompt(self, messages, **options):
        return self.vocab.decode(self.turn(messages, **options).tokens, special=True)

    def written(self, *calls):
        """The calls as the template writes them, which is how the model has learnt to."""
        prompt = self.prompt(history(calls)).rpartition("Look it up.")[2]
        start = self.chat._tool_format.trigger if self.family.format != "Harmony" else " to=functions."
        return prompt[prompt.index(start) :].partition(self.family.end)[0]


def history(calls, result="Found."):
    made = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"{result}{call['id']}"} for call in made]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": made}, *results]


@pytest.fixture(params=FAMILIES, ids=lambda family: f"{family.template}-{family.vocab}")
def harness(request, formats, vocabs):
    return Harness(request.param, formats(request.param.template, request.param.vocab), vocabs(request.param.vocab))


def test_a_rendered_call_parses_back_at_every_split(harness):
    calls = [("search", ARGUMENTS), ("now", {})][: 1 + harness.family.parallel]
    text, turn = harness.written(*calls), harness.turn()
    assert type(harness.chat._tool_format).__name__ == harness.family.format
    for chunks in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        reply = parse(turn, chunks)
        assert (reply.text, reply.reasoning, reply.decoded) == ("", "", calls)
    assert parse(turn, [shown(turn, harness.vocab, encode(harness.vocab, text))]).decoded == calls


def test_the_grammar_takes_rendered_calls_and_no_wrong_ones(harness):
    def takes(*calls, **options):
        return accepts(harness.turn(**options).constraint, harness.vocab, harness.written(*calls))

    for choice in ("auto", "required"):
        assert takes(("search", ARGUMENTS), tool_choice=choice)
        assert takes(("search", {"count": 0, "query": ""}), tool_choice=choice)
        assert takes(("search_again", {}), tool_choice=choice)
        assert not takes(("searching", {}), tool_choice=choice)
        assert not takes(("search", {"count": 3}), tool_choice=choice)
        for wrong in ({"count": 10}, {"unit": "mi"}, {"tags": ["a"] * 3}, {"near": {"name": "x" * 10}}, {"z": 1}):
            assert not takes(("search", ARGUMENTS | wrong), tool_choice=choice)
    named = {"type": "function", "function": {"name": "now"}}
    assert takes(("now", {}), tool_choice=named)
    assert not takes(("search_again", {}), tool_choice=named)
    if harness.family.parallel:
        assert takes(("now", {}), ("search", ARGUMENTS))
        assert not takes(("now", {}), ("now", {}), parallel_tool_calls=False)


def test_whatever_the_grammar_allows_is_a_valid_call(harness):
    turn, ended = harness.turn(tools=TOOLS[:1], tool_choice="required", reasoning_budget=2), 0
    favour = ['"', "}", "]", ",", "\n", "</", "parameter", ">", '<|"|>']
    for seed in range(4):
        if tokens := generate(turn.constraint, harness.vocab, seed, favour, limit=150):
            reply = parse(turn, shown(turn, harness.vocab, tokens))
            assert reply.calls
            for _, arguments in reply.decoded:
                jsonschema.validate(arguments, SEARCH)
            ended += 1
    assert ended or harness.family.format == "QwenXml"


def test_plain_answers_stream_word_by_word_unless_a_call_is_required(harness):
    turn, words = harness.turn(), ["It", " is", " 5", " {", "<3", " 🦩"]
    parser = turn.parser()
    assert parser.feed(harness.family.header) == []
    assert [parser.feed(word) for word in words] == [[TextDelta(word)] for word in words]
    answer = harness.family.header + "".join(words)
    assert accepts(turn.constraint, harness.vocab, answer)
    assert not accepts(harness.turn(tool_choice="required").constraint, harness.vocab, answer)


def test_text_may_come_before_a_call(harness):
    if not harness.chat._tool_format.follows_text:
        pytest.skip("calls only open a reply")
    text, turn = "Let me see.\n" + harness.written(("now", {})), harness.turn()
    reply = parse(turn, text)
    assert (reply.text, reply.decoded) == ("Let me see.", [("now", {})])
    assert accepts(turn.constraint, harness.vocab, text)
    assert not accepts(turn.constraint, harness.vocab, text.replace("now", "then"))


def test_a_trigger_spelled_out_is_constrained_too(formats, vocabs):
    vocab = vocabs("qwen35")
    constraint = formats("Qwen-Qwen3-0.6B", "qwen35").prepare(ASK, ChatOptions(TOOLS)).constraint()
    for token in encode(vocab, "So <tool_") + encode(vocab, "call>"):
        constraint.accept(token)
    assert vocab.decode(constraint.forced()).startswith('\n{"name":')


def test_arguments_stream_as_they_come(harness):
    parser = harness.turn().parser()
    text = harness.written(("search", {"count": 1, "query": "one two"}))
    parser.feed(text.partition(" two")[0])
    assert parser.feed(" two") == [ToolCallDelta(0, None, None, " two")]


def test_a_call_cut_short_is_a_prefix_and_may_be_sent_back(harness):
    text, turn = harness.written(("search", ARGUMENTS | {"exact": False, "note": "a"})), harness.turn()
    [[_, whole]] = parse(turn, [text]).calls
    for cut in range(len(text)):
        for _, arguments in parse(turn, [text[:cut]]).calls:
            # Text that was held back as the start of a closing marker comes out at the end.
            assert whole.startswith(arguments[:-14])
    messages = history([("search", {})])
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"query": "unfinis'
    assert "unfinis" in harness.prompt(messages)


def test_history_carries_definitions_calls_and_results(harness):
    messages = [*history([("search", ARGUMENTS), ("now", {})]), {"role": "assistant", "content": "Done."}]
    messages.append({"role": "user", "content": "Thanks."})
    tools, before = copy.deepcopy(TOOLS), copy.deepcopy(messages)
    prompt = harness.prompt(messages, tools=tools)
    assert [prompt.count(text) for text in ("Search the web.", "Norge", "Found.call_0", "Found.call_1")] == [1] * 4
    assert '\\"count\\"' not in prompt
    assert (messages, tools) == (before, TOOLS)


def test_markers_in_tools_and_results_stay_text(harness):
    def markers(text):
        tools = [tool("f", record(a={"type": "string", "description": text, "enum": [text[-4:]]}), description=text)]
        tokens = harness.turn(history([("f", {"a": text})], result=text), tools=tools).tokens
        return [token for token in tokens if token in structural.values()]

    structural = harness.chat._tokenizer.markers
    assert markers(" ".join(text for text in structural if text in harness.chat._template.source)) == markers("x")


def test_a_structured_answer_and_calls_go_together(harness):
    turn = harness.turn(output=JsonSchema(record(name=STRING)))
    answer = '{"name":"a b"}'
    assert accepts(turn.constraint, harness.vocab, harness.family.header + answer)
    assert accepts(turn.constraint, harness.vocab, harness.written(("now", {})))
    assert not accepts(turn.constraint, harness.vocab, harness.family.header + "Hello")
    quoting = answer.replace("a b", "[TOOL_CALLS] <tool_call>")
    assert parse(turn, harness.family.header + quoting).text == quoting
    assert parse(turn, harness.written(("now", {}))).decoded == [("now", {})]


def test_none_offers_no_tools(harness):
    assert harness.turn(tool_choice="none").constraint is None
    assert "Search the web." not in harness.prompt(ASK, tool_choice="none")


def test_loose_tools_relax_and_strict_ones_name_the_path(harness):
    schema = record(
        a={"type": "array", "items": INTEGER, "uniqueItems": True}, b={"type": "string", "pattern": "(?=x)"}
    )
    text = harness.written(("f", {"a": [1, 1], "b": "y"}))
    assert accepts(harness.turn(tools=[tool("f", schema)]).constraint, harness.vocab, text)
    with pytest.raises(RequestError, match="#/properties/a/uniqueItems") as error:
        harness.turn(tools=[tool("f", schema, strict=True)])
    assert error.value.param == "tools[0].function.parameters"


def test_free_form_arguments(harness):
    call = ("f", {"a": [1, {"b": None}], "c": "text"})
    turn = harness.turn(tools=[tool("f", {"type": "object"})])
    assert accepts(turn.constraint, harness.vocab, harness.written(call))
    assert parse(turn, harness.written(call)).decoded == [call]


def test_a_recursive_model_is_a_tool(harness):
    schema = {"$ref": "#/$defs/Place", "$defs": SEARCH["$defs"]}
    call = ("f", ARGUMENTS["near"])
    turn = harness.turn(tools=[tool("f", schema, strict=True)], tool_choice="required")
    assert accepts(turn.constraint, harness.vocab, harness.written(call))
    assert not accepts(turn.constraint, harness.vocab, harness.written(("f", {"inside": {}, "name": "a"})))
    assert parse(turn, harness.written(call)).decoded == [call]


def test_a_strict_pattern_holds_or_is_refused(formats, vocabs):
    options = ChatOptions([tool("f", record(a={"type": "string", "pattern": "^x+$"}), strict=True)], "required")
    turn = formats("Qwen3-Coder", "qwen35").prepare(ASK, options)
    text = '<tool_call>\n<function=f>\n<parameter=a>\n"xx"\n</parameter>\n</function>\n</tool_call>'
    assert parse(turn, text).decoded == [("f", {"a": "xx"})]
    assert accepts(turn.constraint, vocabs("qwen35"), text)
    assert not accepts(turn.constraint, vocabs("qwen35"), text.replace("xx", "y"))
    with pytest.raises(RequestError, match="#/properties/a/pattern"):
        formats("google-gemma-4-31B-it", "gemma-4").prepare(ASK, options)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        (ChatOptions([{"type": "web_search"}]), "tools[0]"),
        (ChatOptions([tool('a"b')]), "tools[0].function.name"),
        (ChatOptions([tool("a"), tool("a")]), "tools[1].function.name"),
        (ChatOptions([tool("a", description=1)]), "tools[0].function.description"),
        (ChatOptions([tool("a", "{}")]), "tools[0].function.parameters"),
        (ChatOptions([tool("a", STRING)]), "tools[0].function.parameters"),
        (ChatOptions([tool("a", record(b={"type": "text"}))]), "tools[0].function.parameters"),
        (ChatOptions([tool(f"f{n}") for n in range(513)]), "tools"),
        (ChatOptions([tool("a")], "any"), "tool_choice"),
        (ChatOptions([tool("a")], {"type": "function", "function": {"name": "b"}}), "tool_choice"),
        (ChatOptions([], "required"), "tool_choice"),
    ],
)
def test_bad_tools_are_refused_by_place(smol, options, param):
    with pytest.raises(RequestError) as error:
        smol.prepare(ASK, options)
    assert error.value.param == param
