"""The threads that compute a context's graphs."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from llamasrv.errors import ClosedError
from llamasrv.native import raw
from llamasrv.native._owner import Handle, process


def cpu_function(name: bytes, *signature: Any) -> Any:
    # Looked up through the registry, because a portable build loads its CPU backend at run time.
    registry = raw.ggml_backend_dev_backend_reg(raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU))
    return ctypes.CFUNCTYPE(*signature)(raw.ggml_backend_reg_get_proc_address(registry, name))


def new_pool(n_threads: int) -> Handle:
    """Without a lasting pool, a build that lacks OpenMP starts new threads for every token."""
    create = cpu_function(b"ggml_threadpool_new", ctypes.c_void_p, ctypes.c_void_p)
    free = cpu_function(b"ggml_threadpool_free", None, ctypes.c_void_p)
    return Handle(create(ctypes.byref(raw.ggml_threadpool_params_default(n_threads))), free)


_team = threading.local()


def claim_team() -> None:
    """OpenMP keeps a team for each calling thread, and after a fork would wait for its lost members for ever."""
    if _team.__dict__.setdefault("process", process()) != process():
        raise ClosedError(
            "This thread ran llama.cpp before the process forked, so it would hang now. "
            "Decode on a new thread, or start processes with the 'spawn' method."
        )
