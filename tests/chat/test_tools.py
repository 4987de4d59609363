import copy
import json
from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest

from llamasrv.chat import ChatFormat, JsonSchema, PromptOptions, TextDelta, ToolCallDelta
from llamasrv.errors import RequestError
from tests.chat.replies import accepts, encode, generate, parse, visible_text
from tests.chat.tool_samples import ARGUMENTS, ASK, INTEGER, SEARCH, STRING, TOOLS, record, tool


@dataclass
class Family:
    """One row of the table of tool formats: a chat template, and what to expect of it."""

    template: str  # Its name in llama.cpp's models/templates.
    vocab: str  # NAME in llama.cpp's models/ggml-vocab-NAME.gguf, or "synthetic".
    format: str  # The name of the format that must be detected.
    end: str  # What the template writes after a message's calls.
    parallel: bool = True  # Whether a message may have several calls.
    header: str = ""  # What precedes a plain answer.


# llama.cpp ships no vocabulary for Mistral, DeepSeek V3.1 or gpt-oss, so a synthetic one has their markers.
FAMILIES = [
    Family("Qwen-Qwen3-0.6B", "qwen35", "json", "<|im_end|>"),
    Family("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "llama-bpe", "json", "<|im_end|>"),
    Family("Qwen3-Coder", "qwen35", "tagged", "<|im_end|>"),
    Family("Qwen3.5-4B", "qwen35", "tagged", "<|im_end|>"),
    Family("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", "json", "<|eot_id|>", parallel=False),
    Family("Mistral-Small-3.2-24B-Instruct-2506", "llama-spm", "json", "</s>"),
    Family("Mistral-Small-3.2-24B-Instruct-2506", "synthetic", "json", "</s>"),
    Family("google-gemma-4-31B-it", "gemma-4", "gemma", "<|tool_response>"),
    Family("deepseek-ai-DeepSeek-V3.1", "synthetic", "json", "<｜end▁of▁sentence｜>"),
    Family("openai-gpt-oss-120b", "synthetic", "harmony", "<|call|>", False, "<|channel|>final<|message|>"),
    Family("LFM2.5-8B-A1B", "qwen35", "pythonic", "<|im_end|>"),
    Family("GLM-4.7-Flash", "synthetic", "tagged", "<|observation|>"),
    Family("microsoft-Phi-3.5-mini-instruct", "phi-3", "generic", "<|end|>"),
]
NO_THINKING = {"enable_thinking": False}


class Harness:
    def __init__(self, family, chat, vocab):
        self.family, self.chat, self.vocab = family, chat, vocab

    def turn(self, messages=ASK, tools=TOOLS, **options):
        return self.chat.prepare(messages, PromptOptions(tools, chat_template_kwargs=NO_THINKING, **options))

    def prompt(self, messages, **options):
        return self.vocab.decode(self.turn(messages, **options).tokens, special=True)

    def rendered_calls(self, *calls):
        """Return the calls as the template renders them, which is what the model was trained to write."""
        prompt = self.prompt(history(calls)).rpartition("Look it up.")[2]
        start = self.chat._tool_format.syntax.opening if self.family.format != "harmony" else " to=functions."
        return prompt[prompt.index(start) :].partition(self.family.end)[0]


def history(calls, result="Found."):
    tool_calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"{result}{call['id']}"} for call in tool_calls]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": tool_calls}, *results]


@pytest.fixture(params=FAMILIES, ids=lambda family: f"{family.template}-{family.vocab}")
def harness(request, formats, vocabs):
    return Harness(request.param, formats(request.param.template, request.param.vocab), vocabs(request.param.vocab))


def test_a_rendered_call_parses_back_at_every_split(harness):
    calls = [("search", ARGUMENTS), ("now", {})][: 1 + harness.family.parallel]
    text, turn = harness.rendered_calls(*calls), harness.turn()
    assert harness.chat.describe_tools().startswith(f"{harness.family.format}: ")
    for chunks in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        reply = parse(turn, chunks)
        assert (reply.text, reply.reasoning, reply.decoded) == ("", "", calls)
    assert parse(turn, [visible_text(turn, harness.vocab, encode(harness.vocab, text))]).decoded == calls


def test_the_grammar_accepts_rendered_calls_and_no_wrong_ones(harness):
    def is_accepted(*calls, **options):
        return accepts(harness.turn(**options).constraint, harness.vocab, harness.rendered_calls(*calls))

    for choice in ("auto", "required"):
        assert is_accepted(("search", ARGUMENTS), tool_choice=choice)
        assert is_accepted(("search", {"count": 0, "query": ""}), tool_choice=choice)
        assert is_accepted(("search_again", {}), tool_choice=choice)
        assert not is_accepted(("searching", {}), tool_choice=choice)
        assert not is_accepted(("search", {"count": 3}), tool_choice=choice)
        for wrong in ({"count": 10}, {"unit": "mi"}, {"tags": ["a"] * 3}, {"near": {"name": "x" * 10}}, {"z": 1}):
            assert not is_accepted(("search", ARGUMENTS | wrong), tool_choice=choice)
    named = {"type": "function", "function": {"name": "now"}}
    assert is_accepted(("now", {}), tool_choice=named)
    assert not is_accepted(("search_again", {}), tool_choice=named)
    if harness.family.parallel:
        assert is_accepted(("now", {}), ("search", ARGUMENTS))
        assert not is_accepted(("now", {}), ("now", {}), parallel_tool_calls=False)


@pytest.mark.slow
def test_whatever_the_grammar_allows_is_a_valid_call(harness):
    turn, ended = (
        harness.turn(tools=TOOLS[:1], tool_choice="required", reasoning_budget=2, parallel_tool_calls=False),
        0,
    )
    prefer = ['"', "}", "]", ",", ")", "\n", "</", "parameter", ">", '<|"|>']
    for seed in range(4):
        if tokens := generate(turn.constraint, harness.vocab, seed, prefer, limit=400):
            reply = parse(turn, visible_text(turn, harness.vocab, tokens))
            assert reply.calls
            for _, arguments in reply.decoded:
                jsonschema.validate(arguments, SEARCH)
            ended += 1
    assert ended or harness.family.format == "tagged"


def test_plain_answers_stream_word_by_word_unless_a_call_is_required(harness):
    turn, words = harness.turn(), ["It", " is", " 5", " {", "<3", " 🦩"]
    parser = turn.parser()
    assert parser.feed(harness.family.header) == []
    assert [parser.feed(word) for word in words] == [[TextDelta(word)] for word in words]
    answer = harness.family.header + "".join(words)
    assert accepts(turn.constraint, harness.vocab, answer)
    assert not accepts(harness.turn(tool_choice="required").constraint, harness.vocab, answer)


def test_text_may_come_before_a_call(harness):
    if not harness.chat._tool_format.allows_text_before:
        pytest.skip("calls only open a reply")
    text, turn = "Let me see.\n" + harness.rendered_calls(("now", {})), harness.turn()
    reply = parse(turn, text)
    assert (reply.text, reply.decoded) == ("Let me see.", [("now", {})])
    assert accepts(turn.constraint, harness.vocab, text)
    assert not accepts(turn.constraint, harness.vocab, text.replace("now", "then"))


def test_a_trigger_spelled_out_is_constrained_too(formats, vocabs):
    vocab = vocabs("qwen35")
    constraint = formats("Qwen-Qwen3-0.6B", "qwen35").prepare(ASK, PromptOptions(TOOLS)).constraint()
    for token in encode(vocab, "So <tool_") + encode(vocab, "call>"):
        constraint.accept(token)
    assert vocab.decode(constraint.forced()).startswith('\n{"name":')


def test_arguments_stream_as_they_come(harness):
    parser = harness.turn().parser()
    text = harness.rendered_calls(("search", {"count": 1, "query": "one two"}))
    parser.feed(text.partition(" two")[0])
    assert parser.feed(" two") == [ToolCallDelta(0, None, None, " two")]


def test_a_truncated_call_is_a_prefix_and_may_be_sent_back(harness):
    text, turn = harness.rendered_calls(("search", ARGUMENTS | {"exact": False, "note": "a"})), harness.turn()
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
    assert accepts(turn.constraint, harness.vocab, harness.rendered_calls(("now", {})))
    assert not accepts(turn.constraint, harness.vocab, harness.family.header + "Hello")
    quoting = answer.replace("a b", "[TOOL_CALLS] <tool_call>")
    assert parse(turn, harness.family.header + quoting).text == quoting
    assert parse(turn, harness.rendered_calls(("now", {}))).decoded == [("now", {})]


def test_none_keeps_the_prompt_and_allows_no_call(harness):
    turn = harness.turn(tool_choice="none")
    assert turn.tokens == harness.turn().tokens
    assert accepts(turn.constraint, harness.vocab, harness.family.header + "It is five.")
    assert not accepts(turn.constraint, harness.vocab, harness.rendered_calls(("now", {})))


def test_loose_tools_relax_and_strict_ones_name_the_path(harness):
    schema = record(
        a={"type": "array", "items": INTEGER, "uniqueItems": True}, b={"type": "string", "pattern": "(?=x)"}
    )
    text = harness.rendered_calls(("f", {"a": [1, 1], "b": "y"}))
    assert accepts(harness.turn(tools=[tool("f", schema)]).constraint, harness.vocab, text)
    with pytest.raises(RequestError, match="#/properties/a/uniqueItems") as error:
        harness.turn(tools=[tool("f", schema, strict=True)])
    assert error.value.param == "tools[0].function.parameters"


def test_a_count_of_keys_that_repeats_could_meet_is_refused_in_a_strict_tool(smol):
    with pytest.raises(RequestError, match="#/properties/a/minProperties"):
        smol.prepare(ASK, PromptOptions([tool("f", record(a={"type": "object", "minProperties": 2}), strict=True)]))


def test_numbers_are_exact_in_every_format(harness):
    schema = record(id={"enum": [1234567890123456789]}, share={"type": "number", "exclusiveMinimum": 0, "maximum": 0.5})
    make = harness.turn(tools=[tool("f", schema, strict=True)]).constraint
    for id, share, is_valid in [
        (1234567890123456789, 0.5, True),
        (1234567890123456768, 0.5, False),
        (1234567890123456789, 0, False),
    ]:
        assert accepts(make, harness.vocab, harness.rendered_calls(("f", {"id": id, "share": share}))) == is_valid


def test_free_form_arguments(harness):
    call = ("f", {"a": [1, {"b": None}], "c": "text"})
    turn = harness.turn(tools=[tool("f", {"type": "object"})])
    assert accepts(turn.constraint, harness.vocab, harness.rendered_calls(call))
    assert parse(turn, harness.rendered_calls(call)).decoded == [call]


def test_a_recursive_model_is_a_tool(harness):
    schema = {"$ref": "#/$defs/Place", "$defs": SEARCH["$defs"]}
    call = ("f", ARGUMENTS["near"])
    turn = harness.turn(tools=[tool("f", schema, strict=True)], tool_choice="required")
    assert accepts(turn.constraint, harness.vocab, harness.rendered_calls(call))
    assert not accepts(turn.constraint, harness.vocab, harness.rendered_calls(("f", {"inside": {}, "name": "a"})))
    assert parse(turn, harness.rendered_calls(call)).decoded == [call]


def test_a_strict_pattern_holds_or_is_refused(formats, vocabs):
    options = PromptOptions([tool("f", record(a={"type": "string", "pattern": "^x+$"}), strict=True)], "required")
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
        (PromptOptions([{"type": "web_search"}]), "tools[0]"),
        (PromptOptions([tool("a\nb")]), "tools[0].function.name"),
        (PromptOptions([tool("a"), tool("a")]), "tools[1].function.name"),
        (PromptOptions([tool("a", description=1)]), "tools[0].function.description"),
        (PromptOptions([tool("a", "{}")]), "tools[0].function.parameters"),
        (PromptOptions([tool("a", STRING)]), "tools[0].function.parameters"),
        (PromptOptions([tool("a", record(b={"type": "text"}), strict=True)]), "tools[0].function.parameters"),
        (PromptOptions([tool(f"f{n}") for n in range(513)]), "tools"),
        (PromptOptions([tool("a")], "any"), "tool_choice"),
        (PromptOptions([tool("a")], {"type": "function", "function": {"name": "b"}}), "tool_choice"),
        (PromptOptions([], "required"), "tool_choice"),
    ],
)
def test_bad_tools_are_refused_with_the_parameter_path(smol, options, param):
    with pytest.raises(RequestError) as error:
        smol.prepare(ASK, options)
    assert error.value.param == param


def test_an_answer_in_json_may_start_like_a_llama_call(formats, vocabs):
    schema = JsonSchema({"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "type": "object"})
    options = PromptOptions([{"type": "function", "function": {"name": "f"}}], output=schema)
    turn = formats("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe").prepare([{"role": "user", "content": "a"}], options)
    call, answers = '{"name": "f", "parameters": {}}', ['{"name": "Al", "age": 3}', '{"name": "f", "age": 3}']
    assert all(accepts(turn.constraint, vocabs("llama-bpe"), text) for text in [call, *answers])
    assert parse(turn, call).calls == [["f", "{}"]]
    assert [parse(turn, text).text for text in answers] == answers


def test_the_template_for_tools_is_used_only_with_tools(model, sources):
    source = sources("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    both = ChatFormat(model.vocab, model.chat_template, source)
    for options, template in [
        (PromptOptions([tool("f")]), source),
        (PromptOptions([tool("f")], tool_choice="none"), source),
        (PromptOptions(), model.chat_template),
    ]:
        chat = [{"role": "user", "content": "a"}]
        assert both.prepare(chat, options).tokens == ChatFormat(model.vocab, template).prepare(chat, options).tokens


def test_arguments_come_in_any_order(harness):
    for count in (3, 9):  # Up to five, the grammar knows which it has seen.
        names = [f"a{index}" for index in range(count)]
        turn = harness.turn(tools=[tool("read", record(names[1:2], **dict.fromkeys(names, INTEGER)))])
        for order in (names, names[::-1], [names[2], names[1]], names[1:2]):
            text = harness.rendered_calls(("read", dict.fromkeys(order, 1)))
            assert accepts(turn.constraint, harness.vocab, text)
        assert not accepts(turn.constraint, harness.vocab, harness.rendered_calls(("read", {"a2": 1, "a0": 1})))


CALL_OF_NOW = "<tool_call>\n<function=now>\n</function>\n</tool_call>"


def test_qwen_may_leave_out_the_outer_tag(formats, vocabs):
    turn, text = formats("Qwen3-Coder", "qwen35").prepare(ASK, PromptOptions(TOOLS)), "So:" + CALL_OF_NOW[11:]
    assert accepts(turn.constraint, vocabs("qwen35"), text)
    assert not accepts(turn.constraint, vocabs("qwen35"), text.replace("now", "then"))
    assert (parse(turn, text).text, parse(turn, text).decoded) == ("So:", [("now", {})])


@pytest.mark.parametrize("vocab_name", ["qwen35", "synthetic"])
@pytest.mark.parametrize(
    "value", ["a.txt", "", "<parameter>1</parameter>\n  <parameter>2</parameter>", "a</parameter>b"]
)
@pytest.mark.parametrize("gap", ["", "\n"])
def test_qwen_may_leave_out_the_break_before_a_closing_tag(formats, vocabs, vocab_name, value, gap):
    schema = record(path=STRING, count=INTEGER, short=STRING | {"maxLength": 2}, unit={"enum": ["m"]}, text=STRING)
    turn = formats("Qwen3-Coder", vocab_name).prepare(ASK, PromptOptions([tool("f", schema)]))
    arguments = {"path": value, "count": 5, "short": "ab", "unit": "m", "text": value}
    written = "".join(f"<parameter={key}>\n{item}{gap}</parameter>\n" for key, item in arguments.items())
    text = f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>"
    assert accepts(turn.constraint, vocabs(vocab_name), text)
    assert not accepts(turn.constraint, vocabs(vocab_name), text.replace("count>", "other>"))
    for chunks in [[text], text]:
        assert parse(turn, chunks).decoded == [("f", arguments)]


def test_a_name_that_the_syntax_cannot_hold_gets_an_alias(harness):
    tools = [tool("Find Recipe"), tool("Find_Recipe"), tool("天气")]
    for name, alias in [("Find Recipe", "Find_Recipe_"), ("Find_Recipe", "Find_Recipe"), ("天气", "天气")]:
        turn = harness.turn(tools=tools, tool_choice={"type": "function", "function": {"name": name}})
        text = harness.rendered_calls((alias, {}))
        assert accepts(turn.constraint, harness.vocab, text)
        assert parse(turn, text).decoded == [(name, {})]
    assert harness.prompt(history([("Find Recipe", {})]), tools=tools).count("Find Recipe") == 1


def test_qwen_may_call_from_inside_its_reasoning(formats, vocabs):
    turn, text = (
        formats("Qwen3.5-4B", "synthetic").prepare(ASK, PromptOptions(TOOLS)),
        "I need the time.\n" + CALL_OF_NOW,
    )
    assert accepts(turn.constraint, vocabs("synthetic"), text)
    assert not accepts(turn.constraint, vocabs("synthetic"), text.replace("now", "then"))
    reply = parse(turn, text)
    assert (reply.reasoning, reply.text, reply.decoded) == ("I need the time.", "", [("now", {})])


def test_gpt_oss_may_write_a_preamble(formats, vocabs):
    turn = formats("openai-gpt-oss-120b", "synthetic").prepare(ASK, PromptOptions(TOOLS))
    text = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    text += "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    assert accepts(turn.constraint, vocabs("synthetic"), text)
    assert (parse(turn, text).text, parse(turn, text).decoded) == ("One moment.", [("now", {})])


def test_a_python_call_may_use_either_quote(formats, vocabs):
    turn = formats("LFM2.5-8B-A1B", "qwen35").prepare(ASK, PromptOptions(TOOLS))
    text = r"""<|tool_call_start|>[search(query='it\'s "a" \u00e9', count=1, tags=['x', "y"])]<|tool_call_end|>"""
    assert accepts(turn.constraint, vocabs("qwen35"), text)
    assert parse(turn, text).decoded == [("search", {"query": 'it\'s "a" é', "count": 1, "tags": ["x", "y"]})]


def test_a_named_format_replaces_the_templates_own(vocabs, sources):
    chat = ChatFormat(vocabs("qwen35"), sources("Qwen3-Coder"), tool_format="hermes")
    prompt = vocabs("qwen35").decode(chat.prepare(history([("now", {})]), PromptOptions(TOOLS)).tokens, special=True)
    assert chat.describe_tools().startswith("hermes: ")
    assert '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>' in prompt
    with pytest.raises(RequestError, match="tool_format must be one of"):
        ChatFormat(vocabs("qwen35"), None, tool_format="unknown")


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"type": "object", "properties": [], "required": {}}, {}),
        (record(a={"type": "int"}, b={"type": "STRING"}), {"a": 1, "b": "x"}),
        (record(a={"$ref": "#/$defs/Missing"}, b={"$ref": "https://example.com/b"}), {"a": 1, "b": [2]}),
        (record(a="string", b={"type": "array", "items": "integer"}, c={"enum": []}), {"a": "x", "b": [1], "c": 2}),
        (record([["a"], "a"], a={"type": ["integer", "any"], "required": True, "minimum": "1"}), {"a": 0}),
    ],
)
def test_malformed_parts_of_a_loose_schema_are_relaxed(harness, schema, arguments):
    turn, text = (
        harness.turn(tools=[tool("f", schema)], tool_choice="required"),
        harness.rendered_calls(("f", arguments)),
    )
    assert accepts(turn.constraint, harness.vocab, text)
    assert parse(turn, text).decoded == [("f", arguments)]
    with pytest.raises(RequestError):
        harness.turn(tools=[tool("f", schema, strict=True)])


def test_a_model_that_wants_prose_gets_the_schema_and_not_another_call(formats, vocabs):
    vocab, options = vocabs("synthetic"), PromptOptions(TOOLS, output=JsonSchema(record(name=STRING)))
    make = formats("Qwen-Qwen2.5-7B-Instruct", "synthetic").prepare(ASK, options).constraint
    prose, call, brace = encode(vocab, "T<tool_call>{")
    for ranking, expected in [([prose, call, brace], brace), ([call, prose, brace], call)]:
        logits = np.zeros(vocab.size, np.float32)
        logits[ranking] = [3, 2, 1]
        make().mask(logits, 0)
        assert logits.argmax() == expected
