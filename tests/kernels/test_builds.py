"""Compiling and loading the kernels."""

import logging
import platform
import shutil
import subprocess

import pytest

from llamasrv import LLM
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels import build
from tests.kernels.nodes import WARNINGS

LOCAL_BUILDS = [name for name, one in build.BUILDS.items() if one.machine == platform.machine()]


@pytest.mark.parametrize(
    ("flags", "builds"),
    [
        ("avx2 f16c fma avx512f avx512bw avx512_vnni", ["AVX-512", "AVX2"]),
        ("avx2 f16c fma avx512f avx512bw avx512_vnni avx512_bf16 amx_tile amx_bf16", ["AMX", "AVX-512", "AVX2"]),
        ("avx2 f16c fma avx512f avx512bw", ["AVX2"]),
        ("avx f16c fma", []),
        ("fp asimd asimddp", ["NEON"]),
        ("fp asimd", []),
    ],
)
def test_a_processor_gets_the_builds_that_it_can_run(monkeypatch, flags, builds):
    monkeypatch.setattr(build.sys, "platform", "linux")
    monkeypatch.setattr(machine, "cpu_flags", lambda: set(flags.split()))
    assert build.runnable_builds() == builds


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("name", LOCAL_BUILDS)
def test_the_kernels_compile_without_a_warning(compiler, name, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    # One type of each kind of unpacker stands for the others, whose code the compiler reads too.
    for program in (build.program(name, type_name) for type_name in (None, "Q4_K", "Q5_1", "IQ2_XS", "F32")):
        flags = ["-O2", "-c", *WARNINGS, *program.flags, "-I", raw.library.include_folder(), "-o", tmp_path / "out.o"]
        assert subprocess.run([compiler, *flags, program.source], capture_output=True, text=True).stderr == ""


@pytest.mark.usefixtures("our_kernels")
def test_without_a_compiler_ggml_kernels_run_and_the_log_says_why(model_path, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(build, "default_library", build.default_library.__wrapped__)
    with caplog.at_level(logging.WARNING), LLM(model_path, n_ctx=64) as llm:
        assert llm.complete("1, 2, 3,", max_tokens=2, temperature=0).text == " 4"
        assert llm.model._is_repacked
    assert "C compiler" in caplog.text


def test_a_build_that_does_not_compile_gives_way_to_the_next(monkeypatch):
    if not (builds := build.runnable_builds()):
        pytest.skip("this machine cannot run them")
    monkeypatch.setitem(build.BUILDS, "future", build.Build("x86_64", "", "-mno-such-instruction-set"))
    monkeypatch.setattr(build, "runnable_builds", lambda: ["future", *builds])
    assert build.default_library.__wrapped__().build == builds[0]


@pytest.mark.slow
@pytest.mark.usefixtures("our_kernels")
def test_the_kernels_need_no_writable_cache_folder(monkeypatch):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", "/proc/none")
    assert build.KernelLibrary(build.runnable_builds()[0]).load_types([raw.GGML_TYPE_Q4_K]) == [raw.GGML_TYPE_Q4_K]
