"""From flags, variables and the file to the list of models."""

import os

import pytest

from llamasrv._options import checked
from llamasrv.cli import build_parser
from llamasrv.cli.serve import server_options
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.models import DEFAULT_MODEL
from llamasrv.server import config
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.registry.specs import model_specs
from llamasrv.server.settings import ServerOptions

TWO = 'n_batch = 32\n[models.a]\nmodel = "org/a"\nn_ctx = 100\nn_batch = 64\n[models.b]\nmodel = "org/b"\n'


@pytest.fixture
def options(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("LLAMASRV_") and "_DIR" not in name]:
        monkeypatch.delenv(name)

    def read(*flags, file=None):
        if file is not None:
            (path := tmp_path / "server.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            flags = "--config", path, *flags
        return server_options(build_parser(["serve"]).parse_args(["serve", *map(str, flags)]))

    return read


def each(options, setting):
    return {model.name: model.settings[setting] for model in model_specs(options)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("a.yaml", f"api_key:{value}\nmodels: [{{model: a.gguf}}]") for value in ("", ' ""', " # To do")),
        ("a.json", '{"api_key": "", "models": [{"model": "a.gguf"}]}'),
        ("a.toml", 'API-KEY = ""'),
        ("a.toml", "api_key = []"),
    ],
)
def test_an_empty_key_in_a_file_is_refused(options, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(RequestError, match="is empty, which would let anyone in"):
        options("--config", tmp_path / name)


def test_an_empty_key_elsewhere_is_refused_and_null_means_none(options, tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("api_key: null\nmodels: [{model: a.gguf}]")
    assert options("--config", tmp_path / "a.yaml")["api_key"] == []
    for flag in ("--api-key", "--api_key"):
        with pytest.raises(RequestError, match=r"api.key"):
            options(flag, "")
    monkeypatch.setenv("LLAMASRV_API_KEY", "")
    with pytest.raises(RequestError, match="LLAMASRV_API_KEY is empty"):
        options()
    assert options("--api-key", "k")["api_key"] == ["k"]


def test_models_repeat_with_or_without_names(options, monkeypatch):
    expected = {"chat": "org/a:Q4_0", "org/b": "org/b", "c.gguf": "/models/lr=1/c.gguf"}
    flags = "--model", "chat=org/a:Q4_0", "--model", "org/b", "--model", "/models/lr=1/c.gguf"
    assert each(options(*flags), "model") == expected
    assert each(options(), "model") == {DEFAULT_MODEL: DEFAULT_MODEL}
    monkeypatch.setenv("LLAMASRV_MODEL", "chat=org/a:Q4_0, org/b,/models/lr=1/c.gguf")
    assert each(options(), "model") == expected
    assert each(options("--model", "org/flag"), "model") == {"org/flag": "org/flag"}


def test_a_path_that_exists_is_never_split(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / (odd := "lr=1,r=8.gguf")).touch()
    assert each(options("--model", odd, "--model", f"named={odd}"), "model") == {odd: odd, "named": odd}


def test_only_several_models_unload_by_default(options):
    assert set(each(options("--model", "org/a"), "idle_timeout").values()) == {0}
    assert set(each(options(file=TWO), "idle_timeout").values()) == {600}
    assert set(each(options("--idle-timeout", 0, file=TWO), "idle_timeout").values()) == {0}


def test_lora_repeats(options):
    assert options("--lora", "a=x.gguf:0.5,b=y.gguf", "--lora", "z.gguf")["lora"].keys() == {"a", "b", "z"}


def test_flags_beat_variables_which_beat_a_models_table_which_beats_the_top(options, monkeypatch):
    assert each(options(file=TWO), "n_batch") == {"a": 64, "b": 32}
    monkeypatch.setenv("LLAMASRV_N_BATCH", "16")
    assert each(options(file=TWO), "n_batch") == {"a": 16, "b": 16}
    assert each(options("--n-batch", 8, file=TWO), "n_batch") == {"a": 8, "b": 8}


def test_request_defaults_of_a_model_beat_the_servers_key_by_key(options, monkeypatch):
    file = """top-k = 1
        top_p = 0.1
        chat_template_kwargs = { x = 1, y = 1 }
        [models.a]
        model = "org/a"
        temperature = 0
        chat_template_kwargs = { z = 3 }
        defaults.system_prompt = "Be brief."
        [models.b]
        model = "org/b"
    """
    monkeypatch.setenv("LLAMASRV_TOP_P", "0.5")
    found = options("--temperature", 1, "--mirostat", 2, "--chat-template-kwargs", '{"y": 2, "z": 2}', file=file)
    shared = {"top_k": 1, "top_p": 0.5, "mirostat": 2}
    own = {"temperature": 0, "system_prompt": "Be brief.", "chat_template_kwargs": {"x": 1, "y": 2, "z": 3}}
    assert each(found, "defaults") == {
        "a": shared | own,
        "b": shared | {"temperature": 1, "chat_template_kwargs": {"x": 1, "y": 2, "z": 2}},
    }
    assert checked(ServerOptions, found) == found


def test_no_request_default_is_set_unless_given(options):
    assert each(options(file=TWO), "defaults") == {"a": {}, "b": {}}


@pytest.mark.parametrize("flag", ["--temperature", "--reasoning-effort", "--chat-template-kwargs", "--override-kv"])
def test_a_bad_default_or_override_names_its_flag(options, flag):
    with pytest.raises(RequestError, match=f"^{flag}: "):
        options(flag, "hot")


def test_override_kv_repeats_and_takes_plain_values_in_the_file(options):
    expected = {"a.b": "int:1", "c": "str:x,y"}
    assert options("--override-kv", "a.b=int:1", "--override-kv", "c=str:x,y")["override_kv"] == expected
    assert options(file='override_kv = { a.b = 1, c = "x,y" }')["override_kv"] == expected


def test_the_flag_adds_a_model_to_the_file_or_moves_one(options):
    found = options("--model", "c=org/c", "--model", "a=org/new", file=TWO)
    assert list(each(found, "model").items()) == [("c", "org/c"), ("a", "org/new"), ("b", "org/b")]
    assert each(found, "n_ctx")["a"] == 100
    assert checked(ServerOptions, found) == found


def test_relative_paths_start_at_the_file(options, tmp_path):
    (tmp_path / "local/folder").mkdir(parents=True)
    file = """ssl_certfile = "c.pem"
        [models.a]
        model = "local/folder:Q4_0"
        draft = "ngram, layers:2, small.gguf, org/small"
        mmproj = "m/p.gguf"
        chat_template = "t.jinja"
        default_lora = "/abs.gguf"
        lora = "x=m/x.gguf:2"
    """
    found = options(file=file)
    assert found["ssl_certfile"] == str(tmp_path / "c.pem")
    assert found["models"]["a"] == {
        "model": f"{tmp_path}/local/folder:Q4_0",
        "draft": f"ngram,layers:2,{tmp_path}/small.gguf,org/small",
        "mmproj": f"{tmp_path}/m/p.gguf",
        "chat_template": f"{tmp_path}/t.jinja",
        "default_lora": "/abs.gguf",
        "lora": {"x": f"{tmp_path}/m/x.gguf:2"},
    }


def test_a_file_as_people_save_it(options):
    typed = TWO.replace("n_ctx", "N_CTX").replace("n_batch", "n-batch").replace("\n", " \r\n\r\n")
    assert options(file=typed.encode("utf-8-sig")) == options(file=TWO)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (TWO + "n_cxt = 1", r"'models\.b\.n_cxt' is not supported. Did you mean 'n_ctx'\?"),
        (TWO + "temprature = 1", r"'models\.b\.temprature' is not supported. Did you mean 'temperature'"),
        (TWO + "top_p = 2", r"models\.b\.top_p: Input should be less than or equal to 1"),
        ("[defaults]\ntop_p = 2", r"defaults\.top_p: Input should be less than or equal to 1"),
        ("prot = 1", "'prot' is not supported. Did you mean 'port'"),
        ('[models.a]\nmodle = "x"', "Did you mean 'model'"),
        ("[models.a]\nn_ctx = 8", r"models\.a\.model: Field required"),
        ('[model.a]\nmodel = "x"', r"\[models.NAME\]"),
        (TWO + 'n_ctx = "big"', r"models\.b\.n_ctx: Input should be a valid integer"),
        (TWO + "port = 1", "port is an option of the whole server"),
        (TWO + 'alias = "x"', "the table's own name"),
        (TWO + "n_ctx = 8\nn-ctx = 9", "given twice"),
        ('[models.qwen2.5]\nmodel = "x"', r'\[models."qwen2.5"\]'),
        ('[[models]]\nmodel = "x"', r"headed \[models.NAME\]"),
        ('[models]\na = "x"', "must be a table"),
        ("version = 2\nnew_key = 1", "version 2, and this llamasrv reads up to 1"),
        ("# nothing", "has none"),
        ('host = ""', "host is empty"),
        ('version = "1"', "whole number"),
        ("port = 1\nhost =", "not valid TOML: .*(line 2|end of document)"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_an_error_in_the_file_is_named(options, file, words):
    with pytest.raises(RequestError, match=f"server.toml: .*{words}"):
        options(file=file)


@pytest.mark.parametrize(
    ("flags", "table", "words"),
    [
        (["--model", "c=org/x", "--model", "c=org/y"], "", "Two models or adapters are named 'c'"),
        ([], 'lora = { a = "x.gguf" }', "Two models or adapters are named 'a'"),
        (["--model", "=org/x"], "", "takes MODEL or NAME=MODEL"),
        (["--model", "c\td=org/x"], "", "cannot name a model"),
        (["--model", "c=gone.gguf"], "", "no file or folder at .*gone.gguf"),
        (["--model", f"c={__file__}"], "", "is not a GGUF"),
        ([], 'lora = { x = "gone.gguf:2" }', "no file or folder at .*gone.gguf, which the model b needs"),
        ([], 'mmproj = "gone.gguf"', "no file or folder at .*gone.gguf"),
        ([], 'chat_template = "gone.jinja"', "chat_template is neither"),
        ([], 'pooling = "Mean"\ndraft = "none"\nn_parallel = 2', "b makes embeddings .* no use for draft, n_parallel"),
        *(([flag, "mean"], "", f"{flag} is for one model") for flag in ("--lora", "--mmproj", "--alias", "--pooling")),
        ([], 'device = "CUDA99"', "CUDA99"),
        (["--chat-template", "{{ 1 }}"], "", r"Set chat_template under \[models.NAME\]"),
    ],
)
def test_what_is_cheap_to_check_fails_at_start(options, flags, table, words):
    with pytest.raises(LlamasrvError, match=words):
        ModelRegistry(options(*flags, file=TWO + table))


@pytest.mark.parametrize("others", ["", TWO])
def test_a_setting_that_an_embedding_model_cannot_use_is_an_error(options, tiny_embedder, others):
    with pytest.raises(RequestError, match="no use for n_parallel"):
        ModelRegistry(options(file=others + f"[models.e]\nmodel = '{tiny_embedder}'\nn_parallel = 2"))


def test_a_file_with_the_removed_fill_table_still_opens(tmp_path, caplog):
    document = {"fill-table": "never", "n_ctx": 256, "models": {"a": {"model": "a.gguf", "fill_table": "now"}}}
    options = config.file_options(document, tmp_path)
    assert options == {"n_ctx": 256, "models": {"a": {"model": str(tmp_path / "a.gguf")}}}
    assert "models.a.fill_table no longer has any effect" in caplog.text
