import json
import re

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseFailedEvent

from llamasrv import Event, ToolCallDelta
from llamasrv.errors import DecodeError
from llamasrv.server.responses.reply import Reply
from llamasrv.server.responses.store import Store
from tests.server.forcing import HELLO, TOO_LONG, WEATHER, Place, strict_client, thinking_server
from tests.servers import serving

ASK = {"model": "any", "input": "Hello", "temperature": 0}
TOOLS = [{"type": "function", **WEATHER}]
NAMED = {"type": "function", "name": "weather"}
ITEM = r"output_item\.added (content_part\.added )?(\w+\.delta )+\w+\.done (content_part\.done )?output_item\.done "


def check_order(events):
    kinds = " ".join(event["type"].removeprefix("response.") for event in events)
    assert re.fullmatch(rf"created in_progress ({ITEM})*(completed|incomplete|failed)", kinds)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item["arguments"]
        assert "".join(event.get("delta", "") for event in own) == text


def both_ways(client, **ask):
    """The whole response, once it is seen to equal the last event of the stream."""
    whole, events = client.responses.create(**ask), list(client.responses.create(**ask, stream=True))
    check_order([event.to_dict() for event in events])

    def essence(response):
        items = [item.model_dump(include={"type", "status", "name", "arguments"}) for item in response.output]
        return items, response.output_text, response.status, response.usage.output_tokens

    assert essence(whole) == essence(events[-1].response)
    return whole


def test_text_is_the_librarys_and_a_limit_leaves_it_incomplete(client, llm):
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
        for client, id in [(other, first.id), (owner, unstored.id)]:
            with pytest.raises(openai.BadRequestError, match="not found") as caught:
                client.responses.create(**ASK, previous_response_id=id)
            assert caught.value.code == "previous_response_not_found"
            with pytest.raises(openai.NotFoundError):
                client.responses.delete(id)
        owner.responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            owner.responses.retrieve(first.id)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 300))))
def test_the_store_keeps_the_newest_within_its_cap(puts):
    store = Store(capacity=250)
    for key, length in puts:
        stored = {"input": [], "response": {"a": "x" * length}}
        store.put(key, stored)
        assert store.get(key) == (stored if len(json.dumps(stored, separators=",:")) <= 250 else None)
        assert store.size <= 250
    for key in range(6):
        store.delete(key)
    assert store.size == 0


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(["text", "reasoning", "call"]), st.lists(st.text("a\n🦙", min_size=1), min_size=1))
    )
)
def test_any_run_of_items_is_announced_and_closed_even_if_it_fails(runs):
    reply = Reply("model", {})
    data = reply.start()
    for index, (kind, pieces) in enumerate(runs):
        if kind == "call":
            data += reply.add(Event(0, tool_call=ToolCallDelta(index, f"call{index}", "f", "")))
        for piece in pieces:
            fields = {"tool_call": ToolCallDelta(index, None, None, piece)} if kind == "call" else {kind: piece}
            data += reply.add(Event(0, **fields))
    data += reply.fail(DecodeError("No."))
    events = [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: ")]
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
        ({"truncation": "auto"}, "truncation"),
        ({"background": True}, "background"),
        ({"conversation": "x"}, "conversation"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}, "verbosity": "low"}}, "text.verbosity"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**ASK, stream=True, extra_body=fields)
    assert caught.value.param == param
