"""Two one-thread replicas on a local cluster, started by Ray's own commands and called by real clients."""

import itertools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from select import select

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from llamasrv.server.protocol.bodies import MAX_BODY_BYTES
from tests.ray.local_cluster import cluster
from tests.support.servers import eventually
from tests.support.tiny_models import TOKENS, write_tiny_model

pytestmark = pytest.mark.slow

KEY, OTHER_KEY, ORIGIN = "first-key", "second-key", "https://app.example.com"
SLOTS, MAX_QUEUE = 8, 8
# Longer than any test waits, so such a request ends only by a cancel or a fault.
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}
EOS = TOKENS.index("</s>")
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("ray") / "tiny.gguf")
    args = {"model": str(model), "n_ctx": 65536, "n_parallel": SLOTS, "max_queue": MAX_QUEUE, "draft": "none"}
    args |= {"api_key": [KEY, OTHER_KEY], "cors_origins": ORIGIN, "allowed_hosts": "llm.example.com", "num_replicas": 2}
    # A tiny model makes tokens faster than anything else here can pass them on.
    args |= {"stream_interval": 500}
    with cluster(2, {"import_path": "llamasrv.ray:build", "route_prefix": "/llm", "args": args}) as running:
        yield running


@pytest.fixture
def http(ray):
    with httpx.Client(base_url=f"{ray.url}/llm", headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http:
        eventually(lambda: list(metric(http, "running").values()) == [0, 0], 120)
        yield http


@pytest.fixture
def client(ray, http):
    with openai.OpenAI(base_url=f"{ray.url}/llm/v1", api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture
def claude(ray, http):
    with anthropic.Anthropic(base_url=f"{ray.url}/llm", api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


def metric(http, name):
    """Return the metric's value for each replica."""
    found = Counter()
    for family in text_string_to_metric_families(http.get("/metrics").raise_for_status().text):
        for sample in family.samples:
            if sample.name == f"llamasrv_{name}":
                found[sample.labels["replica"]] += sample.value
    return found


@contextmanager
def replicas_used(http):
    """Yield a set that, after the block, holds the replicas that generated tokens during it."""
    before, replicas = metric(http, "generated_tokens_total"), set()
    yield replicas
    replicas |= set(metric(http, "generated_tokens_total") - before)


def session_on_each_replica(http):
    found = {}
    for number in range(40):
        with replicas_used(http) as replicas:
            http.post("/v1/chat/completions", json=CHAT, headers={"X-Session-Id": str(number)}).raise_for_status()
        found[replicas.pop()] = {"X-Session-Id": str(number)}
        if len(found) == 2:
            break
    assert len(found) == 2
    return found


def test_streams_and_whole_replies_agree(client, claude, http):
    ask = {"model": "any", "messages": CHAT["messages"], "max_tokens": 40, "extra_body": {"temperature": 0}}
    whole = client.chat.completions.create(**ask).choices[0]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content != ""
    assert chunks[-1].finish_reason == whole.finish_reason
    with claude.messages.stream(**ask) as stream:
        assert stream.get_final_text() == whole.message.content
    assert http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).json()["usage"]["completion_tokens"] > 0
    assert [model.id for model in client.models.list()] == ["tiny.gguf"]


def test_the_pages_are_served_under_the_route_prefix(http):
    assert [http.get(path).status_code for path in ("/", "/static/page.js", "/docs", "/health")] == [200] * 4
    assert http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert http.get("/health", headers={"X-Request-Id": "mine"}).headers.get_list("x-request-id") == ["mine"]


def test_a_conversation_stays_on_its_replica_and_conversations_spread(client, http):
    used = set()
    for number in range(40):
        messages, known = [SYSTEM, {"role": "user", "content": f"{number} is the topic of this conversation"}], 0
        with replicas_used(http) as replicas:
            for _ in range(3):
                usage = client.chat.completions.create(model="any", messages=messages, max_tokens=2).usage
                assert usage.prompt_tokens_details.cached_tokens >= known
                known = usage.prompt_tokens
                messages += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "go on"}]
        assert len(replicas) == 1
        used |= replicas
        if number >= 5 and len(used) == 2:
            break
    assert len(used) == 2


def test_a_chain_of_responses_stays_on_its_replica(client, http):
    ask = {"model": "any", "max_output_tokens": 16}
    for number in range(4):
        with replicas_used(http) as replicas:
            last = client.responses.create(input=f"topic {number}", **ask)
            for turn in range(3):
                with client.responses.stream(input=f"turn {turn}", previous_response_id=last.id, **ask) as events:
                    before, last = last, list(events)[-1].response
                assert last.usage.input_tokens_details.cached_tokens >= before.usage.input_tokens
        assert len(replicas) == 1


def test_a_stored_response_is_known_to_every_replica_and_to_one_key(client, http):
    here, there = session_on_each_replica(http).values()
    made = client.responses.create(model="any", input="hello", max_output_tokens=16, extra_headers=here)
    assert client.responses.retrieve(made.id, extra_headers=there).output_text == made.output_text
    stranger = client.with_options(api_key=OTHER_KEY).responses
    for call in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.NotFoundError):
            call(made.id)
    client.responses.delete(made.id, extra_headers=there)
    with pytest.raises(openai.BadRequestError, match="was not found"):
        client.responses.create(model="any", input="more", previous_response_id=made.id, extra_headers=here)


def test_the_servers_checks_hold_behind_the_proxy(http):
    def refusal(path="/v1/chat/completions", method="POST", **request):
        reply = http.request(method, path, **request)
        assert reply.json()["error"]["message"]
        return reply.status_code

    wrong, as_json = {"Authorization": "Bearer wrong"}, {"Content-Type": "application/json"}
    assert refusal(json=CHAT, headers=wrong) == refusal("/metrics", "GET", headers=wrong) == 401
    assert http.post("/v1/messages", json=CHAT, headers=wrong).json()["error"]["type"] == "authentication_error"
    assert refusal(json=CHAT, headers={"Host": "rebound.example.com"}) == 403
    assert refusal(json=CHAT, headers={"Origin": "https://other.example.com"}) == 403
    assert refusal("/v1/nothing", "GET") == 404
    for body in (b"", b"{", b"[]", b'{"messages": 1}', b'{"messages": [1, {"content": [2, {}]}]}', b"[" * 1000):
        assert refusal(content=body, headers=as_json) == 400
    assert refusal("/v1/responses", json={"input": "a", "previous_response_id": []}) == 400
    large = b" " * (MAX_BODY_BYTES + 1)
    assert refusal(content=large, headers=as_json) == refusal(content=iter([large]), headers=as_json) == 413
    allowed = {"Origin": ORIGIN, "Host": "llm.example.com"}
    for reply in (
        http.post("/v1/chat/completions", json=CHAT, headers=allowed),
        http.options("/v1/chat/completions", headers=allowed | wrong | {"Access-Control-Request-Method": "POST"}),
    ):
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, ORIGIN)


@contextmanager
def abandoned(http, body, headers=None):
    """A request whose reply nobody reads."""
    request = http.build_request("POST", "/v1/chat/completions", json=body, headers=headers)
    with closing(HTTPConnection(request.url.host, request.url.port, timeout=60)) as connection:
        connection.request("POST", request.url.path, request.content, dict(request.headers))
        yield connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_cancels_its_generation(http, stream):
    before = metric(http, "generated_tokens_total").total()
    with abandoned(http, CHAT | ENDLESS | {"stream": stream}):
        eventually(lambda: metric(http, "running").total() == 1)
    eventually(lambda: metric(http, "slots_busy").total() == 0)
    assert metric(http, "generated_tokens_total").total() - before < ENDLESS["max_tokens"]


def test_a_full_replica_spills_over_and_a_full_queue_is_a_429(http):
    body, capacity = CHAT | ENDLESS | {"stream": True}, 2 * (2 * SLOTS)
    with ExitStack() as stack:
        streams = [stack.enter_context(abandoned(http, body)).getresponse() for _ in range(capacity)]
        assert {stream.status for stream in streams} == {200}
        waiting = [stack.enter_context(abandoned(http, body, {"Origin": ORIGIN})) for _ in range(SLOTS + MAX_QUEUE + 1)]
        (answered,), _, _ = select([connection.sock for connection in waiting], [], [], 60)
        refusal = next(connection for connection in waiting if connection.sock is answered).getresponse()
        assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
        assert refusal.headers["access-control-allow-origin"] == ORIGIN
        assert json.load(refusal)["error"]["code"] == "rate_limit_exceeded"
    eventually(lambda: metric(http, "slots_busy").total() == 0)


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(ray, http, client, claude):
    (doomed, on_doomed), (spared, on_spared) = session_on_each_replica(http).items()
    (victim,) = [one for one in ray.processes("replica") if any(doomed in file.path for file in one.open_files())]
    stored = client.responses.create(model="any", input="hello", max_output_tokens=16, extra_headers=on_doomed)
    # Not every API has ignore_eos.
    ask = {"model": "any", "extra_body": {"logit_bias": {EOS: -100}}, "extra_headers": on_doomed}
    chat = {**ask, "messages": CHAT["messages"], "max_tokens": ENDLESS["max_tokens"]}
    calls = [
        partial(list, client.chat.completions.create(**chat, stream=True)),
        partial(list, client.responses.create(**ask, input="hello", stream=True)),
        partial(list, claude.messages.create(**chat, stream=True)),
        lambda: client.chat.completions.create(**chat),
        lambda: claude.messages.create(**chat),
    ]
    with ThreadPoolExecutor(len(calls)) as pool, ExitStack() as stack:
        beside = chat | {"extra_headers": on_spared, "stream": True}
        survivors = [stack.enter_context(client.chat.completions.create(**beside)) for _ in range(3)]
        failures = [pool.submit(call) for call in calls]
        try:
            running = {doomed: len(calls), spared: len(survivors)}
            eventually(lambda: metric(http, "running") == running or any(one.done() for one in failures))
        finally:
            victim.kill()
        errors = [failure.exception(60) for failure in failures]
        assert all("The replica stopped" in str(error) for error in errors), str(errors)
        assert all(isinstance(error, openai.APIError | anthropic.APIError) for error in errors)
        assert [error.status_code for error in errors[3:]] == [503, 503]
        assert errors[4].body["error"]["type"] == "overloaded_error"
        # Its conversations go on elsewhere at once, the stored one too.
        more = {"model": "any", "input": "more", "max_output_tokens": 16}
        assert client.responses.create(**more, previous_response_id=stored.id).usage.input_tokens > 20
        assert metric(http, "running")[spared] == len(survivors)
        assert all(len(list(itertools.islice(stream, 20))) == 20 for stream in survivors)
    eventually(lambda: len(metric(http, "running")) == 2, 120)
    back = session_on_each_replica(http)
    assert spared in back
    assert doomed not in back


def test_the_command_line_scales_from_none_and_a_hung_engine_is_replaced(ray, model_path):
    args = [f"model={model_path}", "n_ctx=4096", "n_batch=4096", "step_timeout=0.5", "ray_actor_options={num_cpus: 0}"]
    args += ["autoscaling_config={min_replicas: 0, max_replicas: 1}", "--name=second", "--route-prefix=/second"]
    with closing(ray.serve("llamasrv.ray:build", *args)) as driver, httpx.Client(base_url=ray.url, timeout=120) as http:
        driver.wait_until(lambda: "/second" in http.get("/-/routes").json())
        assert ray.processes("replica", "second") == []
        capital = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        assert "Paris" in http.post("/second/v1/completions", json=capital).text
        (first,) = ray.processes("replica", "second")
        hung = http.post("/second/v1/completions", json={"prompt": "word " * 3000})
        assert "The engine hung" in hung.json()["error"]["message"]
        eventually(lambda: http.get("/second/health").is_success, 120)
        assert set(ray.processes("replica", "second")) - {first}
