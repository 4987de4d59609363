"""The threads that compute a context's graphs."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache
from typing import Any

from llamasrv.errors import ClosedError
from llamasrv.native import machine, raw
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
_OMP_PAUSE_SOFT = 1
working: set[int] = set()
"""The threads that have passes to run on the CPU. They divide its cores, as one spinning thread too many stalls all."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=working.clear)


def start_work() -> None:
    working.add(threading.get_ident())


def end_work() -> None:
    working.discard(threading.get_ident())
    # Once GNU OpenMP's teams have more members than there are cores, idle ones too, every barrier goes to sleep.
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)


def share_of_cores(n_threads: int) -> int:
    sharers = len(working)
    return n_threads if sharers < 2 else max(1, min(n_threads, _cores() // sharers))


_cores = cache(machine.usable_cores)


@cache
def _openmp_pause() -> Any:
    """Dismisses the calling thread's team. None in a build without OpenMP."""
    return getattr(ctypes.CDLL(str(raw.library.load())), "omp_pause_resource_all", None)


def claim_team() -> None:
    """OpenMP keeps a team for each calling thread, and after a fork would wait for its lost members for ever."""
    if _team.__dict__.setdefault("process", process()) != process():
        raise ClosedError(
            "This thread ran llama.cpp before the process forked, so it would hang now. "
            "Decode on a new thread, or start processes with the 'spawn' method."
        )
