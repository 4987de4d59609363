"""Flags, variables, and the checks and warnings at startup."""

import logging
import os
from types import SimpleNamespace

import httpx
import pytest

from llamasrv._options import checked
from llamasrv.cli import main
from llamasrv.server import run
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.settings import ServerOptions
from tests.support.servers import server_process


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.setattr(run, "configure_log", lambda options: None)
    for name in ServerOptions.__annotations__.keys() - {"n_threads"}:
        monkeypatch.delenv(f"LLAMASRV_{name.upper()}", raising=False)


@pytest.fixture
def options_of(monkeypatch):
    def read(*flags, **variables):
        seen = []
        monkeypatch.setattr("llamasrv.cli.serve.serve", lambda options, *_: seen.append(options))
        for name, value in variables.items():
            monkeypatch.setenv(f"LLAMASRV_{name}", value)
        assert main(["serve", *flags]) == 0
        return seen[0]

    return read


def test_the_default_is_loopback_without_cors(options_of):
    assert options_of().items() >= {"host": "127.0.0.1", "cors_origins": []}.items()


def test_false_and_zero_take_effect_and_flags_beat_variables(options_of):
    flags = "--isolate-keys", "false", "--ping-interval", "0", "--n-gpu-layers", "0"
    options = options_of(*flags, ISOLATE_KEYS="true", PING_INTERVAL="5", MMAP="false", MAX_QUEUE="0", LOG_LEVEL="DEBUG")
    zeros = dict.fromkeys(["isolate_keys", "ping_interval", "n_gpu_layers", "mmap", "max_queue"], 0)
    assert options.items() >= {**zeros, "log_level": "debug"}.items()


def test_a_kubernetes_service_link_is_explained_and_the_flag_wins(options_of, capsys):
    assert options_of("--port", "9", PORT="tcp://10.0.0.1:8000")["port"] == 9
    assert main(["serve"]) == 2
    assert "Kubernetes sets LLAMASRV_PORT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Cannot listen on 127.0.0.1"),
        (["--ssl-certfile", os.devnull], "Cannot serve HTTPS"),
        (["--ssl-keyfile", "key.pem"], "needs --ssl-certfile"),
        (["--cors-origins", "example.com"], "--cors-origins: 'example.com' is not an origin"),
        (["--api-key", "a,,b"], "--api-key"),
    ],
)
def test_a_busy_port_or_a_bad_setting_fails_before_the_model_loads(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(run, "ModelRegistry", pytest.fail)
    with run.listen("127.0.0.1", 0) as busy:
        assert main(["serve", "--port", str(busy.getsockname()[1]), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("address", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)]
)
def test_an_open_server_without_a_key_warns(llm, caplog, address, key, warns):
    options = checked(ServerOptions, {"host": address, "api_key": key})
    with caplog.at_level(logging.WARNING):
        run._announce(ModelRegistry(options, llm), SimpleNamespace(getsockname=lambda: (address, 8000)), options)
    assert ("Set --api-key" in caplog.text) == warns


@pytest.mark.slow
def test_a_local_model_serves_without_a_home_under_any_locale(tiny):
    bare = {
        "HOME": os.devnull,
        "XDG_CACHE_HOME": os.devnull,
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
    }
    with server_process("--model", tiny(), "--n-ctx", 256, "--alias", "org/name", env=bare) as server:
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "é", "regex": "ü"}, timeout=60).json()
        assert reply["choices"][0]["text"] == "ü"
        assert httpx.get(f"{server.url}/v1/models/org/name").json()["id"] == "org/name"
        assert httpx.get(f"{server.url}/").status_code == 200
