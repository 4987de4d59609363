"""Switches between ggml's two CPU matmuls for a batch of several tokens. llamasrv's own kernels are not involved.

The default is a GEMM in tiles of four weight rows by four tokens. Reading four short rows at once defeats the
prefetcher of some processors, where two tokens then cost three times as much as one. The row-wise matmul, which ggml
calls its reference (`use_ref`), is what a single token always gets: it reads each row once and multiplies it by every
token. It is the faster one for two to four tokens on an EPYC (Zen 5), and the slower one at every size on a Xeon
(Ice Lake), so the engine times both and chooses for each batch size.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.runtime.threadpool import cpu_function

# `llama_context::get_sched() const`. The switch is in ggml's C API, but llama.h gives no way to a context's backends.
GET_SCHEDULER = "_ZNK13llama_context9get_schedEv"


def rowwise_switch(context: Context) -> Callable[[bool], None] | None:
    """Return a function that turns the row-wise matmul on or off for a context.

    Return None if the library does not export `GET_SCHEDULER`, as on Windows.
    """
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
            _keep_alive = context._handle  # Raises if the context is closed, and holds off its freeing meanwhile.
            current = rowwise
            set_use_ref(backend, rowwise)

    return use_rowwise
