"""Chooses between ggml's two CPU kernels for a batch of several tokens.

The usual one works in tiles of four weight rows by four tokens. Reading four short rows at once defeats the
prefetcher of some processors, where two tokens then cost three times as much as one. The other, which ggml calls
its reference, is what a single token always gets: it streams each row once and multiplies it by every token.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from llamasrv.native import raw
from llamasrv.native._threads import cpu_function
from llamasrv.native.context import Context

# `llama_context::get_sched() const`. The switch is in ggml's C API, but llama.h gives no way to a context's backends.
GET_SCHEDULER = "_ZNK13llama_context9get_schedEv"


def rowwise_switch(context: Context) -> Callable[[bool], None] | None:
    """None where the library hides that C++ symbol, as on Windows."""
    library = ctypes.CDLL(str(raw.library.load()))
    if not hasattr(library, GET_SCHEDULER):
        return None
    scheduler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((GET_SCHEDULER, library))(context._handle)
    # ggml requires the last backend to be the CPU. It lives as long as the context, though schedulers come and go.
    backend = raw.ggml_backend_sched_get_backend(scheduler, raw.ggml_backend_sched_get_n_backends(scheduler) - 1)
    set_use_ref = cpu_function(b"ggml_backend_cpu_set_use_ref", None, ctypes.c_void_p, ctypes.c_bool)
    current = False

    def use_rowwise(rowwise: bool) -> None:
        nonlocal current
        if rowwise != current:
            _alive = context._handle
            set_use_ref(backend, current := rowwise)

    return use_rowwise
