"""Paths, arguments and text that the locale cannot spell."""

import os
import shutil
import subprocess
import sys

import httpx
import pytest

from tests.support.servers import server_process

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
TEMPLATE = "é{% for m in messages %}{{ m.content }}{% endfor %}"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="file names are Unicode elsewhere")]


def run(*arguments, env, **how):
    done = subprocess.run(
        [sys.executable, "-m", "llamasrv", *arguments], env=os.environ | env, capture_output=True, **how
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["flags", "file"])
def test_the_server_takes_paths_names_keys_and_bodies_under_an_ascii_locale(tiny, tmp_path, source):
    path = shutil.copy(tiny(), tmp_path / "模型.gguf")
    flags = ["--model", path, "--alias", "café", "--api-key", "clé", "--chat-template", TEMPLATE]
    if source == "file":
        table = f'api_key = "clé"\n[models."café"]\nmodel = "./模型.gguf"\nchat_template = "{TEMPLATE}"'
        (tmp_path / "é.toml").write_text(table, encoding="utf-8")
        flags = ["--config", tmp_path / "é.toml"]
    with (
        server_process(*flags, "--n-ctx", 256, "--n-threads", 1, env=ASCII) as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": "clé".encode()}, timeout=60) as http,
    ):
        reply = http.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "🦙"}], "max_tokens": 1}
        )
        count = http.post("/extras/tokenize/count", json={"input": "é🦙"}).json()["count"]
        assert (reply.json()["model"], reply.json()["usage"]["prompt_tokens"]) == ("café", count)
        assert http.get("/metrics").status_code == 200
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("env", [ASCII, {"PYTHONIOENCODING": "cp1252"}], ids=["ascii", "cp1252"])
def test_chat_reads_and_prints_any_text(tiny, tmp_path, env):
    path = shutil.copy(tiny(), tmp_path / "模型.gguf")
    flags = "--model", path, "--system", "é", "--n-threads", "1", "--max-tokens", "50", "--seed", "1"
    assert run("chat", *flags, env=env, input="🦙\n".encode() + b"\x81\n").count(b" a second") == 2


def test_pull_prints_the_bytes_of_a_path(tiny, tmp_path):
    path = shutil.copy(tiny(), tmp_path / os.fsdecode(b"caf\xe9.gguf"))
    assert run("pull", path, env={"PYTHONIOENCODING": "utf-8:strict"}) == os.fsencode(path) + b"\n"
