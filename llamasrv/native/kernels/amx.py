"""Keeps llama.cpp off its AMX kernels in a build where they crash.

GCC 12.2 declares only the first 8 of the 64 bytes that `_tile_loadconfig` reads, and so drops the stores that set up
ggml's tiles. The first AMX matmul of such a build is a segmentation fault, which only another process can try safely.
"""

from __future__ import annotations

import hashlib
import logging
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

from llamasrv._cache import build_once, cache_dir
from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels.graph import Graph, extra_buffer_types

logger = logging.getLogger("llamasrv.native")

ADVICE = "docs/getting-started/install.md has a fix."
# It takes the parent's import path, which need not be the default one, and leaves no core dump.
_TRIAL = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path[:] = sys.argv[1:]
from llamasrv.native.kernels import amx
amx.run_matmul()
"""
_lock = threading.Lock()


def disable_if_broken() -> bool:
    """Take AMX off ggml's list of buffer types if its kernels crash, and return whether they do."""
    with _lock:
        return _disable_if_broken()


def run_matmul() -> None:
    """Multiply repacked weights by enough tokens for ggml to use its tiles."""
    type_, shape = raw.GGML_TYPE_Q8_0, (256, 64)
    with Graph() as graph:
        weights = graph.random(type_, shape, graph.repacking_buffer_type(type_, shape))
        graph.compute(graph.node(raw.ggml_mul_mat, weights, graph.random(raw.GGML_TYPE_F32, (shape[0], 32))))


@cache
def _disable_if_broken() -> bool:
    if sys.platform != "linux" or "AMX_INT8" not in machine.build_features():
        return False
    array, buffer_types = extra_buffer_types()
    others = [kind for kind in buffer_types if raw.ggml_backend_buft_name(kind) != b"AMX"]
    if others == buffer_types or not _crashes():
        return False
    logger.info("This build of llama.cpp crashes in its AMX kernels, so they are not used. %s", ADVICE)
    # llama.cpp reads this array at every load, so it then repacks for its other kernels as on a CPU without AMX.
    for index, kind in enumerate([*others, None]):
        array[index] = kind
    return True


def _crashes() -> bool:
    """Return whether `run_matmul` fails in a child process. The answer is cached for each build."""

    def trial() -> bool:
        return subprocess.run([sys.executable, "-c", _TRIAL, *sys.path], capture_output=True).returncode != 0

    library = raw.library.load().resolve()
    files = sorted((str(file), file.stat().st_mtime_ns) for file in library.parent.glob("libggml-cpu*"))
    path: Path = cache_dir() / "native" / f"amx-{hashlib.sha256(repr((library, files)).encode()).hexdigest()[:16]}"
    try:
        return build_once(path, lambda file: file.write_text("crashes" if trial() else "works")).read_text() != "works"
    except (ModelError, OSError):  # A read-only cache.
        return trial()
