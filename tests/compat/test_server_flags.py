import ast
import importlib.metadata

import httpx
import pytest

from llamasrv.cli import build_parser, legacy
from llamasrv.cli.flags import given_options
from llamasrv.compat.formats import TEMPLATES
from llamasrv.compat.server import NAMES
from llamasrv.errors import RequestError
from llamasrv.server.settings import ServerOptions
from tests.servers import server_process


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("MODEL", "LLAMASRV_MODEL", "API_KEY", "LLAMASRV_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def options(line):
    arguments = build_parser(["serve"]).parse_args(["serve", *line.split()])
    legacy.translate(arguments)
    return given_options(arguments, ServerOptions)


def test_every_setting_of_the_pinned_server_is_known():
    source = importlib.metadata.distribution("llama-cpp-python").locate_file("llama_cpp/server/settings.py").read_text()
    classes = [n for n in ast.parse(source).body if getattr(n, "name", "") in ("ModelSettings", "ServerSettings")]
    theirs = {field.target.id for node in classes for field in node.body if isinstance(field, ast.AnnAssign)}
    assert theirs - set(NAMES) == {"model", "host", "port"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--n_ctx 4096 --n_gpu_layers -1", {"n_ctx": 4096, "n_gpu_layers": -1}),
        ("--n_ctx=0 --rope_freq_base 0.0 --rope_freq_scale 0.5", {"n_ctx": None, "rope_freq_base": None}),
        ("--n_batch 2048 --n_ubatch 256", {"n_batch": 256}),
        ("--type_k 8 --type_v q4_0 --flash_attn True", {"type_k": "q8_0", "type_v": "q4_0", "flash_attn": True}),
        ("--use_mmap off --use_mlock 0", {"mmap": False, "mlock": False}),
        ("--model_alias gpt --api_key k --root_path /a", {"alias": "gpt", "api_key": ["k"], "root_path": "/a"}),
        ("--chat_format chatml", {"chat_template": TEMPLATES["chatml"]}),
        ("--hf_model_repo_id a/b --model *q8_0.gguf", {"model": "a/b:*q8_0.gguf"}),
        ("--cache true --cache_size 1073741824", {"cache_ram": 1024}),
        ("--disable_ping_events true --main_gpu 0 --numa False --seed -1 --offload_kqv true", {"ping_interval": 0}),
    ],
)
def test_flags_are_translated(line, expected):
    assert options(line).items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--config_file a.json", "config_file is not supported. Start one server"),
        ("--tensor_split 0.5 0.5", "tensor_split is not supported"),
        ("--seed 1", "Send seed with each request"),
        ("--offload_kqv false", "offload_kqv is not supported"),
        ("--n_ctx many", "n_ctx: Input should be a valid integer"),
        ("--n_ctx 512 --n-ctx 1024", "Keep one"),
        ("--api_key a,b", "comma"),
    ],
)
def test_flags_without_meaning_are_refused_by_name(line, words):
    with pytest.raises(RequestError, match=words):
        options(line)


def test_the_variable_model_ranks_last(monkeypatch):
    monkeypatch.setenv("MODEL", "theirs")
    assert options("")["model"] == "theirs"
    assert options("--model flag")["model"] == "flag"
    monkeypatch.setenv("LLAMASRV_MODEL", "ours")
    assert options("")["model"] == "ours"


def test_a_start_in_the_old_style_keeps_its_key(monkeypatch):
    monkeypatch.setenv("API_KEY", "old")
    assert "api_key" not in options("--model flag")
    assert options("--n_ctx 64")["api_key"] == ["old"]
    monkeypatch.setenv("MODEL", "theirs")
    assert options("")["api_key"] == ["old"]
    assert options("--api-key new")["api_key"] == options("--api_key new")["api_key"] == ["new"]


@pytest.mark.slow
def test_an_old_command_line_serves(model_path):
    flags = ("--n_ctx", 256, "--model_alias", "old", "--api_key", "key", "--verbose", "False")
    with server_process(*flags, env={"MODEL": str(model_path)}) as server:
        (card,) = httpx.get(f"{server.url}/v1/models", headers={"Authorization": "Bearer key"}).json()["data"]
    assert (card["id"], card["max_model_len"]) == ("old", 256)
