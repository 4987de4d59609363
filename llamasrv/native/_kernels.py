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
# Linux's name for each instruction set in use, and the compiler's.
NEEDED = {"avx512f": "avx512f", "avx512bw": "avx512bw", "avx512_vnni": "avx512vnni", "f16c": "f16c", "fma": "fma"}
PROGRAM = Program(FOLDER / "takeover.c", sorted(FOLDER.glob("*.[ch]")), [f"-m{name}" for name in NEEDED.values()])


def why_unsuited() -> str | None:
    """What rules them out on this machine, and no compiler would change."""
    if not machine.cpu_flags() >= NEEDED.keys():
        return "They need Linux and a processor with AVX-512 VNNI."
    if raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_ACCEL):
        return "This build of llama.cpp gives its products to an accelerator, such as BLAS."
    return None


def preinstall() -> None:
    """For an image that will have no compiler, and may run on another processor than the one that builds it."""
    if platform.machine() == "x86_64":
        PROGRAM.compile_into(FOLDER)


def load() -> Any:
    """The function for llama.cpp's `cb_eval`."""
    try:
        return _callback_in(PROGRAM.compiled())
    except ModelError:  # The cache folder cannot be written, as in many containers.
        with TemporaryDirectory() as folder:
            return _callback_in(PROGRAM.compile_into(Path(folder)))


def _callback_in(path: Path) -> Any:
    try:
        return raw.ggml_backend_sched_eval_callback(("take_over", ctypes.CDLL(str(path))))
    except OSError as error:
        raise LibraryError(f"Cannot load llamasrv's kernels: {error}. Delete {path} to rebuild it.") from None


@cache
def callback() -> Any:
    """As `load`, but None where ggml's kernels have to do."""
    try:
        return None if why_unsuited() else load()
    except (LlamasrvError, OSError) as error:
        logger.warning("Running on llama.cpp's kernels, which are slower here than llamasrv's. %s", error)
        return None
