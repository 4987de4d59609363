"""Puts weights in transparent huge pages (2 MiB), on Linux.

Decoding a token reads all the weights, so with 4 KiB pages it misses the TLB on every page, which costs a few percent.
A memory-mapped file rarely gets huge pages, and most distributions give them to other memory only after `madvise`.
So a small enough model is read into memory instead of mapped. The KV cache and the compute buffers are left alone, as
they measure no faster in huge pages.
"""

from __future__ import annotations

import ctypes
import mmap
from pathlib import Path
from typing import Any

from llamasrv.native import raw
from llamasrv.native.devices import machine

THP_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
PROCESS_MAPS = Path("/proc/self/maps")
# Reading takes about a second for each 2 GiB, and unlike a mapping the copy is neither shared nor reclaimable.
MAX_BYTES = 4 * 2**30
MIN_BYTES = 16 * 2**20
MAX_MEMORY_FRACTION = 1 / 8


def are_available() -> bool:
    """Return whether the system has transparent huge pages enabled."""
    return THP_SETTING.exists() and "[never]" not in THP_SETTING.read_text()


def should_copy_weights(size: int) -> bool:
    """Return whether a model file of this size should be read into huge pages instead of memory-mapped."""
    return MIN_BYTES <= size <= min(MAX_BYTES, machine.available_memory() * MAX_MEMORY_FRACTION) and are_available()


def _large_anonymous_regions() -> set[tuple[int, int]]:
    """Return the start and end address of each large, writable mapping that has no file."""
    regions = set()
    for fields in map(bytes.split, PROCESS_MAPS.read_bytes().splitlines()):
        start, end = (int(address, 16) for address in fields[0].split(b"-"))
        is_anonymous = len(fields) == 5  # A sixth field would be the file's path.
        if is_anonymous and fields[1] == b"rw-p" and end - start >= MIN_BYTES:
            regions.add((start, end))
    return regions


def madvise_callback() -> Any:
    """Return a llama.cpp progress callback, for one load, that requests huge pages for the weights' buffers.

    It does so on its first call, when the buffers are allocated and still untouched.
    """
    before = _large_anonymous_regions()
    is_first = True
    madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )

    def advise(_progress: float, _data: object) -> bool:
        nonlocal is_first
        if is_first:
            is_first = False
            # llama.h does not say where the buffers are. For a region that is not one of them, the advice is harmless.
            for start, end in _large_anonymous_regions() - before:
                madvise(start, end - start, getattr(mmap, "MADV_HUGEPAGE"))  # noqa: B009 - Linux only
        return True

    return raw.llama_progress_callback(advise)
