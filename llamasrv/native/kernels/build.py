"""Compiles the kernels for this processor, and loads them."""

from __future__ import annotations

import ctypes
import logging
import platform
import re
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from llamasrv.errors import LibraryError, LlamasrvError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels import codebooks
from llamasrv.native.runtime.compiler import Program
from llamasrv.native.runtime.handles import Handle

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


@cache
def weight_types() -> dict[int, str]:
    """Return the names of the weight types in the table of `src/weight_types.h`, by ggml's number."""
    names = re.findall(r"X\((\w+), unpack_", (SOURCES / "weight_types.h").read_text())
    return {getattr(raw, f"GGML_TYPE_{name}"): name for name in names}


def program(build: str, type_name: str | None = None) -> Program:
    """Return the sources and compiler flags of a build's main library, or of its library for one weight type."""
    # If the compiler chose where to use fused multiply-adds, a token's result could depend on the width of its tile.
    flags = [*BUILDS[build].compiler_flags.split(), "-ffp-contract=off"]
    source, flag = ("gemm_panel.c", f"-DTYPE=GGML_TYPE_{type_name}") if type_name else ("ggml_backend.c", "-pthread")
    return Program(SOURCES / source, sorted(SOURCES.rglob("*.h")), [*flags, flag])


def programs(build: str) -> list[Program]:
    """Return all the libraries of a build."""
    return [program(build, name) for name in (None, *weight_types().values())]


def _open(program: Program) -> ctypes.CDLL:
    """Compile a library if it is not cached, and load it."""
    with program.built() as path:
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise LibraryError(f"Cannot load llamasrv's kernels: {error}. Delete {path} to rebuild it.") from None


class KernelLibrary:
    """ctypes bindings for the functions of `src/ggml_backend.c`, in one build."""

    def __init__(self, build: str) -> None:
        self.build = build
        library = _open(program(build))
        self._loaded_types: set[int] = set()
        pointer, integer, boolean = ctypes.c_void_p, ctypes.c_int, ctypes.c_bool

        def bind(name: str, *signature: Any) -> Any:
            return ctypes.PYFUNCTYPE(*signature)((name, library))

        self.adopt = bind("adopt_backends", None, pointer)
        self.new = bind("executor_new", pointer)
        self.free = bind("executor_free", None, pointer)
        self.enable = bind("executor_enable", None, pointer, integer, integer)
        self.takes = bind("executor_takes", boolean, pointer, pointer)
        self.count = bind("executor_count", ctypes.c_int64, pointer, integer, integer, boolean)
        self.waits = bind("executor_waits", ctypes.c_int64, pointer)
        self.threads = bind("executor_threads", integer, pointer)
        self._add_weight_type = bind("add_weight_type", None, integer, pointer, ctypes.c_char_p, integer)
        device = raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU)
        sample = Handle(raw.ggml_backend_dev_init(device, None), raw.ggml_backend_free)
        find_operations = bind("find_operations", boolean, pointer, pointer)
        wrap_device = bind("wrap_device", boolean, pointer, pointer)
        if not (find_operations(device, sample) and wrap_device(device, raw.ggml_backend_dev_backend_reg(device))):
            raise LibraryError("The CPU backend of this llama.cpp lacks functions that the pinned one exports.")

    def load_types(self, types: Iterable[int]) -> list[int]:
        """Load the matmuls for those of the weight types that have one, compiling them if need be, and return those."""
        known = [type_ for type_ in types if type_ in weight_types()]
        with ThreadPoolExecutor(machine.usable_cores(), "llamasrv-compiler") as pool:
            list(pool.map(self._load_type, set(known) - self._loaded_types))
        return [type_ for type_ in known if type_ in self._loaded_types]

    def _load_type(self, type_: int) -> None:
        name = weight_types()[type_]
        try:
            library = _open(program(self.build, name))
        except (LlamasrvError, OSError) as error:
            logger.warning("Multiplying %s weights with llama.cpp's kernels. %s", name, error)
            return
        codebook = codebooks.encoded(name)
        code = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("describe_type", library))()
        self._add_weight_type(type_, code, codebook, len(codebook))
        self._loaded_types.add(type_)


@cache
def default_library() -> KernelLibrary | None:
    """Return the best build for this processor that compiles, or None. An old compiler may not know the best one."""
    failure = None
    for build in runnable_builds():
        try:
            return KernelLibrary(build)
        except (LlamasrvError, OSError) as error:
            failure = error
    if failure:
        logger.warning("Running on llama.cpp's kernels, which are slower here than llamasrv's. %s", failure)
    return None
