import json
import re

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseFailedEvent

from llamasrv import Event, ToolCallDelta
from llamasrv.errors import DecodeError
from llamasrv.server.http import encoding
from llamasrv.server.routes.openai.responses.response import ResponseBuilder
from llamasrv.server.routes.openai.responses.store import ResponseStore
from llamasrv.server.routes.openai.responses.tools import ClientTools, InputDecoder
from tests.server.forcing import HELLO, TOO_LONG, WEATHER, Place, strict_client, thinking_server
from tests.server.scripted import scripted_server, tool_call
from tests.support.servers import serving

ASK = {"model": "any", "input": "Hello", "temperature": 0}
TOOLS = [{"type": "function", **WEATHER}]
NAMED = {"type": "function", "name": "weather"}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
MAPS = {"type": "namespace", "name": "maps", "description": "An atlas.", "tools": [*TOOLS, PATCH]}
ITEM = r"output_item\.added (content_part\.added )?(\w+\.delta )+\w+\.done (content_part\.done )?output_item\.done "


def check_order(events):
    kinds = " ".join(event["type"].removeprefix("response.") for event in events)
    assert re.fullmatch(rf"created in_progress ({ITEM})*(completed|incomplete|failed)", kinds)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in own) == text


def both_ways(client, **ask):
    """Return the unstreamed response, after checking that the stream's last event has the same one."""
    whole, events = client.responses.create(**ask), list(client.responses.create(**ask, stream=True))
    check_order([event.to_dict() for event in events])

    def essence(response):
        items = [
            item.model_dump(include={"type", "status", "name", "namespace", "arguments", "input"})
            for item in response.output
        ]
        return items, response.output_text, response.status, response.usage.output_tokens

    assert essence(whole) == essence(events[-1].response)
    return whole


def test_text_matches_the_python_api_and_a_limit_leaves_it_incomplete(client, llm):
    chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    response = both_ways(client, **ASK, instructions="Be brief.", max_output_tokens=3, top_logprobs=1)
    assert response.output_text == llm.chat(chat, max_tokens=3, temperature=0).text
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "".join(entry.token for entry in response.output[0].content[0].logprobs) == response.output_text
    counted = client.responses.input_tokens.count(input="Hello", instructions="Be brief.").input_tokens
    assert counted == response.usage.input_tokens == len(llm.prompt_tokens(chat))


def test_parse_and_the_stream_helper_give_the_class(client):
    assert client.responses.parse(**ASK, text_format=Place).output_parsed == Place(city="Oslo")
    with client.responses.stream(**ASK, text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Oslo")


def test_a_function_call_goes_back_by_id_or_as_items(client, llm):
    response = both_ways(client, **ASK, tools=[{"type": "web_search"}, *TOOLS], tool_choice=NAMED)
    (call,) = response.output
    assert (call.name, json.loads(call.arguments), len(response.tools)) == ("weather", {"city": "Oslo"}, 1)
    with client.responses.stream(**ASK, tools=TOOLS, tool_choice=NAMED) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    ask = {"model": "any", "tools": TOOLS, "max_output_tokens": 1}
    by_id = client.responses.create(**ask, input=[result], previous_response_id=response.id)
    as_items = client.responses.create(**ask, input=[*HELLO, call, result])
    calls = [{"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}]
    chat = [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Rain"}]
    expected = len(llm.prompt_tokens(chat, tools=[{"function": WEATHER}]))
    assert by_id.usage.input_tokens == as_items.usage.input_tokens == expected


def test_custom_tools_and_namespaces_reach_the_model_and_come_back_in_their_own_shape(tiny):
    text = 'a "b"\n\\🦙'
    calls = [
        tool_call("maps__weather", city="Oslo"),
        tool_call("patch", input=text),
        tool_call("maps__patch", input=""),
    ]
    with scripted_server(tiny(), n_ctx=4096) as server, strict_client(server.url) as client:
        server.replies += ["\n".join(calls)] * 2 + ["Done."] * 4
        response = both_ways(client, **ASK, tools=[*TOOLS, PATCH, MAPS])
        assert [(item.type, item.namespace, item.name) for item in response.output] == [
            ("function_call", "maps", "weather"),
            ("custom_tool_call", None, "patch"),
            ("custom_tool_call", "maps", "patch"),
        ]
        assert [item.input for item in response.output[1:]] == [text, ""]
        assert [tool.type for tool in response.tools] == ["function", "custom", "namespace"]
        assert [server.prompts[0].count(words) for words in ("An atlas.", "start: X", '"maps__weather"')] == [1, 2, 1]
        results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "Ok"} for item in response.output]
        references = [{"type": "item_reference", "id": item.id} for item in response.output]
        ask = {"model": "any", "tools": [*TOOLS, PATCH, MAPS]}
        client.responses.create(**ask, input=results, previous_response_id=response.id)
        client.responses.create(**ask, input=[*HELLO, *response.output, *results])
        client.responses.create(**ask, input=[*HELLO, *references, *results])
        added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, MAPS]}
        client.responses.create(model="any", tools=TOOLS, input=[added, *HELLO, *references, *results])
    assert len(set(server.prompts[2:])) == 1
    assert "\n".join(calls) in server.prompts[2]
    assert server.prompts[2].count("<tool_response>\nOk") == 3


def test_a_custom_tool_can_be_chosen_and_follows_its_regex(client):
    city = {"type": "custom", "name": "city", "format": {"type": "grammar", "syntax": "regex", "definition": "Oslo|Os"}}
    tools = [*TOOLS, {**MAPS, "tools": [city]}]
    choice = {"type": "custom", "name": "city"}
    (call,) = client.responses.create(**ASK, tools=tools, tool_choice=choice, max_output_tokens=60).output
    assert (call.type, call.namespace, call.name, call.input[:2]) == ("custom_tool_call", "maps", "city", "Os")
    assert call.input in ("Oslo", "Os")


@pytest.mark.parametrize(
    ("allowed", "names"),
    [
        ({"type": "function", "name": "weather"}, ["weather"]),
        ({"type": "function", "name": "weather", "namespace": "maps"}, ["maps__weather"]),
        ({"type": "custom", "name": "patch"}, ["maps__patch"]),
        ({"type": "namespace", "name": "maps"}, ["maps__weather", "maps__patch"]),
        ({"type": "web_search"}, []),
    ],
)
def test_allowed_tools_are_the_only_ones_offered(allowed, names):
    options = ClientTools([*TOOLS, MAPS]).options({"type": "allowed_tools", "mode": "required", "tools": [allowed]})
    assert ([tool["function"]["name"] for tool in options["tools"]], options["tool_choice"]) == (names, "required")


@settings(max_examples=60)
@given(st.text('a"\\\n\x00u/é🦙\ud83d'), st.booleans(), st.integers(1, 9))
def test_a_custom_input_is_decoded_wherever_it_is_cut(text, is_ascii, size):
    arguments, decoder = json.dumps({"input": text}, ensure_ascii=is_ascii), InputDecoder()
    pieces = [decoder.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    assert "".join(pieces) == text.replace("\ud83d", "\ufffd")


def test_advice_never_fails_a_request_and_is_reported(client):
    advice = {
        "text": {"verbosity": "low"},
        "truncation": "auto",
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto", "context": "all_turns", "mode": "pro"},
        "client_metadata": {"turn": "1"},
        "tools": [{"type": "web_search"}],
    }
    names = {"text.verbosity", "truncation", "include", "client_metadata", "tools.web_search"}
    names |= {f"reasoning.{name}" for name in advice["reasoning"]}
    responses = client.responses.with_raw_response
    advised = responses.create(**ASK, max_output_tokens=1, extra_body=advice)
    plain = responses.create(**ASK, max_output_tokens=1, truncation="disabled", text={"verbosity": "medium"})
    counted = responses.input_tokens.count(input="Hello", extra_body=advice)
    assert advised.parse().usage.input_tokens == plain.parse().usage.input_tokens == counted.parse().input_tokens
    assert set(advised.headers["x-ignored-fields"].split(", ")) == names
    assert "x-ignored-fields" not in plain.headers


def test_reasoning_is_an_item_of_its_own_and_goes_back(model_path):
    with thinking_server(model_path) as url, strict_client(url) as client:
        response = both_ways(client, **ASK, max_output_tokens=14, extra_body={"reasoning_budget": 3})
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert 0 < response.usage.output_tokens_details.reasoning_tokens <= 4
        count = client.responses.input_tokens.count
        with_thinking = count(input=[*HELLO, *response.output, *HELLO]).input_tokens
        assert with_thinking > count(input=[*HELLO, response.output[1], *HELLO]).input_tokens
        direct = client.responses.create(**ASK, max_output_tokens=2, reasoning={"effort": "none"})
        assert [item.type for item in direct.output] == ["message"]


def test_a_stored_response_belongs_to_its_key_and_drops_its_instructions(llm):
    with serving(llm, api_key="a,b") as url, strict_client(url, "a") as owner, strict_client(url, "b") as other:
        first = owner.responses.create(**ASK, instructions="Be brief.", max_output_tokens=2)
        unstored = owner.responses.create(**ASK, max_output_tokens=1, store=False)
        assert owner.responses.retrieve(first.id) == first
        chat = [*HELLO, {"role": "assistant", "content": first.output_text}, *HELLO]
        counted = owner.responses.input_tokens.count(input="Hello", previous_response_id=first.id)
        assert counted.input_tokens == len(llm.prompt_tokens(chat))
        referring = [*HELLO, {"id": first.output[0].id}, *HELLO]
        assert owner.responses.input_tokens.count(input=referring) == counted
        with pytest.raises(openai.BadRequestError, match="not found"):
            other.responses.input_tokens.count(input=referring)
        for client, id in [(other, first.id), (owner, unstored.id)]:
            with pytest.raises(openai.BadRequestError, match="not found") as caught:
                client.responses.create(**ASK, previous_response_id=id)
            assert caught.value.code == "previous_response_not_found"
            with pytest.raises(openai.NotFoundError):
                client.responses.delete(id)
        owner.responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            owner.responses.retrieve(first.id)
        with pytest.raises(openai.BadRequestError, match="not found"):
            owner.responses.input_tokens.count(input=referring)


def test_items_that_are_referred_to_outlive_their_responses():
    store = ResponseStore(capacity=1000)
    for turn in range(20):
        assert [store.get_item((0, earlier)) for earlier in range(turn)] == [
            {"turn": earlier} for earlier in range(turn)
        ]
        store.put((0, turn), {"input": [], "response": {"history": "x" * 300}})
        store.put_item((0, turn), {"turn": turn})
    assert store.get((0, 0)) is None


def test_one_key_cannot_push_out_the_responses_of_another():
    store, stored = ResponseStore(capacity=1000), {"input": [], "response": {"history": "x" * 300}}
    store.put((0, "a"), stored)
    for turn in range(20):
        store.put((1, turn), stored)
    assert store.get((0, "a")) == store.get((1, 19)) == stored


def test_hosted_calls_and_files_in_the_history_become_text(client):
    items = [
        {"role": "user", "content": [{"type": "input_file", "file_id": "file-1"}]},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "rain"}},
        {"type": "image_generation_call", "id": "ig_1", "result": "A" * 100_000},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "data:,"}]},
    ]
    assert 100 < client.responses.input_tokens.count(input=items).input_tokens < 400
    with pytest.raises(openai.BadRequestError, match="Extract the text of a PDF"):
        client.responses.input_tokens.count(input=items[:1])


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 300))))
def test_the_store_keeps_the_newest_within_its_cap(puts):
    store = ResponseStore(capacity=250)
    for key, length in puts:
        stored = {"input": [], "response": {"a": "x" * length}}
        store.put((0, key), stored)
        assert store.get((0, key)) == (stored if len(json.dumps(stored, separators=",:")) <= 250 else None)
        assert store.size <= 250
    for key in range(6):
        store.delete((0, key))
    assert store.size == 0


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(["text", "reasoning", "call"]), st.lists(st.text("a\n🦙", min_size=1), min_size=1))
    )
)
def test_any_sequence_of_items_is_announced_and_closed_even_if_it_fails(runs):
    reply = ResponseBuilder("model", {}, ClientTools([]))
    data = reply.start()
    for index, (kind, pieces) in enumerate(runs):
        if kind == "call":
            data += reply.add(Event(0, tool_call=ToolCallDelta(index, f"call{index}", "f", "")))
        for piece in pieces:
            fields = {"tool_call": ToolCallDelta(index, None, None, piece)} if kind == "call" else {kind: piece}
            data += reply.add(Event(0, **fields))
    data += reply.fail(DecodeError("No."))
    lines = b"".join(encoding.pieces(data)).split(b"\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    check_order(events)
    output = ResponseFailedEvent.model_validate(events[-1]).response.output
    assert sum(item.type == "function_call" for item in output) == sum(kind == "call" for kind, _ in runs)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": TOO_LONG}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "item_reference", "id": "x"}] * 2}, "input"),
        ({"input": TOO_LONG, "truncation": "auto"}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "x"}, "conversation"),
        ({"prompt": {"id": "x"}}, "prompt"),
        ({"tools": [{"type": "namespace", "name": "x"}]}, "tools[0]"),
        ({"tools": [{**MAPS, "tools": [{"type": "custom"}]}]}, "tools[0].tools[0].name"),
        ({"tools": [{**PATCH, "format": {"type": "grammar"}}]}, "tools[0].format"),
        ({"tools": [MAPS, {"name": "maps__patch"}]}, "tools[1].name"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom", "name": "x"}}, "tool_choice"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**ASK, stream=True, extra_body=fields)
    assert caught.value.param == param
