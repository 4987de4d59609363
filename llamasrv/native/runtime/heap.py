"""Gives freed memory back to the system."""

from __future__ import annotations

import ctypes
import platform


def trim_heap() -> None:
    """Return the heap's free pages to the system, after a model is unloaded. Does nothing without glibc.

    glibc keeps freed blocks in the arena of the thread that had them, and a model's threads end with the model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
