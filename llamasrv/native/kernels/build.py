"""Compiles the kernels for this processor, and loads them."""

from __future__ import annotations

import ctypes
import logging
import platform
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from llamasrv.errors import LibraryError, LlamasrvError
from llamasrv.native.devices import machine
from llamasrv.native.runtime.compiler import Program

logger = logging.getLogger("llamasrv.native")

SOURCES = Path(__file__).with_name("src")
UNSUPPORTED = "They need Linux on x86-64 with AVX2, or Linux or macOS on 64-bit ARM with dot-product instructions."


class Build(NamedTuple):
    """How to compile the kernels for one instruction set."""

    machine: str
    """The architecture, as `platform.machine()` names it on Linux."""
    cpu_flags: str
    """The instruction sets that it needs, by Linux's names."""
    compiler_flags: str


# The first build that the processor can run is used.
BUILDS = {
    "AMX": Build(
        "x86_64",
        "amx_tile amx_bf16 avx512_bf16 avx512f avx512bw avx512_vnni f16c fma",
        "-mamx-tile -mamx-bf16 -mavx512bf16 -mavx512f -mavx512bw -mavx512vnni -mf16c -mfma",
    ),
    "AVX-512": Build(
        "x86_64", "avx512f avx512bw avx512_vnni f16c fma", "-mavx512f -mavx512bw -mavx512vnni -mf16c -mfma"
    ),
    "AVX2": Build("x86_64", "avx2 f16c fma", "-mavx2 -mf16c -mfma"),
    "NEON": Build("aarch64", "asimd asimddp", "-march=armv8.2-a+dotprod"),
}


def runnable_builds() -> list[str]:
    """Return the names of the builds that this processor can run, fastest first."""
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return ["NEON"]
    flags = machine.cpu_flags()
    return [name for name, build in BUILDS.items() if flags.issuperset(build.cpu_flags.split())]


def platform_builds() -> list[str]:
    """Return the names of the builds that some processor of this architecture can run, under this system."""
    if sys.platform != "linux":
        return runnable_builds()
    return [name for name, build in BUILDS.items() if build.machine == platform.machine()]


def program(build: str) -> Program:
    """Return the sources and compiler flags of a build."""
    # If the compiler chose where to use fused multiply-adds, a token's result could depend on the width of its tile.
    flags = [*BUILDS[build].compiler_flags.split(), "-ffp-contract=off"]
    return Program(SOURCES / "dispatch.c", sorted(SOURCES.rglob("*.h")), flags)


class KernelLibrary:
    """ctypes bindings for the functions of `src/dispatch.c`, in one build."""

    def __init__(self, build: str, path: Path) -> None:
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise LibraryError(f"Cannot load llamasrv's kernels: {error}. Delete {path} to rebuild it.") from None
        self.build = build
        self.file_name = path.name
        pointer, integer, boolean = ctypes.c_void_p, ctypes.c_int, ctypes.c_bool
        self.dispatch = ctypes.CFUNCTYPE(boolean, pointer, boolean, pointer)(("dispatch", library))
        self.new = ctypes.CFUNCTYPE(pointer, integer, pointer, pointer)(("dispatcher_new", library))
        self.free = ctypes.CFUNCTYPE(None, pointer)(("dispatcher_free", library))
        self.enable = ctypes.CFUNCTYPE(None, pointer, integer, integer)(("dispatcher_enable", library))
        self.count = ctypes.CFUNCTYPE(ctypes.c_int64, pointer, integer, integer, boolean)(("dispatcher_count", library))
        self.has_matmul_for = ctypes.CFUNCTYPE(boolean, integer)(("has_matmul_for", library))


def load(build: str) -> KernelLibrary:
    """Load a build, compiling it first if it is not cached."""
    with program(build).built() as path:
        return KernelLibrary(build, path)


@cache
def default_library() -> KernelLibrary | None:
    """Return the best build for this processor that compiles, or None. An old compiler may not know the best one."""
    failure = None
    for build in runnable_builds():
        try:
            return load(build)
        except (LlamasrvError, OSError) as error:
            failure = error
    if failure:
        logger.warning("Running on llama.cpp's kernels, which are slower here than llamasrv's. %s", failure)
    return None
