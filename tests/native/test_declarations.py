"""The generated layer against the headers, the C compiler and the pin."""

import ctypes
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import generate
import pytest

from llamasrv.install.source import PIN
from llamasrv.native import raw, raw_mtmd


def test_the_committed_files_are_what_the_generator_writes():
    written = generate.generate()
    assert {path: path.read_text() for path in written} == written


def test_every_function_of_the_header_is_declared():
    header = re.sub(r"//.*", "", (generate.include_folder() / "llama.h").read_text())
    names = set(re.findall(r"LLAMA_API[^;(#]*?\b(llama_\w+)\s*\(", header))
    assert len(names) > 200
    assert names - set(dir(raw)) == set()


def test_layouts_and_constants_agree_with_the_compiler(tmp_path):
    declared = vars(raw_mtmd) | vars(raw)
    facts = {name: value for name, value in declared.items() if name.startswith(("LLAMA_", "GGML_", "MTMD_"))}
    for name, kind in declared.items():
        if isinstance(kind, type) and issubclass(kind, ctypes.Structure) and not name.startswith("_"):
            facts[f"sizeof(struct {name})"] = ctypes.sizeof(kind)
            for field, _ in kind._fields_:
                if field not in getattr(kind, "_anonymous_", ()):
                    facts[f"offsetof(struct {name}, {field})"] = getattr(kind, field).offset
                    facts[f"sizeof(((struct {name} *)0)->{field})"] = getattr(kind, field).size
    assert "offsetof(struct llama_context_params, kv_unified)" in facts
    assert "offsetof(struct mtmd_context_params, warmup)" in facts
    checks = [f'_Static_assert({expression} == {value}, "{expression}");' for expression, value in facts.items()]
    (tmp_path / "check.c").write_text("\n".join(['#include "mtmd.h"', *checks]))
    command = ["cc", "-fsyntax-only", "-I", generate.include_folder(), tmp_path / "check.c"]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_the_dependency_is_the_pin():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert f"{PIN['package']}=={PIN['version']}" in project["project"]["dependencies"]


def run_with_library(path, *arguments):
    env = {**os.environ, "LLAMASRV_LIB_PATH": str(path)}
    return subprocess.run([sys.executable, "-m", "llamasrv", *arguments], env=env, capture_output=True, text=True)


def test_a_missing_library_is_named_and_help_still_runs(tmp_path, tiny):
    refused = run_with_library(tmp_path, "chat", "--model", tiny())
    assert refused.returncode == 2
    assert re.fullmatch(rf"llamasrv: Cannot load {tmp_path}/libllama.*LLAMASRV_LIB_PATH.*\n", refused.stderr)
    assert run_with_library(tmp_path, "serve", "--help").returncode == 0


@pytest.mark.parametrize(("missing", "complaint"), [("llama_decode", "lacks llama_decode"), (None, "is llama.cpp 0.9")])
def test_another_version_of_the_library_is_refused(tmp_path, tiny, missing, complaint):
    stubs = [f'const char *{name}(void) {{ return "0.9"; }}' for name in raw.library._signatures if name != missing]
    (tmp_path / "other.c").write_text("\n".join(stubs))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "other.so", tmp_path / "other.c"], check=True)
    assert complaint in run_with_library(tmp_path / "other.so", "chat", "--model", tiny()).stderr
