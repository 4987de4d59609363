import re

import anthropic
import pytest
from anthropic.types import ErrorResponse

from llamasrv.server.routes.anthropic.request import chat_messages
from tests.server.forcing import HELLO, OSLO, TOO_LONG, Place, endless_calls, thinking_server
from tests.support.servers import serving

ASK = {"model": "any", "messages": HELLO, "extra_body": {"temperature": 0}}
TOOLS = [{"name": "weather", "input_schema": OSLO, "strict": True, "cache_control": {"type": "ephemeral"}}]
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
NAMED = {"type": "tool", "name": "weather"}


def connect(url, key="none"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(url):
    with connect(url) as client:
        yield client


def both_ways(client, **ask):
    """Return the unstreamed message, after checking that the SDK assembles the same one from the stream."""
    whole = client.messages.create(**ask)
    with client.messages.stream(**ask) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(whole) == essence(streamed)
    frames = ["content_block_start", "content_block_stop"] * len(whole.content)
    assert [kind for kind in kinds if kind.endswith(("start", "stop"))] == ["message_start", *frames, "message_stop"]
    return whole


def test_text_and_its_count_match_the_python_api(claude, llm):
    chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    message = both_ways(claude, **ASK, system=system, max_tokens=3)
    assert (message.content[0].text, message.stop_reason) == (
        llm.chat(chat, max_tokens=3, temperature=0).text,
        "max_tokens",
    )
    counted = claude.messages.count_tokens(model="any", messages=HELLO, system="Be brief.").input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens == len(llm.prompt_tokens(chat))


def test_structured_output_and_stop_sequences(claude):
    message = claude.messages.parse(**ASK, max_tokens=30, output_format=Place)
    assert (message.parsed_output, message.stop_reason) == (Place(city="Oslo"), "end_turn")
    config = {"format": {"type": "json_schema", "schema": OSLO}}
    whole = both_ways(claude, **ASK, max_tokens=30, output_config=config, stop_sequences=["ity"])
    assert (whole.stop_reason, Place.model_validate_json(whole.content[0].text)) == ("end_turn", Place(city="Oslo"))
    start, space, _ = both_ways(claude, **ASK, max_tokens=8).content[0].text.partition(" ")
    cut = both_ways(claude, **ASK, max_tokens=8, stop_sequences=[space])
    assert (cut.stop_reason, cut.stop_sequence, cut.content[0].text) == ("stop_sequence", " ", start)


def test_a_tool_call_goes_back_as_history(claude):
    message = both_ways(claude, **ASK, max_tokens=60, tools=TOOLS, tool_choice=NAMED)
    (call,) = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert claude.messages.create(model="any", messages=history, tools=TOOLS, max_tokens=1).usage.output_tokens == 1
    cut = both_ways(claude, **ASK, max_tokens=message.usage.output_tokens - 9, tools=TOOLS, tool_choice={"type": "any"})
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_parallel_calls_are_separate_blocks_unless_disabled(claude, model):
    ask = {**ASK, "tools": TOOLS, "max_tokens": 40, "extra_body": {"logit_bias": endless_calls(model.vocab)}}
    assert len({block.id for block in both_ways(claude, **ask, tool_choice={"type": "any"}).content}) > 1
    alone = claude.messages.create(**ask, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert len(alone.content) == 1


def test_blocks_become_messages():
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "No", "is_error": True}
    a, b = ({"type": "text", "text": text} for text in "ab")
    messages = [
        {"role": "user", "content": "a"},
        {"role": "user", "content": [b]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}, a, use]},
        {"role": "user", "content": [failed, b]},
    ]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert chat_messages({"messages": messages}) == [
        {"role": "user", "content": [a, b]},
        {"role": "assistant", "content": [a], "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Error: No"}]},
        {"role": "user", "content": [b]},
    ]


def test_text_documents_reach_the_model_in_a_message_or_a_result(claude, llm):
    source = {"type": "text", "media_type": "text/plain", "data": "\ufeffRain."}
    plain = {"type": "document", "source": source, "title": "Oslo", "context": "Today"}
    content = [{"type": "text", "text": "Sun."}]
    in_blocks = {"type": "document", "source": {"type": "content", "content": content}}
    found = {"type": "search_result", "source": "atlas", "title": "Rome", "content": content}
    text = (
        "<document>\nTitle: Oslo\nContext: Today\nRain.\n</document>\n<document>\nSun.\n</document>\n"
        "<document>\nTitle: Rome\nSource: atlas\nSun.\n</document>"
    )
    blocks = [plain, in_blocks, found]
    for content in (blocks, [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]):
        (message,) = chat_messages({"messages": [{"role": "user", "content": content}]})
        assert "\n".join(part["text"] for part in message["content"]) == text
    counted = claude.messages.count_tokens(model="any", messages=[{"role": "user", "content": blocks}])
    assert counted.input_tokens == len(llm.prompt_tokens(text))


def test_a_history_from_anthropics_own_servers_goes_on(claude):
    pdf = {"type": "document", "title": "Notes", "source": {"type": "base64", "data": "JVBERi0="}}
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    found = [{"type": "web_search_result", "title": "Oslo today", "encrypted_content": "x" * 5000}]
    blocks = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "rain"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": found},
        {"type": "tool_use", "id": "t1", "name": "Read File", "input": {}},
    ]
    results = [{"type": "tool_result", "tool_use_id": "t1", "content": [pdf, image]}, pdf]
    messages = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    tools = [{"name": "Read File", "input_schema": {"type": "object"}}]
    assert claude.messages.create(model="any", messages=messages, tools=tools, max_tokens=1).usage.input_tokens < 500
    text = "".join(part["text"] for part in chat_messages({"messages": messages})[1]["content"])
    assert '"query": "rain"' in text
    assert "Oslo today" in text


def test_a_last_message_of_the_assistant_is_continued(claude, llm):
    chat = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    message = both_ways(claude, **{**ASK, "messages": chat}, max_tokens=3)
    assert message.content[0].text == " 5,"
    counted = claude.messages.count_tokens(model="any", messages=chat).input_tokens
    assert counted == len(llm.prompt_tokens(chat, continue_final_message=True))
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_advice_never_fails_a_request_and_is_reported(claude):
    advice = {
        "thinking": {"type": "adaptive", "display": "titles"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": []},
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, {**TOOLS[0], "defer_loading": True}],
    }
    counted = claude.messages.with_raw_response.count_tokens(model="any", messages=HELLO, extra_body=advice)
    assert counted.parse() == claude.messages.count_tokens(model="any", messages=HELLO, tools=TOOLS)
    assert set(counted.headers["x-ignored-fields"].split(", ")) == {
        *("thinking", "thinking.display", "output_config.effort", "context_management"),
        *("tools.web_search_20250305", "tools[].defer_loading"),
    }
    advice |= {"tools": [], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    assert claude.messages.create(model="any", messages=HELLO, max_tokens=1, extra_body=advice).usage.output_tokens == 1


def test_a_billing_line_that_changes_leaves_the_prompt_cached(claude):
    rules = "Answer as a lighthouse keeper would."
    line = "x-anthropic-billing-header: cc_version=2.1.0.{0}; cc_entrypoint=cli; cch={0};"
    systems = [[{"type": "text", "text": text} for text in (line.format("a1"), rules)]]
    systems += [line.format(index) + separator + rules for index, separator in enumerate(["\n", "\r\n\r\n", ""])]
    length = claude.messages.create(**ASK, max_tokens=1, system=rules).usage
    for system in systems:
        used = claude.messages.create(**ASK, max_tokens=1, system=system).usage
        assert (used.input_tokens, used.cache_read_input_tokens) == (
            1,
            length.input_tokens + length.cache_read_input_tokens - 1,
        )
    quoted = [{"role": "user", "content": line}]
    assert chat_messages({"system": line.format(0), "messages": quoted}) == [
        {"role": "user", "content": [{"type": "text", "text": line}]}
    ]


def test_an_overflow_has_anthropics_words_and_both_counts(claude):
    def overflow(text):
        with pytest.raises(anthropic.BadRequestError) as caught:
            claude.messages.create(model="any", messages=[{"role": "user", "content": text}], max_tokens=1)
        found = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", caught.value.body["error"]["message"])
        return int(found[1]), int(found[2])

    used = claude.messages.count_tokens(model="any", messages=HELLO).input_tokens
    assert overflow("Hello" + " a" * 3000) == (used + 3000, 2048)
    assert overflow("Hello" + " a" * (2048 - used)) == (2048, 2047)
    count, maximum = overflow("word " * 60_000)
    assert count > maximum == 2048


def test_thinking_and_a_full_context(model_path):
    ask = {**ASK, "max_tokens": 40, "output_config": {"format": {"type": "json_schema", "schema": OSLO}}}
    with thinking_server(model_path) as url, connect(url) as client:
        for thinking, kinds in [
            ({"type": "enabled", "budget_tokens": 3}, ["thinking", "text"]),
            ({"type": "enabled", "budget_tokens": 3, "display": "omitted"}, ["text"]),
            ({"type": "disabled"}, ["text"]),
        ]:
            assert [block.type for block in both_ways(client, **ask, thinking=thinking).content] == kinds
        n_ctx = client.get("/v1/models", cast_to=object)["data"][0]["max_model_len"]
        used = client.messages.count_tokens(model="any", messages=HELLO).input_tokens
        ask["messages"] = [{"role": "user", "content": "Hello" + " a" * (n_ctx - used - 2)}]
        assert client.messages.create(**ask).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": TOO_LONG}]}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0], of type 'image'"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "Extract the text of a PDF"),
        ({"messages": [*HELLO, {"role": "assistant", "content": [USE]}]}, "tool_result"),
        (
            {"messages": [*HELLO, {"role": "assistant", "content": "It"}], "tools": TOOLS, "tool_choice": NAMED},
            "A prefill cannot",
        ),
        ({"max_tokens": None}, "max_tokens"),
        ({"thread": {"type": "continue", "previous_message_id": "x"}}, "Send the whole conversation"),
        ({"tools": [{"name": "weather"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": NAMED}, "tool_choice"),
    ],
)
def test_bad_input_is_a_400_in_anthropics_shape(claude, fields, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(model="any", messages=HELLO, max_tokens=1, stream=True, extra_body=fields)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error"
    assert words in error.message


def test_a_wrong_key_is_a_401_in_anthropics_shape(llm):
    with serving(llm, api_key="secret") as url, connect(url, "secret") as right, connect(url, "wrong") as wrong:
        assert right.messages.count_tokens(model="any", messages=HELLO).input_tokens == len(llm.prompt_tokens(HELLO))
        with pytest.raises(anthropic.AuthenticationError) as caught:
            wrong.messages.create(**ASK, max_tokens=1)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
