"""The cache of compiled libraries."""

import ctypes

import pytest

from llamasrv.native.runtime.compiler import Program


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    return Program(tmp_path / "answer.c")


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 3], lambda data: bytes(len(data))])
def test_a_damaged_library_is_compiled_again_and_an_intact_one_is_not(program, monkeypatch, damage):
    library = program.compiled()
    library.write_bytes(damaged := damage(library.read_bytes()))
    assert program.compiled().read_bytes() != damaged
    monkeypatch.setenv("CC", "false")
    assert ctypes.CDLL(str(program.compiled())).answer() == 42


def test_a_preinstalled_library_is_used_only_while_it_is_intact(program, tmp_path):
    preinstalled = program.compile_into(tmp_path)
    assert program.compiled() == preinstalled
    preinstalled.write_bytes(preinstalled.read_bytes()[:1000])
    assert program.compiled().is_relative_to(tmp_path / "cache")
