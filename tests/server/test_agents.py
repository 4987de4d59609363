"""Runs the manual's recipes for agents and Ollama, with the real clients, through a tool call and two turns."""

import json
import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from tests.server.isolation import PROGRAMS, node_modules_with, python_with, run_isolated
from tests.server.scripted import scripted_server, tool_call, write_model_for_long_prompts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

GUIDES = Path(__file__).parents[2] / "docs/guides"
PAGE = (GUIDES / "coding-agents.md").read_text() + (GUIDES / "ollama-and-editors.md").read_text()
NOTE = "The code word is marzipan."
ANSWERS = ["It is raining.", "Take an umbrella."]


def recipe(heading, url):
    """Return the first code block under `heading`, with the address of the test's server."""
    code = re.search(rf"^## {heading}\n.*?```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)[1]
    assert "http://127.0.0.1:8000" in code
    return code.replace("http://127.0.0.1:8000", url)


@pytest.fixture(scope="module")
def python():
    return python_with(PROGRAMS / "agent-requirements.txt")


@pytest.fixture(scope="module")
def node_modules():
    return node_modules_with(PROGRAMS / "package.json")


@pytest.fixture(scope="module")
def long_prompt_model(tmp_path_factory):
    return write_model_for_long_prompts(tmp_path_factory.mktemp("agents") / "model.gguf")


@pytest.fixture
def server(long_prompt_model):
    with scripted_server(long_prompt_model, n_ctx=65536) as server:
        yield server


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "note.txt").write_text(f"{NOTE}\n")
    return folder


def check_conversation(server, output, result):
    """Check that the tool's `result` reached the model, that the answers came back, and that each turn was cached."""
    assert server.replies == []
    assert [answer for answer in ANSWERS if answer in output] == ANSWERS, output
    assert result not in server.prompts[0]
    assert result in server.prompts[-1].partition("<|im_start|>assistant")[2]
    assert ANSWERS[0] in server.prompts[-1]
    for before, after in pairwise(server.usages()):
        assert after.cached_tokens >= before.prompt_tokens


def test_the_page_names_the_versions_that_are_tested():
    versions = json.loads((PROGRAMS / "package.json").read_text())["dependencies"]
    pinned = [versions[name] for name in ("@openai/codex", "@anthropic-ai/claude-code", "ai")]
    pinned += re.findall(r"==(.*)", (PROGRAMS / "agent-requirements.txt").read_text())
    assert sorted(re.findall(r" (\d+\.\d+\.\d+)\b", PAGE)) == sorted(pinned)


@pytest.fixture
def codex(node_modules, server, tmp_path, project):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(recipe("Codex", server.url))
    # A login shell would read the machine's profile. Many CI hosts forbid the user namespaces that Codex's sandbox
    # needs, and the only commands that run are the test's own.
    settings = ["allow_login_shell=false", "features.shell_snapshot=false", "sandbox_mode=danger-full-access"]
    command = [node_modules / ".bin/codex", "exec", "--skip-git-repo-check", *(f"--config={one}" for one in settings)]
    return lambda *arguments: run_isolated([*command, *arguments], tmp_path, {"LLAMASRV_API_KEY": "none"}, project)


def test_codex_runs_a_command_and_a_tool_of_a_namespace(codex, server):
    server.replies += [tool_call("exec_command", cmd="cat note.txt"), tool_call("goals__get_goal"), *ANSWERS]
    output = codex("Read note.txt.") + codex("resume", "--last", "What now?")
    check_conversation(server, output, NOTE)
    assert '"goal":null' in server.prompts[2].rpartition("<tool_response>")[2]


def test_codex_edits_a_file_with_its_custom_tool(codex, server, project):
    patch = '*** Begin Patch\n*** Add File: new.txt\n+"Grüß\\dich"\n*** End Patch\n'
    server.replies += [tool_call("apply_patch", input=patch), *ANSWERS]
    known_model = "--config=model=gpt-5.5"
    output = codex(known_model, "Write new.txt.") + codex(known_model, "resume", "--last", "What now?")
    assert (project / "new.txt").read_text(encoding="utf-8") == '"Grüß\\dich"\n'
    check_conversation(server, output, "A new.txt")


@pytest.mark.parametrize("searches_tools", [False, True])
def test_claude_code(node_modules, server, tmp_path, project, searches_tools):
    words = shlex.split(recipe("Claude Code", server.url), comments=True)
    variables = dict(word.split("=", 1) for word in words if word != "export")
    if searches_tools:
        del variables["ENABLE_TOOL_SEARCH"]
        server.replies.append(tool_call("ToolSearch", query="select:NotebookEdit", max_results=1))
    server.replies += [tool_call("Read", file_path=str(project / "note.txt")), *ANSWERS]
    # The launcher for an installation whose scripts were not run.
    claude = ["node", node_modules / "@anthropic-ai/claude-code/cli-wrapper.cjs", "--print"]
    turns = [["Read note.txt."], ["--continue", "What now?"]]
    output = "".join(run_isolated([*claude, *turn], tmp_path, variables, project) for turn in turns)
    assert "x-anthropic-billing-header" not in server.prompts[0]
    if searches_tools:
        assert ['"name": "NotebookEdit"' in prompt for prompt in server.prompts] == [False, True, True, True]
        assert NOTE in server.prompts[2]
    else:
        check_conversation(server, output, NOTE)


@pytest.mark.parametrize(
    ("heading", "change"),
    [
        ("OpenAI Agents SDK", ("", "")),
        ("Ollama apps", ("", "")),
        ("Pydantic AI", ("", "")),
        ("Pydantic AI", ("OpenAIChatModel", "OpenAIResponsesModel")),
    ],
    ids=["openai-agents", "ollama", "pydantic-ai-chat", "pydantic-ai-responses"],
)
def test_a_python_sdk(python, server, tmp_path, heading, change):
    (program := tmp_path / "program.py").write_text(recipe(heading, server.url).replace(*change))
    server.replies += [tool_call("get_weather", city="Oslo"), *ANSWERS]
    output = run_isolated([python, PROGRAMS / "run.py", program, server.url], tmp_path)
    check_conversation(server, output, "Oslo: 7 degrees")


@pytest.mark.parametrize(
    "change",
    [("", ""), (".responses(", ".chat("), ("stopWhen:", "providerOptions: { openai: { store: false } }, stopWhen:")],
    ids=["references", "chat", "unstored"],
)
def test_the_vercel_ai_sdk(node_modules, server, tmp_path, change):
    (tmp_path / "node_modules").symlink_to(node_modules)
    (program := tmp_path / "program.mjs").write_text(recipe("Vercel AI SDK", server.url).replace(*change))
    server.replies += [tool_call("get_weather", city="Oslo"), *ANSWERS]
    output = run_isolated(["node", PROGRAMS / "run.mjs", program, server.url], tmp_path)
    check_conversation(server, output, "Oslo: 7 degrees")
