import re
import shlex

import pytest

from llamasrv.cli import parse
from llamasrv.cli.serve import server_options
from llamasrv.cli.spellings.llama_server_flags import FLAGS, Same
from llamasrv.errors import RequestError

# llama-server has dropped these, but posted command lines have them.
OLDER = {"--no-mmap", "-dio", "--direct-io", "-dt", "--defrag-thold", "-cd", "--ctx-size-draft"}


def served(line):
    return server_options(parse(["serve", *shlex.split(line)]))


def flags_in(source):
    """Yield each spelling that llama-server takes, with its number of values."""
    for option in source.partition("common_params_context common_params_parser_init")[2].split("add_opt(common_arg(")[
        1:
    ]:
        spellings = re.match(r"(?:\s*(?://.*\s*)*\{[^}]*\},)+", option)[0]
        only, never = (re.search(rf"set_{kind}\(\{{([^}}]*)", option) for kind in ("examples", "excludes"))
        if (only and not re.search("SERVER|COMMON", only[1])) or (never and "SERVER" in never[1]):
            continue
        parameters = re.search(r"\[[&=]?\]\(common_params &[^)]*", option)[0]
        for spelling in re.findall(r'"(-[^"]+)"', spellings):
            yield spelling, 0 if "bool" in parameters else parameters.count(",")


def test_the_table_has_every_flag_of_the_pinned_llama_server(upstream):
    theirs = dict(flags_in((upstream / "common/arg.cpp").read_text()))
    for own in ("-h", "--help", "--draft"):
        del theirs[own]
    assert {spelling: flag.n_values for spelling, flag in FLAGS.items() if spelling not in OLDER} == theirs


def test_every_flag_is_translated_or_explained(capsys):
    for spelling, (n_values, rule) in FLAGS.items():
        arguments = parse(["serve", spelling, *["isolate" if spelling == "--numa" else "7"] * n_values])
        if isinstance(rule, Same):
            assert vars(arguments)[rule.option] in (("7", ["7"]) if n_values else ["true"]), spelling
            continue
        try:
            is_translated = server_options(arguments) != served("")
            assert is_translated or spelling in capsys.readouterr().err or spelling == "--no-log-jsonl", spelling
        except RequestError as error:
            assert spelling in str(error) or spelling == "-hff", spelling  # noqa: PT017


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "-hf org/m --ctx-size 0 --jinja -ub 2048 -b 2048 -ncmoe 4 -mg 0 -fa --metrics --cache-reuse 256",
            "org/m --n-batch 2048 --n-cpu-moe 4 --main-gpu 0 --flash-attn true",
        ),
        (
            "-m a.gguf -ngl 99 -ot 'a=CPU' -ot b=CPU --seed 3407 --prio 3 --top_k 20 --min_p 0 --threads -1",
            "a.gguf --n-gpu-layers 99 --override-tensor a=CPU,b=CPU --seed 3407 --top-k 20 --min-p 0",
        ),
        (
            "-hf org/m:Q4_0 -hff f.gguf --no-mmproj --reasoning off --flash-attn auto --cache-ram -1 --no-mmap",
            "org/m:f.gguf --mmproj none --reasoning-effort none --mmap false",
        ),
        (
            "-m a.gguf -md b.gguf --draft 16 --draft-min 1 -ngld 99 -fa on --rope-scale 4 --reasoning-budget -1 -v",
            "a.gguf --draft b.gguf --flash-attn true --rope-freq-scale 0.25 --log-level debug",
        ),
        (
            """--rerank -rea on --chat-template-kwargs '{"a": 1}' --embedding --numa distribute -cmoe""",
            """--pooling rank --chat-template-kwargs '{"a": 1, "enable_thinking": true}' --n-cpu-moe -1""",
        ),
    ],
)
def test_a_posted_command_line_means_what_ours_does(theirs, ours):
    assert served(theirs) == served(ours)


def test_all_refusals_come_at_once():
    with pytest.raises(RequestError, match=r"--grammar-file, --ignore-eos: .*\n  --agent: .*\n  --rope-scale: '0'"):
        served("--grammar-file g --agent --jinja --ignore-eos --rope-scale 0")


def test_no_key_is_lost(tmp_path, monkeypatch):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# Keys\r\n\r\none\r\ntwo \r\n")
    assert served(f"--api-key-file {keys} --api-key own")["api_key"] == ["own", "one", "two"]
    keys.write_text("# None yet\n")
    with pytest.raises(RequestError, match="--api-key-file"):
        served(f"--api-key-file {keys}")
    monkeypatch.setenv("LLAMA_API_KEY", "theirs")
    assert [served(line)["api_key"] for line in ("-m a.gguf", "a.gguf", "-c 9 --api-key k")] == [["theirs"], [], ["k"]]


def test_another_command_does_not_misread_a_flag(capsys):
    assert parse(["chat", "-ncmoe", "4"]).n_cpu_moe == "4"
    with pytest.raises(SystemExit):
        parse(["chat", "-nkvo"])
    assert "unrecognized argument: -nkvo" in capsys.readouterr().err
