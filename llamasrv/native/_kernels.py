"""Our own CPU kernels, in `kernels/`, which take over from ggml's wherever they apply."""

from __future__ import annotations

import ctypes
import logging
import platform
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from llamasrv.errors import LibraryError, LlamasrvError, ModelError
from llamasrv.native import machine, raw
from llamasrv.native._compiler import Program

logger = logging.getLogger("llamasrv.native")

FOLDER = Path(__file__).with_name("kernels")
# The instruction sets of each build, by Linux's names. The first build that the processor can run is used.
BUILDS = {
    "AVX-512": ("avx512f", "avx512bw", "avx512_vnni", "f16c", "fma"),
    "AVX2": ("avx2", "f16c", "fma"),
}


def runnable_builds() -> list[str]:
    return [build for build, needed in BUILDS.items() if machine.cpu_flags().issuperset(needed)]


def _program(build: str) -> Program:
    flags = [f"-m{name.replace('_', '')}" for name in BUILDS[build]]
    return Program(FOLDER / "takeover.c", sorted(FOLDER.glob("*.[ch]")), flags)


def why_unsuited() -> str | None:
    """What rules them out on this machine, and no compiler would change."""
    if not runnable_builds():
        return "They need Linux and an x86-64 processor with AVX2."
    if raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_ACCEL):
        return "This build of llama.cpp gives its products to an accelerator, such as BLAS."
    return None


def preinstall() -> None:
    """For an image that will have no compiler, and may run on another processor than the one that builds it."""
    if platform.machine() == "x86_64":
        for build in BUILDS:
            _program(build).compile_into(FOLDER)


def load(build: str) -> Any:
    """The function for llama.cpp's `cb_eval`."""
    try:
        return _callback_in(_program(build).compiled())
    except ModelError:  # The cache folder cannot be written, as in many containers.
        with TemporaryDirectory() as folder:
            return _callback_in(_program(build).compile_into(Path(folder)))


def _callback_in(path: Path) -> Any:
    try:
        return raw.ggml_backend_sched_eval_callback(("take_over", ctypes.CDLL(str(path))))
    except OSError as error:
        raise LibraryError(f"Cannot load llamasrv's kernels: {error}. Delete {path} to rebuild it.") from None


@cache
def callback() -> Any:
    """As `load`, but None where ggml's kernels have to do."""
    try:
        return None if why_unsuited() else load(runnable_builds()[0])
    except (LlamasrvError, OSError) as error:
        logger.warning("Running on llama.cpp's kernels, which are slower here than llamasrv's. %s", error)
        return None
