"""Gives freed memory back to the system."""

from __future__ import annotations

import ctypes
import platform


def trim_heap() -> None:
    """glibc keeps freed blocks for the thread that had them, and a model's threads end with the model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
