import asyncio
import json
import math

import httpx
import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from llamasrv._options import adapter
from llamasrv.server.protocol.fields import ChatBody
from tests.server.forcing import HELLO, TOO_LONG, WEATHER, Place, endless_calls, literal, strict_client, thinking_server

ASK = {"model": "any", "messages": HELLO}
TOOLS = [{"type": "function", "function": WEATHER}]
NAMED = {"type": "function", "function": {"name": "weather"}}


def test_a_response_matches_the_python_api_and_the_joined_stream(client, llm):
    options = {"max_tokens": 5, "temperature": 0}
    whole = client.chat.completions.create(**ASK, **options)
    chunks = list(client.chat.completions.create(**ASK, **options, stream=True))
    assert whole.choices[0].message.content == llm.chat(HELLO, **options).text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(llm.prompt_tokens(HELLO)), 5)
    assert len({chunk.id for chunk in chunks}) == 1
    assert not any(chunk.usage for chunk in chunks)


def test_the_usage_chunk_comes_last_with_no_choices_and_lines_end_in_lf(url):
    body = {**ASK, "max_completion_tokens": 2, "n": 2, "stream": True, "stream_options": {"include_usage": True}}
    body["stream_options"]["include_obfuscation"] = False
    text = httpx.post(f"{url}/v1/chat/completions", json={**body, "ignore_eos": True}, timeout=None).text
    *events, done, end = text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]
    assert (done, end, "\r" in text) == ("data: [DONE]", "", False)
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 4)
    assert sorted(c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]) == [0, 1]


def test_the_async_client(url):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True) as client:
            stream = await client.chat.completions.create(**ASK, stream=True, extra_body={"regex": "Ja é"})
            whole = await client.chat.completions.create(**ASK, extra_body={"choices": ["Nein"]})
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream]), whole

    streamed, whole = asyncio.run(ask())
    assert (streamed, whole.choices[0].message.content) == ("Ja é", "Nein")


def test_logprobs_spell_the_text_in_bytes_and_stay_finite_under_a_grammar(client):
    options = {"logprobs": True, "top_logprobs": 2, "temperature": 0, "extra_body": {"grammar": literal("a🦙")}}
    whole = client.chat.completions.create(**ASK, **options).choices[0].logprobs.content
    with client.chat.completions.stream(**ASK, **options) as stream:
        streamed = stream.get_final_completion().choices[0].logprobs.content
    for entries in (whole, streamed):
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "a🦙"
        assert all(-math.inf < entry.logprob <= entry.top_logprobs[0].logprob for entry in entries)
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_zero_is_a_seed_and_no_seed_is_fresh(client):
    def draw(**seed):
        wild = {"temperature": 2, "top_p": 1, "extra_body": {"top_k": 0, "min_p": 0, "ignore_eos": True}}
        return client.chat.completions.create(**ASK, max_tokens=4, **wild, **seed).choices[0].message.content

    assert draw() != draw()
    assert draw(seed=0) == draw(seed=0)


def test_parse_and_stream_give_the_class(client):
    assert client.chat.completions.parse(**ASK, response_format=Place).choices[0].message.parsed == Place(city="Oslo")
    with client.chat.completions.stream(**ASK, response_format=Place) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == Place(city="Oslo")


@pytest.mark.parametrize("wanted", [{"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "any"}}])
def test_json_without_a_schema_is_an_object(client, wanted):
    reply = client.chat.completions.create(**ASK, response_format=wanted, max_tokens=2)
    assert reply.choices[0].message.content.startswith("{")


def test_a_tool_call_streams_and_goes_back_as_history(client):
    whole = client.chat.completions.parse(**ASK, tools=TOOLS, tool_choice=NAMED).choices[0]
    with client.chat.completions.stream(**ASK, tools=TOOLS, tool_choice=NAMED) as stream:
        deltas = [
            call for event in stream if event.type == "chunk" for call in event.chunk.choices[0].delta.tool_calls or []
        ]
        streamed = stream.get_final_completion().choices[0]
    assert [bool(delta.id and delta.function.name) for delta in deltas] == [True] + [False] * (len(deltas) - 1)
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert call.function.parsed_arguments == {"city": "Oslo"}
    history = [*HELLO, streamed.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    answer = client.chat.completions.create(model="any", messages=history, tools=TOOLS, max_tokens=1)
    assert answer.usage.prompt_tokens_details.cached_tokens > 50


def test_parallel_calls_have_their_own_index_and_a_truncated_one_ends_with_length(client, model):
    ask = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 40, "logit_bias": endless_calls(model.vocab)}
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**ASK, **ask, stream=True)]
    openings = [call for choice in choices for call in choice.delta.tool_calls or [] if call.id]
    assert [call.index for call in openings] == list(range(len({call.id for call in openings})))
    assert (len(openings) > 1, choices[-1].finish_reason) == (True, "length")


def test_thinking_goes_to_reasoning_content(model_path):
    options = {"temperature": 0, "extra_body": {"reasoning_budget": 3, "choices": ["Yes"]}}
    with thinking_server(model_path) as url, strict_client(url) as client:
        message = client.chat.completions.create(**ASK, **options).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ASK, **options, stream=True)]
        direct = client.chat.completions.create(**ASK, reasoning_effort="none", extra_body={"choices": ["No"]})
    assert message.content == "".join(delta.content or "" for delta in deltas) == "Yes"
    assert message.reasoning_content == "".join(getattr(delta, "reasoning_content", "") for delta in deltas) != ""
    assert direct.choices[0].message.to_dict() == {"role": "assistant", "content": "No", "refusal": None}


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_a_400_with_both_counts(client, llm, stream):
    messages = [{"role": "user", "content": TOO_LONG}]
    with pytest.raises(openai.BadRequestError, match=rf"{llm.n_ctx} .* {len(llm.prompt_tokens(messages))} ") as caught:
        client.chat.completions.create(model="any", messages=messages, stream=stream)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"functions": [WEATHER]}, "functions"),
        ({"function_call": {"name": "weather"}}, "function_call"),
        ({"audio": {"format": "wav", "voice": "alloy"}}, "audio"),
        ({"moderation": {"model": "any"}}, "moderation"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tool_choice": NAMED}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"regex": "a", "choices": ["a"]}, "regex"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**ASK, stream=True, extra_body=fields)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)


def test_only_these_fields_of_the_sdk_are_refused():
    declared = set(ChatBody.__annotations__)
    assert set(CompletionCreateParamsBase.__annotations__) <= declared, "decide whether a new field may be ignored"
    refused = declared - set(adapter(ChatBody).json_schema()["properties"])
    assert refused == {"audio", "function_call", "functions", "moderation", "web_search_options"}


def test_every_listed_model_can_be_retrieved(client):
    (card,) = client.models.list().data
    assert "/" in card.id
    assert client.models.retrieve(card.id) == card
