"""Checks that the manual's links resolve and that its Python examples run."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llamasrv._options import checked
from llamasrv.api.options import ChatOptions, CompletionOptions
from llamasrv.models import DEFAULT_MODEL
from llamasrv.server.settings import ServerFlags
from tests.images.drawing import noise
from tests.support.tiny_models import write_tiny_adapter, write_tiny_model, write_tiny_projector

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("vendor/*.md"), *ROOT.glob("llamasrv/**/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    docs = ROOT / "docs"
    index = (docs / "README.md").read_text()
    pages = [page.relative_to(docs).as_posix() for page in docs.glob("*/*.md")]
    assert [page for page in pages if f"]({page})" not in index] == []


def run_snippets(name, replacements, folder=None):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL))
    for old, new in replacements.items():
        code = code.replace(old, new)
    assert "import" in code
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/getting-started/quickstart.md",
        "docs/guides/batch-jobs.md",
        "docs/guides/low-level.md",
        "docs/guides/reproducibility.md",
        "docs/guides/structured-output.md",
        "docs/guides/troubleshooting.md",
        "docs/reference/python.md",
    ],
)
def test_snippets_run(name, url):
    run_snippets(name, {"SmolLM2-360M": "SmolLM2-135M", "http://127.0.0.1:8000": url})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["docs/guides/lora-adapters.md", "docs/guides/images.md"])
def test_snippets_that_need_files_run(name, tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "tiles")
    write_tiny_projector(tmp_path / "mmproj.gguf")
    noise(0).save(tmp_path / "photo.jpg")
    for adapter in ("sql", "poet"):
        write_tiny_adapter(tmp_path / f"{adapter}.gguf", model)
    run_snippets(name, {"ggml-org/SmolVLM-256M-Instruct-GGUF": ".:model.gguf"}, tmp_path)


def test_the_table_of_flags_has_each_once_with_its_default():
    rows = re.findall(r"^\| (`--.*?) \|(.*?)\|", (ROOT / "docs/reference/server.md").read_text(), re.MULTILINE)
    listed = [
        (flag.replace("-", "_"), cell.strip()) for flags, cell in rows for flag in re.findall(r"`--(.*?)`", flags)
    ]
    defaults = checked(ServerFlags, {}) | {"model": DEFAULT_MODEL, "config": None, "trace": None}
    del defaults["defaults"]
    assert sorted(name for name, _ in listed) == sorted(defaults)
    for name, cell in listed:
        value = defaults[name]
        if value in (None, [], {}, ""):
            assert not cell.startswith("`"), name
        else:
            assert cell == f"`{value if isinstance(value, str) else json.dumps(value).removesuffix('.0')}`", name


def test_the_table_of_request_options_has_each_with_its_default():
    page = (ROOT / "docs/reference/python.md").read_text()
    table = page[page.index("| Option and default") :].partition("\n\n")[0]
    listed = dict(re.findall(r"`([a-z_]+)(?:=(.*?))?`", table))
    defaults = checked(ChatOptions, {}) | checked(CompletionOptions, {})
    assert listed.keys() == defaults.keys() | {"output"}
    assert {name: ast.literal_eval(text) for name, text in listed.items() if text}.items() <= defaults.items()
