import ast
import importlib.metadata
import json

import httpx
import pytest
import yaml

from llamasrv.cli import build_parser
from llamasrv.cli.serve import server_options
from llamasrv.compat.formats import TEMPLATES
from llamasrv.compat.server import NAMES
from llamasrv.errors import RequestError
from llamasrv.server.registry.specs import model_specs
from tests.support.servers import server_process


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("MODEL", "LLAMASRV_MODEL", "API_KEY", "LLAMASRV_API_KEY", "CONFIG_FILE"):
        monkeypatch.delenv(name, raising=False)


def options(line):
    return server_options(build_parser(["serve"]).parse_args(["serve", *line.split()]))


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
        ("--n_threads -1", {"n_threads": None}),
        ("--n_batch 2048 --n_ubatch 256", {"n_batch": 256}),
        ("--type_k 8 --type_v q4_0 --flash_attn True", {"type_k": "q8_0", "type_v": "q4_0", "flash_attn": True}),
        ("--use_mmap off --use_mlock 0", {"mmap": False, "mlock": False}),
        ("--model_alias gpt --api_key k --root_path /a", {"alias": "gpt", "api_key": ["k"], "root_path": "/a"}),
        ("--chat_format chatml", {"chat_template": TEMPLATES["chatml"]}),
        ("--hf_model_repo_id a/b --model *q8_0.gguf", {"model": "a/b:*q8_0.gguf"}),
        ("--tensor_split 3 1 --split_mode 2", {"tensor_split": [3, 1], "split_mode": "row"}),
        ("--split_mode 0 --main_gpu 1 --rpc_servers a:1,b:2", {"split_mode": "none", "rpc": ["a:1", "b:2"]}),
        ("--chat_format llava-1-5 --clip_model_path p.gguf", {"chat_template": None, "mmproj": "p.gguf"}),
        ("--lora_path a.gguf --seed 4294967295", {"default_lora": "a.gguf", "lora": {}}),
        ("--rope_scaling_type 2 --yarn_orig_ctx 64", {"rope_scaling": "yarn", "yarn_orig_ctx": 64}),
        ("--yarn_ext_factor 0 --yarn_attn_factor 2", {"yarn_ext_factor": 0, "yarn_attn_factor": 2}),
        ("--rope_scaling_type -1 --yarn_beta_fast 32", {"rope_scaling": None, "yarn_beta_fast": None}),
        (
            "--kv_overrides a.b=int:4 c=bool:1 d=str:x y e=bool:no",
            {"override_kv": {"a.b": "int:4", "c": "bool:true", "d": "str:x y", "e": "bool:false"}},
        ),
        ("--cache true --cache_size 1073741824", {"cache_ram": 1024}),
        ("--disable_ping_events true --main_gpu 0 --numa False --seed -1 --offload_kqv true", {"ping_interval": 0}),
    ],
)
def test_flags_are_translated(line, expected):
    assert options(line).items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--lora_base a.gguf", "lora_base is not supported"),
        ("--split_mode 7", "split-mode"),
        ("--hf_model_repo_id a/b --model c --model d", "is for one model"),
        ("--rope_scaling_type 7", "rope-scaling"),
        ("--kv_overrides a=4", "KEY=TYPE:VALUE"),
        ("--offload_kqv false", "offload_kqv is not supported"),
        ("--n_ctx many", "n_ctx: Input should be a valid integer"),
        ("--n_ctx 512 --n-ctx 1024", "Keep one"),
        ("--api_key a,b", "comma"),
    ],
)
def test_flags_that_are_unsupported_are_refused_by_name(line, words):
    with pytest.raises(RequestError, match=words):
        options(line)


def test_the_model_environment_variable_has_lowest_priority(monkeypatch):
    monkeypatch.setenv("MODEL", "theirs")
    assert options("")["model"] == "theirs"
    assert options("--model flag")["model"] == ["flag"]
    monkeypatch.setenv("LLAMASRV_MODEL", "ours")
    assert options("")["model"] == "ours"


def test_a_legacy_command_line_uses_the_legacy_api_key_variable(monkeypatch):
    monkeypatch.setenv("API_KEY", "old")
    assert options("--model flag")["api_key"] == []
    assert options("--n_ctx 64")["api_key"] == ["old"]
    monkeypatch.setenv("MODEL", "theirs")
    assert options("")["api_key"] == ["old"]
    assert options("--api-key new")["api_key"] == options("--api_key new")["api_key"] == ["new"]


CHAT = {"model": "m/chat.gguf", "model_alias": "gpt-4", "chat_format": "chatml", "n_ctx": 2048, "offload_kqv": True}
EMBED = {"model": "m/embed.gguf", "embedding": True, "use_mmap": True, "flash_attn": False, "lora_path": None}
LEGACY_FILE = {"host": "localhost", "port": 8080, "api_key": "k", "interrupt_requests": False, "models": [CHAT, EMBED]}


@pytest.mark.parametrize(("name", "dump"), [("a.json", json.dumps), ("a.YML", yaml.dump), ("a.cfg", json.dumps)])
def test_a_legacy_config_file_is_translated(tmp_path, monkeypatch, name, dump):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc" / name).write_text(dump(LEGACY_FILE), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("API_KEY", "not this")
    found = options(f"--config_file etc/{name}")
    chat, embed = model_specs(found)
    assert (found["port"], found["api_key"], chat.name, embed.name) == (8080, ["k"], "gpt-4", "m/embed.gguf")
    assert (chat.settings["model"], chat.settings["n_ctx"]) == (str(tmp_path / "m/chat.gguf"), 2048)
    assert (chat.settings["chat_template"], embed.own) == (TEMPLATES["chatml"], {"model", "mmap"})
    monkeypatch.setenv("CONFIG_FILE", f"etc/{name}")
    assert options("") == found
    assert options("--model other")["models"] == {}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"models": [CHAT | {"n_cxt": 1}]}, r"models\[0\]: 'n_cxt' .* Did you mean 'n_ctx'"),
        ({"prot": 1, "models": [CHAT]}, "'prot' .* Did you mean 'port'"),
        ({"n_ctx": 1, "models": [CHAT]}, "n_ctx is a setting of one model"),
        ({"models": [EMBED, CHAT | {"numa": True}]}, r"models\[1\]: numa is not supported"),
        ({"models": [CHAT, CHAT]}, "Two models are named 'gpt-4'"),
        ({"models": [{"n_ctx": 8}]}, r"models\[0\]: model:"),
        ({"models": {"a": CHAT}}, "models: Input should be a valid list"),
        ({"port": 1}, "at least one model"),
        ([CHAT], "settings by name"),
    ],
)
def test_an_error_in_a_legacy_config_file_is_named(tmp_path, document, words):
    (path := tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(RequestError, match=f"a.json: .*{words}"):
        options(f"--config_file {path}")


@pytest.mark.slow
def test_an_old_command_line_serves(model_path):
    flags = ("--n_ctx", 256, "--model_alias", "old", "--api_key", "key", "--verbose", "False")
    with server_process(*flags, env={"MODEL": str(model_path)}) as server:
        (card,) = httpx.get(f"{server.url}/v1/models", headers={"Authorization": "Bearer key"}).json()["data"]
    assert (card["id"], card["max_model_len"]) == ("old", 256)
