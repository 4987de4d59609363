import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from llamasrv.cli import main
from llamasrv.errors import RequestError
from llamasrv.server.batch.files import BatchRequest, open_input, open_output
from tests.support.servers import eventually


def read_requests(path):
    with open_input(path) as read:
        return list(read())


def line(custom_id, content="Hi", **fields):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": content}], "max_tokens": 8, **fields}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body})


def results(path):
    lines = [json.loads(text) for text in path.read_text().splitlines()]
    by_id = {one["custom_id"]: one["response"] for one in lines}
    assert len(by_id) == len(lines)
    return by_id


def test_each_line_gets_its_own_answer_or_error_and_a_second_run_does_only_the_rest(tiny, tmp_path, capsys):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    command = ["batch", str(tiny()), str(source), str(target), "-c", "256"]
    source.write_text("\n".join([line("a", choices=["x"]), line("long", "z" * 999), line("b", choices=["y"])]))
    assert main(command) == 1
    first = results(target)
    assert [ChatCompletion(**first[name]["body"]).choices[0].message.content for name in "ab"] == ["x", "y"]
    assert (first["long"]["status_code"], first["long"]["body"]["error"]["code"]) == (400, "context_length_exceeded")

    source.write_text(f"{source.read_text()}\n{line('c')}")
    assert main(command) == 1
    assert "4 results, 3 of them from an earlier run. 1 hold an error" in capsys.readouterr().err
    assert results(target).items() > first.items()

    source.write_text(source.read_text().replace('["x"]', '["other"]'))
    assert main(command) == 2
    assert "an answer for 'a' that is not to a request" in capsys.readouterr().err


def test_pipes_are_read_and_written(tiny):
    command = [sys.executable, "-m", "llamasrv", "batch", tiny(), "/dev/stdin", "/dev/stdout", "-c", "256"]
    done = subprocess.run(command, input=f"{line('a')}\n{line('b')}", text=True, capture_output=True, check=True)
    assert sorted(json.loads(text)["custom_id"] for text in done.stdout.splitlines()) == ["a", "b"]
    assert "has 2 results" in done.stderr


@pytest.mark.parametrize(
    ("seed", "flags", "differs"),
    [
        (1, [], "the model"),
        (0, ["--temperature", "0"], "--temperature"),
        (0, ["--system-prompt", "Be brief."], "--system-prompt"),
        (0, ["--chat-template", "{{ messages[0].content }}"], "--chat-template"),
        (0, ["--n-parallel", "2", "--n-threads", "1"], None),
    ],
)
def test_a_run_goes_on_only_with_the_same_model_and_defaults(tiny, tmp_path, capsys, seed, flags, differs):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("a"))
    assert main(["batch", str(tiny()), str(source), str(target), "-c", "256"]) == 0
    source.write_text(f"{line('a')}\n{line('b')}")
    status = main(["batch", str(tiny(seed=seed)), str(source), str(target), "-c", "128", *flags])
    assert (status, len(results(target))) == ((2, 1) if differs else (0, 2))
    assert not differs or f"{target} has answers from a run that differed in {differs}." in capsys.readouterr().err


@pytest.mark.parametrize(("position", "name"), [(0, "absent"), (0, "."), (1, "absent/out"), (1, "."), (1, "/dev/full")])
def test_an_error_names_its_file(tiny, tmp_path, capsys, position, name):
    files = [tmp_path / "in.jsonl", tmp_path / "out.jsonl"]
    files[0].write_text(line("a"))
    files[position] = tmp_path / name
    assert main(["batch", str(tiny()), *map(str, files), "-c", "256"]) == 2
    assert f"{files[position]}: " in capsys.readouterr().err


def test_without_a_model_each_request_names_its_own(tiny, tmp_path, capsys):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("a"))
    assert main(["batch", str(source), str(target)]) == 2
    assert "give it first" in capsys.readouterr().err
    source.write_text("\n".join(line(str(seed), model=str(tiny(seed=seed))) for seed in (0, 1)))
    assert main(["batch", str(source), str(target), "-c", "256"]) == 0
    assert results(target)["1"]["body"]["model"] == str(tiny(seed=1))


def test_a_file_as_an_editor_saves_it_reads_the_same(tmp_path):
    (clean := tmp_path / "clean").write_text(f"{line('a')}\n{line('é')}\n")
    edited = f"\ufeff{line('a')}\r\n\r\n  \r\n{line('é')}".replace("POST", "post").replace("\\u00e9", "é")
    (tmp_path / "edited").write_bytes(edited.encode())
    assert read_requests(tmp_path / "edited") == read_requests(clean)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"{line('a')}\n\n{line('a')}".encode(), "line 3 has the same custom_id as line 1"),
        (line("a").encode("utf-16"), "not UTF-8"),
        (b"{\n}", "line 1 is not JSON"),
        (b"[" * 100_000, "line 1 is not JSON"),
        (line(1).encode(), 'a string "custom_id"'),
        (line("a", stream=True).encode(), "stream"),
        (line("a").replace("/v1/chat/completions", "/models/unload").encode(), "Choose from"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(tmp_path, data, cause):
    (tmp_path / "in").write_bytes(data)
    with pytest.raises(RequestError, match=cause):
        read_requests(tmp_path / "in")


@pytest.mark.parametrize("text", ["notes", "notes\n", line("a")])
def test_another_file_is_never_written_to(tmp_path, text):
    (path := tmp_path / "out").write_text(text)
    with pytest.raises(RequestError, match="no result of a batch"), open_output(path):
        pass
    assert path.read_text() == text


@given(st.floats(0, 1))
def test_an_output_cut_anywhere_goes_on_with_no_line_lost_or_doubled(tmp_path_factory, share):
    path, requests = tmp_path_factory.mktemp("cut") / "out", [BatchRequest(name, "/", {}) for name in "aéc"]

    def run():
        with open_output(path) as output:
            with pytest.raises(RequestError, match="Another batch"), open_output(path):
                pass
            for request in requests:
                if request.custom_id not in output.answered:
                    output.write(request, {"status_code": 200}, {})
        return path.read_bytes()

    whole = run()
    path.write_bytes(whole[: int(share * len(whole))])
    assert run() == whole


@pytest.mark.slow
def test_a_killed_run_is_finished_by_the_next(model_path, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(line(str(number), choices=[str(number)]) for number in range(1500)))
    command = [sys.executable, "-m", "llamasrv", "batch", model_path, source, target]
    with subprocess.Popen(command) as process:
        eventually(lambda: target.exists() and target.stat().st_size)
        process.kill()
    assert target.read_text().count("\n") < 1500
    subprocess.check_call(command)
    answers = {name: one["body"]["choices"][0]["message"]["content"] for name, one in results(target).items()}
    assert answers == {str(number): str(number) for number in range(1500)}
