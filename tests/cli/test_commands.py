import io
import re
import signal
import subprocess
import sys

import httpx
import pytest

from llamasrv import LLM, Choices
from llamasrv.cli import main, parse
from llamasrv.cli.serve import server_options
from llamasrv.server.settings import ServerFlags
from tests.support.servers import hosting


@pytest.mark.parametrize("command", ["chat", "serve"])
@pytest.mark.parametrize("content", [None, b"", b"not a model", "cut"])
def test_a_bad_model_is_one_line(tiny, tmp_path, capfd, command, content):
    path = tmp_path / "model.gguf"
    if content is not None:
        path.write_bytes(tiny().read_bytes()[:-5000] if content == "cut" else content)
    assert main([command, "--model", str(path), *["--port", "0"] * (command == "serve")]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("llamasrv: ")
    assert "model.gguf" in line


def test_pull_prints_the_path(model_path, capsys):
    assert main(["pull", "HuggingFaceTB/SmolLM2-135M-Instruct"]) == 0
    assert capsys.readouterr().out == f"{model_path}\n"


def test_chat_survives_an_overflow_and_prints_no_escape_sequences(tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a" * 600 + "\nb\n/clear\nc\n/exit\nd\n"))
    assert main(["chat", "--model", str(tiny()), "--n-ctx", "512", "--max-tokens", "400", "--seed", "1"]) == 0
    output = capsys.readouterr().out
    assert (output.count("maximum context length"), output.count(" a second")) == (1, 2)
    assert not set(output) & set("\x1b\x07\x08")


def test_ctrl_c_stops_the_reply_and_not_the_chat(model_path):
    command = [sys.executable, "-u", "-m", "llamasrv", "chat", "--model", model_path, "--temperature", "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as chat:
        chat.stdin.write("Tell me a very long story.\n")
        chat.stdin.flush()
        chat.stdout.readline()
        chat.stdout.read(20)
        chat.send_signal(signal.SIGINT)
        output, _ = chat.communicate("/clear\nSay hi.\n")
    assert chat.returncode == 0
    assert (output.count(", stopped]"), output.count(" a second")) == (1, 2)


def served(line):
    return server_options(parse(["serve", *line.split()]))


def test_llama_servers_flags_and_positional_models_mean_what_ours_do():
    ours = "--model a.gguf --n-ctx 4096 --n-gpu-layers 99 --n-threads 2 --n-parallel 3 --temperature 0.5 --mlock"
    assert served("-m a.gguf -c 4096 -ngl 99 -t 2 -np 3 --temp 0.5 --mlock") == served(ours)
    assert served("--ctx-size 4096 --gpu-layers 99 --mlock a.gguf --threads 2 --parallel=3 --temp .5") == served(ours)
    assert served("-hf org/m:Q8_0 -c 0 -t -1 -np -1 -ngl auto -n -1 -fa auto") == served("org/m:Q8_0")
    assert served("a=a.gguf --port 1 b=b.gguf")["model"] == ["a=a.gguf", "b=b.gguf"]


def test_serves_help_starts_with_examples_and_has_every_option_in_a_group(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    text = capsys.readouterr().out
    flags = re.findall(r"(?m)^  (--[\w-]+)", text)
    assert text.index("examples:") < text.index("--help")
    assert flags[0] == "--model"
    assert {f"--{name.replace('_', '-')}" for name in ServerFlags.__annotations__.keys() - {"defaults"}} <= set(flags)
    for example in re.findall(r"(?m)^  llamasrv serve(.*?)  ", text):
        assert served(example)


@pytest.mark.parametrize(
    ("line", "message"),
    [("serve --n-ctxx 1", "Did you mean --n-ctx?"), ("profile trace --num-ctx 1", "--n-ctx?"), ("list x", ": x.\n")],
)
def test_an_unknown_argument_is_named(capsys, line, message):
    with pytest.raises(SystemExit):
        main(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["pull", "doctor", "profile trace", "profile step", "profile compare"])
def test_every_command_takes_one_positional_model(capsys, command):
    assert main([*command.split(), "missing.gguf"]) == 2
    assert "missing.gguf" in capsys.readouterr().err
    assert main([*command.split(), "a.gguf", "-m", "b.gguf"]) == 2
    assert "Give one model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "piped", "asked"),
    [
        (["MODEL", "-n", "2", "Say hi"], "", "Say hi"),
        (["-m", "MODEL", "-n", "2", "Hi"], "", "Hi"),
        (["MODEL", "-n", "2"], "\ufeff  one\r\ntwo\r\n", "  one\ntwo"),
        (["-m", "MODEL", "-"], "a\nb", "a\nb"),
        (["MODEL", "Sum up:", "-n", "2"], "a\n/exit\n", "Sum up:\n\na\n/exit"),
    ],
)
def test_chat_answers_a_prompt_and_piped_input_once(tiny, monkeypatch, capsys, words, piped, asked):
    calls, stream = [], LLM.stream

    def forced(llm, messages, **options):
        calls.append(messages)
        return stream(llm, messages, output=Choices(["ok"]), **options | {"max_tokens": None})

    monkeypatch.setattr(LLM, "stream", forced)
    monkeypatch.setattr(sys, "stdin", io.StringIO(piped, newline=""))
    assert main(["chat", *(str(tiny()) if word == "MODEL" else word for word in words), "-c", "256"]) == 0
    assert (calls, capsys.readouterr().out) == ([[{"role": "user", "content": asked}]], "ok\n")


def test_models_are_loaded_listed_and_unloaded(tiny, capsys):
    with hosting(model=[f"a={tiny()}", f"b={tiny(seed=1)}"], api_key="k", n_ctx=256) as registry:

        def post(action, name):
            headers = {"Authorization": "Bearer k"}
            return httpx.post(f"{registry.url}/models/{action}", json={"model": name}, headers=headers).status_code

        def ps():
            assert main(["ps", "--url", registry.url, "--api-key", "k"]) == 0
            return capsys.readouterr().out

        assert ps() == "No model is loaded.\n"
        assert (post("load", "b"), post("load", "c"), post("unload", "a")) == (200, 404, 200)
        assert re.fullmatch(r"b .*B +0% +256 +in 10 min", ps().splitlines()[1].strip())
        registry.names["b"].ref_count += 1
        assert post("unload", "b") == 409
        registry.names["b"].ref_count -= 1
        assert post("unload", "b") == 200
        assert ps() == "No model is loaded.\n"
        assert main(["ps", "--url", registry.url]) == 2
        assert "--api-key" in capsys.readouterr().err
    assert main(["ps", "--url", registry.url]) == 2
    assert "No llamasrv server answers" in capsys.readouterr().err
