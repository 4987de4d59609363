"""Models in other programs' folders."""

import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys

import gguf
import httpx
import pytest

from llamasrv import LLM
from llamasrv.cli import main
from llamasrv.errors import ModelError, RequestError
from llamasrv.models import resolve, stores
from tests.models.checkpoints import GGUF, save
from tests.support.servers import eventually, hosting
from tests.support.tiny_models import finish, write_tiny_adapter

OLLAMA = os.environ.get("OLLAMA") or shutil.which("ollama")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store of Ollama's, in its usual place."""
    monkeypatch.setitem(stores.USUAL_FOLDERS, "Ollama", [str(folder := tmp_path / "models")])
    (folder / "manifests").mkdir(parents=True)
    return folder


def create(store, place, **layers):
    """Write a model as Ollama does. `place` is its manifest's path, or its last parts."""
    listed = []
    for kind, content in layers.items():
        data = json.dumps(content).encode() if isinstance(content, dict) else content
        save(store, {f"blobs/sha256-{hashlib.sha256(data).hexdigest()}": data})
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest})
    parts = ["registry.ollama.ai", "library"][: 3 - place.count("/")] + place.split("/")
    save(store, {"/".join(["manifests", *parts]): {"schemaVersion": 2, "layers": listed}})


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_ollamas_names(store):
    for place in ("qwen3/8b", "qwen3/latest", "me/mine/v1", "hf.co/org/m-GGUF/Q8_0"):
        create(store, place, model=GGUF + place.encode())
    create(store, "cloud/latest", system=b"It has no weights.")
    save(store, {"manifests/registry.ollama.ai/library/cut/latest": b'{"layers": [{'})
    listed = [model.name for model in stores.models_in(store.parent)]
    assert sorted(listed) == ["hf.co/org/m-GGUF:Q8_0", "me/mine:v1", "qwen3:8b", "qwen3:latest"]
    for name, place in [("Qwen3:8B", "qwen3/8b"), ("qwen3", "qwen3/latest"), (listed[0], "hf.co/org/m-GGUF/Q8_0")]:
        assert resolve(name).read_bytes() == GGUF + place.encode()


def test_a_trees_names_and_projectors(tmp_path):
    expected = {
        "loose-Q4_0": "loose-Q4_0.gguf",
        "Seer": "Seer/s-Q8_0.gguf",
        "qwen3-8b": "pub/Qwen3-8B-GGUF/Qwen3-8B-Q4_K_M.gguf",
        "big@q4_0": "pub/Big-GGUF/big-Q4_0.gguf",
        "big@q8_0": "pub/Big-GGUF/Q8_0/big-Q8_0-00001-of-00002.gguf",
        "a/twin": "a/Twin-GGUF/t-Q4_0.gguf",
        "b/twin": "b/Twin-GGUF/t-Q4_0.gguf",
        "org/m:Q4_0": "models--org--m/snapshots/abc/m-Q4_0.gguf",
    }
    others = ["Seer/mmproj-F16.gguf", "pub/Big-GGUF/Q8_0/big-Q8_0-00002-of-00002.gguf", "cut-00001-of-00002.gguf"]
    save(tmp_path, dict.fromkeys([*expected.values(), *others, "next.gguf.part", "mmproj-other-F16.gguf.txt"], GGUF))
    found = stores.models_in(tmp_path)
    assert {model.name: model.location.relative_to(tmp_path).as_posix() for model in found} == expected
    assert {model.name: model.projector.name for model in found if model.projector} == {"Seer": "mmproj-F16.gguf"}
    assert stores.meant_by("BIG", expected) == "big@q4_0"


def test_a_manifest_gives_its_prompt_parameters_and_adapter(store, tiny, tmp_path, caplog):
    adapter = write_tiny_adapter(tmp_path / "a.gguf", tiny(), seed=1)
    parameters = {"temperature": 0, "num_predict": 9, "num_ctx": 200, "stop": ["zz"], "num_gpu": 3}
    layers = {"model": tiny().read_bytes(), "system": "Sé brief.".encode(), "adapter": adapter.read_bytes()}
    create(store, "mine/latest", **layers, params=parameters)
    with LLM(tiny(), n_ctx=200, lora={"a": adapter}) as plain:
        settings = {"system": "Sé brief.", "temperature": 0, "max_tokens": 9, "logprobs": 0}
        expected, without = (plain.chat("Hi", lora=name, **settings) for name in ("a", None))
    with LLM("mine") as llm:
        reply = llm.chat("Hi", logprobs=0)
        assert (llm.n_ctx, llm.options["defaults"]["stop"]) == (200, ["zz"])
    assert (reply.tokens, reply.usage.prompt_tokens) == (expected.tokens, expected.usage.prompt_tokens)
    assert reply.tokens != without.tokens
    assert "num_gpu" in caplog.text
    with LLM("mine", n_ctx=256, temperature=1) as llm:
        assert (llm.n_ctx, llm.options["defaults"]["temperature"]) == (256, 1)


def test_a_file_that_only_ollama_runs_is_explained(store, tmp_path):
    create(store, "gpt-oss/120b", model=finish(gguf.GGUFWriter(tmp_path / "g", "gptoss"), tmp_path / "g").read_bytes())
    with pytest.raises(ModelError, match=r"cannot run Ollama's file of gpt-oss:120b.*ggml-org/gpt-oss-120b-GGUF"):
        LLM("gpt-oss:120b")


@pytest.mark.usefixtures("cache")
def test_commands_take_the_name_and_change_nothing(store, tiny, capsys):
    create(store, "mine/1b", model=tiny().read_bytes())
    before = snapshot(store)
    assert [main([command, "mine:1b"]) for command in ("pull", "show", "rm")] == [0, 0, 2]
    assert "another program's store" in capsys.readouterr().err
    assert main(["list", "--json"]) == 0
    assert {"name": "mine:1b", "origin": "Ollama"}.items() <= json.loads(capsys.readouterr().out)[-1].items()
    assert snapshot(store) == before


def test_the_terminals_chat_keeps_the_models_system_prompt(store, tiny, monkeypatch, capsys):
    create(store, "mine/1b", model=tiny().read_bytes(), system=b"long " * 100)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    assert main(["chat", "mine:1b", "Hi", "-c", "256", "-n", "1"]) == 2
    assert "maximum context length" in capsys.readouterr().err
    assert main(["chat", "mine:1b", "Hi", "-c", "256", "-n", "1", "--system", "Short."]) == 0


def test_a_server_follows_its_folders(store, tiny, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    with hosting(models_dir=[str(store), str(tree)], n_ctx=256) as registry:

        def ask(name):
            return httpx.post(
                f"{registry.url}/v1/chat/completions", json={"model": name, "messages": HELLO}, timeout=60
            )

        def listed():
            return [model["name"] for model in httpx.get(f"{registry.url}/api/tags", timeout=60).json()["models"]]

        assert (listed(), ask("mine").status_code, ask("").status_code) == ([], 404, 404)
        create(store, "mine/latest", model=tiny().read_bytes(), params={"num_predict": 2})
        assert ask("mine").json()["usage"]["completion_tokens"] == 2
        assert ask("other").status_code == 404
        save(tree, {"pub/Other-GGUF/o-Q8_0.gguf": tiny(seed=1).read_bytes(), "broken.gguf": b"no"})
        assert listed() == ["mine:latest", "broken:latest", "other:latest"]
        assert ask("broken").status_code == 503
        assert 'llamasrv_generated_tokens_total{model="mine:latest"} 2' in httpx.get(f"{registry.url}/metrics").text
        (tree / "broken.gguf").unlink()
        assert listed() == ["mine:latest", "other:latest"]
    with pytest.raises(RequestError, match=r"Cannot read .*missing"), hosting(models_dir=str(tmp_path / "missing")):
        pass


@pytest.mark.slow
@pytest.mark.skipif(not OLLAMA, reason="needs ollama on PATH, or its path in OLLAMA")
def test_a_store_that_ollama_made_gives_ollamas_answer(model_path, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"HOME": str(tmp_path), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    environment.pop("OLLAMA_MODELS", None)
    lines = [f"FROM {model_path}", 'SYSTEM "You are Quill."', "PARAMETER temperature 0", "PARAMETER num_predict 12"]
    (tmp_path / "Modelfile").write_text("\n".join([*lines, "PARAMETER repeat_penalty 1", "PARAMETER stop ,"]))
    body = {"model": "quill:135m", "messages": [{"role": "user", "content": "Count from 1 to 9."}], "stream": False}

    def ollama(*words):
        return subprocess.run([OLLAMA, *words], env=environment, cwd=tmp_path, capture_output=True, check=False)

    with subprocess.Popen([OLLAMA, "serve"], env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: ollama("list").returncode == 0)
            assert ollama("create", "quill:135m").returncode == 0
            theirs = httpx.post(f"http://{host}/api/chat", json=body, timeout=300).json()
        finally:
            server.terminate()
    before = snapshot(tmp_path / ".ollama")
    with hosting(models_dir=str(tmp_path / ".ollama")) as registry:
        ours = httpx.post(f"{registry.url}/api/chat", json=body, timeout=300).json()
    for field in ("model", "message", "prompt_eval_count", "done_reason"):
        assert ours[field] == theirs[field]
    assert snapshot(tmp_path / ".ollama") == before
