"""ggml's own threads, for contexts without an executor: creates their pools, and divides the cores among them."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache
from typing import Any

from llamasrv.errors import ClosedError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.runtime.handles import Handle, process


def cpu_function(name: bytes, *signature: Any) -> Any:
    """Return a function of ggml's CPU backend. `signature` is its result type and then its argument types."""
    # Looked up through the registry, because a portable build loads its CPU backend at run time.
    registry = raw.ggml_backend_dev_backend_reg(raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU))
    return ctypes.CFUNCTYPE(*signature)(raw.ggml_backend_reg_get_proc_address(registry, name))


def new_pool(n_threads: int) -> Handle:
    """Create a ggml thread pool. Without one, a build that lacks OpenMP starts new threads for every forward pass."""
    # The threads are not pinned to cores, which measures no faster.
    create = cpu_function(b"ggml_threadpool_new", ctypes.c_void_p, ctypes.c_void_p)
    free = cpu_function(b"ggml_threadpool_free", None, ctypes.c_void_p)
    return Handle(create(ctypes.byref(raw.ggml_threadpool_params_default(n_threads))), free)


# OpenMP keeps a team of threads for each thread that calls it. `process` is the id of the process that made this one's.
_team = threading.local()
_OMP_PAUSE_SOFT = 1
_active_threads: set[int] = set()
"""The threads that are running forward passes on the CPU."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_active_threads.clear)


def start_work() -> None:
    """Count the calling thread among those that share the cores, until `end_work`."""
    _active_threads.add(threading.get_ident())


def end_work() -> None:
    """Give up the calling thread's share of the cores, and release its OpenMP team."""
    _active_threads.discard(threading.get_ident())
    # Once GNU OpenMP's teams have more members than there are cores, idle ones too, every barrier goes to sleep.
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)


def share_of_cores(n_threads: int) -> int:
    """Return how many of a context's `n_threads` to use now, so that all active contexts together fit the cores.

    ggml's threads spin at barriers, so a single thread more than there are cores stalls them all.
    """
    active = len(_active_threads)
    return n_threads if active < 2 else max(1, min(n_threads, _usable_cores() // active))


_usable_cores = cache(machine.usable_cores)


@cache
def _openmp_pause() -> Any:
    """Return the function that releases the calling thread's team, or None in a build without OpenMP."""
    return getattr(ctypes.CDLL(str(raw.library.load())), "omp_pause_resource_all", None)


def claim_openmp_team() -> None:
    """Record that this thread runs llama.cpp, and raise `ClosedError` if it already did so before a fork.

    The threads of its OpenMP team do not exist in the child, and OpenMP would wait for them forever.
    """
    if not hasattr(_team, "process"):
        _team.process = process()
    if _team.process != process():
        raise ClosedError(
            "This thread ran llama.cpp before the process forked, so it would hang now. "
            "Decode on a new thread, or start processes with the 'spawn' method."
        )
