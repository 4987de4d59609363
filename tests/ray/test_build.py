"""Tests that need Ray installed, but no cluster."""

import asyncio
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from openai.types.responses import ResponseErrorEvent

from llamasrv.errors import RequestError
from llamasrv.server.http.encoding import sse

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


@pytest.fixture
def ray(monkeypatch):
    """Imported late, as the default suite collects this file without the extra."""
    for name in [name for name in os.environ if name.startswith("LLAMASRV_")]:
        monkeypatch.delenv(name)
    return import_module("llamasrv.ray")


def deployed(ray, **args):
    """The replicas' deployment, and the options that they start with."""
    options, replicas, _ = ray.build(args)._bound_deployment.init_args
    return replicas._bound_deployment, options


def test_only_this_module_needs_ray_and_it_says_how_to_get_it():
    code = "import sys; sys.modules['ray'] = None; import llamasrv.cli.serve; print('fine'); import llamasrv.ray"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "fine\n"
    assert done.stderr.endswith("pip install '.[ray]'\n")


def test_the_command_lines_text_reaches_ray_and_the_server(ray):
    replicas, options = deployed(ray, n_threads="4", n_ctx="512", num_replicas="3", ray_actor_options="{num_gpus: 1}")
    assert replicas.num_replicas == 3
    assert replicas.ray_actor_options == {"num_cpus": 4, "num_gpus": 1}
    assert options["n_ctx"] == 512


def test_rays_defaults_follow_the_servers_options_and_can_be_set(ray):
    replicas, _ = deployed(ray, n_parallel=8, max_queue=100, drain_timeout=7, num_replicas="auto")
    config = replicas._deployment_config
    assert (config.max_ongoing_requests, config.max_queued_requests, config.graceful_shutdown_timeout_s) == (16, 108, 7)
    assert (config.autoscaling_config.target_ongoing_requests, config.autoscaling_config.max_replicas) == (4, 100)
    scaling = import_module("ray.serve.config").AutoscalingConfig(min_replicas=0, max_replicas=3)
    config = deployed(ray, max_ongoing_requests=50, autoscaling_config=scaling)[0]._deployment_config
    assert config.max_ongoing_requests == 50
    assert (config.autoscaling_config.target_ongoing_requests, config.autoscaling_config.max_replicas) == (16, 3)


def test_the_example_builds(ray):
    (application,) = yaml.safe_load((Path(__file__).parents[2] / "examples/replicas.yaml").read_text())["applications"]
    assert deployed(ray, **application["args"])[0]._deployment_config.autoscaling_config.max_replicas == 4


def test_a_variable_stands_in_for_an_argument(ray, monkeypatch):
    monkeypatch.setenv("LLAMASRV_API_KEY", "one,two")
    assert deployed(ray)[1]["api_key"] == ["one", "two"]
    assert deployed(ray, api_key="three")[1]["api_key"] == ["three"]
    monkeypatch.setenv("LLAMASRV_PORT", "9000")
    with pytest.raises(RequestError, match="LLAMASRV_PORT has no effect"):
        ray.build({})


def test_several_models_come_from_a_file_or_from_the_arguments(ray, tmp_path):
    path = tmp_path / "server.toml"
    path.write_text('api_key = "secret"\n[models.chat]\nmodel = "org/chat"\nn_threads = 3\n')
    replicas, options = deployed(ray, config=str(path), models={"search": {"model": "org/search"}})
    assert (list(options["models"]), options["api_key"]) == (["chat", "search"], ["secret"])
    assert replicas.ray_actor_options["num_cpus"] == 3
    path.write_text("port = 9000\n")
    with pytest.raises(RequestError, match="toml: port has no effect"):
        ray.build({"config": path})


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"num_replica": 2}, "Did you mean 'num_replicas'"),
        ({"n-ctx": 2}, "Did you mean 'n_ctx'"),
        ({"n_ctx": "many"}, "^n_ctx: "),
        ({"num_replicas": "0"}, "num_replicas"),
        ({"num_replicas": "two"}, "num_replicas"),
        ({"ray_actor_options": "{num_cpus: "}, "YAML or JSON"),
        ({"ray_actor_options": "4"}, "ray_actor_options"),
        ({"ray_actor_options": {"cpus": 4}}, "cpus"),
        ({"models": {"a": {"model": "org/a", "n_cxt": 1}}}, "models.a.n_cxt"),
        ({"host": "0.0.0.0"}, "http_options.host"),
        ({"port": 8000}, "http_options.port"),
        ({"ssl_certfile": "a.pem"}, "http_options.ssl_certfile"),
        ({"ssl_keyfile": "a.pem"}, "http_options.ssl_keyfile"),
        ({"client_timeout": 5}, "keep_alive_timeout_s"),
        ({"root_path": "/llm"}, "route_prefix"),
    ],
)
def test_a_wrong_argument_is_named(ray, args, words):
    with pytest.raises(RequestError, match=words):
        ray.build(args)


def test_threads_stay_within_rays_cpus(ray, monkeypatch):
    monkeypatch.setattr("llamasrv.native.devices.machine.usable_cores", lambda: 8)
    threads_for = ray._replica.threads_for
    assert [threads_for(cpus, None) for cpus in (0, 0.5, 1, 2.5, 16)] == [1, 1, 1, 2, 8]
    assert threads_for(4, 2) == 2
    with pytest.raises(RequestError, match="Raise num_cpus"):
        threads_for(2, 4)


def test_an_interrupted_stream_of_responses_ends_with_that_apis_own_event(ray):
    sent = []

    async def send(message):
        sent.append(message)

    async def cut():
        relay = ray._relay.ResponseRelay(send)
        headers = [(b"content-type", b"text/event-stream")]
        await relay.send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in (sse({"sequence_number": 0}, "a") + sse({"sequence_number": 1}, "b"), b": ping\n\n"):
            await relay.send({"type": "http.response.body", "body": chunk, "more_body": True})
        await relay.fail(None, "/v1/responses", import_module("ray.exceptions").ActorDiedError())

    asyncio.run(cut())
    event = ResponseErrorEvent.model_validate_json(sent[-1]["body"].removeprefix(b"event: error\ndata: "))
    assert event.sequence_number == 2
    assert "The replica stopped" in event.message


def user(content):
    return {"role": "user", "content": content}


SYSTEM, ANSWER = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hello."}
MARKED = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"messages": [SYSTEM, user("Hi")]}, {"messages": [SYSTEM, user("Hi"), ANSWER, user("More")], "seed": 1}),
        (
            {"system": "Be brief.", "messages": [user(MARKED)]},
            {"system": "Be brief.", "messages": [user("Hi"), ANSWER]},
        ),
        ({"input": "Hi"}, {"input": [user([{"type": "input_text", "text": "Hi"}]), ANSWER, user("More")]}),
        ({"prompt_cache_key": "a", "messages": [user("Hi")]}, {"prompt_cache_key": "a", "messages": [user("Cut")]}),
    ],
)
def test_turns_of_a_conversation_share_a_session(ray, first, later):
    assert ray._sessions.session_id(first) == ray._sessions.session_id(later) != ""


def test_conversations_that_share_a_system_prompt_do_not(ray):
    pictures = [[{"type": "image_url", "image_url": {"url": url}}, *MARKED] for url in ("data:,a", "data:,b")]
    bodies = [{"messages": [SYSTEM, user(content)]} for content in ("Hi", "Hey", *pictures)]
    assert len(set(map(ray._sessions.session_id, bodies))) == len(bodies)
