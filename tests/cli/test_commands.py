import io
import signal
import subprocess
import sys

import pytest

from llamasrv.cli import main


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
