"""LangChain's and LlamaIndex's wrappers of llama-cpp-python, on llamasrv and on llama-cpp-python itself."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from source import CACHE

from llamasrv.models import cache_dir, resolve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
FOLDER = Path(__file__).with_name("wrappers")
CLASSES = ("chat class", "embedding class", "index class")


@pytest.fixture(scope="module")
def packages():
    """A cached folder with the wrappers. llama-cpp-python and all else that the tests' environment has is left out."""
    requirements = FOLDER / "requirements.txt"
    home = CACHE / f"wrappers-{hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]}"
    if not (home / "ready").exists():
        shutil.rmtree(home, ignore_errors=True)
        install = ["install", "-q", "--no-compile", "--no-deps", "--target", home, "-r", requirements]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        (home / "ready").touch()
    return home


@pytest.fixture(scope="module")
def run(packages, model_path, tmp_path_factory):
    folder, embedding_model = tmp_path_factory.mktemp("wrappers"), resolve("sentence-transformers/all-MiniLM-L6-v2")
    # A bare environment has no proxy, key or tracing setting of the developer's.
    environment = {
        "PATH": os.defpath,
        "HOME": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, packages])),
        "LLAMASRV_CACHE_DIR": str(cache_dir()),
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "LANGSMITH_TRACING": "false",
    }

    (folder / "model.gguf").symlink_to(model_path)
    (folder / "embedding.gguf").symlink_to(embedding_model)

    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


def answers_of(run, when):
    return json.loads(run(FOLDER / "program.py", when, "model.gguf", "embedding.gguf"))


@pytest.fixture(scope="module")
def original(run):
    return answers_of(run, "never")


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_wrappers_run_on_our_engine_and_answer_as_on_llama_cpp_python(run, original, when):
    ours, theirs = answers_of(run, when), dict(original)
    for answers, module, thread in [
        (ours, "llamasrv.compat.llama", "llamasrv-engine"),
        (theirs, "llama_cpp.llama", "MainThread"),
    ]:
        assert {*answers.pop("classes"), *map(answers.pop, CLASSES)} == {module}
        assert answers.pop("thread") == thread
    np.testing.assert_allclose(ours.pop("vectors"), theirs.pop("vectors"), atol=0.05)
    assert ours == theirs
    assert (ours["invoke"], ours["grammar"], ours["structured"]) == (" Paris", " Paris!", "Oslo")
    assert "Paris" in ours["chat"]
    assert (ours["processor"], ours["penalty"]) == (" London London", True)


def test_the_manuals_examples_run(run):
    manual = (ROOT / "docs/getting-started/migrating.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    assert run("-c", f"{code}\nprint(type(llm.client).__module__)").endswith("llamasrv.compat.llama\n")
