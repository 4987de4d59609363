import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.servers import server_process

ROOT = Path(__file__).parents[1]
LOCK = ROOT / "requirements.lock"


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_lock_satisfies_every_dependency_and_names_no_host():
    project, lock = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], LOCK.read_text()
    locked = re.findall(r"(?m)^([\w.-]+)==(\S+)", lock)
    for listed in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, listed):
            versions = [version for name, version in locked if name == canonicalize_name(wanted.name)]
            assert versions, f"{wanted} is not locked: see CONTRIBUTING.md"
            assert all(version in wanted.specifier for version in versions), wanted
    assert "://" not in lock


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A folder with the distributions, and an environment that has never seen the checkout."""
    folder = tmp_path_factory.mktemp("outside")
    run(sys.executable, ROOT / "vendor/build_release.py", "--out", folder, cwd=folder)
    run(sys.executable, "-m", "venv", folder / "venv", cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.timeout(2400)  # Without pip's cache, the first of them compiles llama.cpp.
@pytest.mark.parametrize("form", ["*-linux_*.whl", "*.tar.gz", "git"])
def test_an_installed_copy_serves_and_profiles(outside, model_path, form, monkeypatch):
    programs = outside / "venv" / ("Scripts" if os.name == "nt" else "bin")
    python = programs / "python"
    source = f"git+{ROOT.as_uri()}" if form == "git" else next(outside.glob(form))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(python, "-m", "pip", "uninstall", "--yes", "llamasrv", cwd=outside)
    run(python, "-m", "pip", "install", "--constraint", LOCK, source, cwd=outside)
    package = Path(run(python, "-c", "import llamasrv; print(llamasrv.__file__)", cwd=outside).strip()).parent
    assert package.is_relative_to(outside)
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT / "llamasrv").splitlines()
    assert "py.typed" in tracked
    assert [name for name in tracked if not (package / name).exists()] == []

    monkeypatch.chdir(outside)
    if form.endswith(".whl"):
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(outside / "cache"))
    monkeypatch.setattr(sys, "executable", str(python))
    with server_process("--model", model_path) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        chat = {"messages": [{"role": "user", "content": "Ready?"}], "choices": ["Yes"]}
        assert http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"] == "Yes"
        for path in ("/", "/static/page.js", "/static/page.css", "/metrics", "/docs"):
            assert http.get(path).status_code == 200
        assert "compiler" not in server.log()

    # The gate compiles its native rung from a C file in the package. Its verdict is not the point here.
    flags = ["--model", model_path, "--budget", 100, "--out", outside / "gate", "--time-limit", 1]
    gate = subprocess.run(
        [programs / "llamasrv", "profile", "compare", *map(str, flags)], capture_output=True, text=True
    )
    assert gate.returncode in (0, 1, 3), gate.stderr
    assert "native" in (outside / "gate" / "compare.md").read_text(encoding="utf-8").lower()
