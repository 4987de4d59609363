"""Puts weights in 2 MiB pages, on Linux.

Every token reads all the weights, so with 4 KiB pages it misses the TLB on each one. A mapped file rarely gets huge
pages, and most distributions give them to other memory only on request.
"""

from __future__ import annotations

import ctypes
import mmap
from pathlib import Path
from typing import Any

from llamasrv.native import machine, raw

SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
OWN_MAPPINGS = Path("/proc/self/maps")
# Reading takes about a second for each 2 GiB, and unlike a mapping the copy is neither shared nor reclaimable.
MOST_BYTES = 4 * 2**30
LEAST_BYTES = 16 * 2**20
SHARE_OF_MEMORY = 1 / 8


def are_offered() -> bool:
    return SETTING.exists() and "[never]" not in SETTING.read_text()


def are_worth_a_copy(size: int) -> bool:
    return LEAST_BYTES <= size <= min(MOST_BYTES, machine.available_memory() * SHARE_OF_MEMORY) and are_offered()


def _large_anonymous_regions() -> set[tuple[int, int]]:
    regions = set()
    for fields in map(bytes.split, OWN_MAPPINGS.read_bytes().splitlines()):
        start, end = (int(address, 16) for address in fields[0].split(b"-"))
        if len(fields) == 5 and fields[1] == b"rw-p" and end - start >= LEAST_BYTES:
            regions.add((start, end))
    return regions


def advising_callback() -> Any:
    """A progress callback for one load. Its first call comes when the buffers are allocated and still untouched."""
    before, is_first = _large_anonymous_regions(), True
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
