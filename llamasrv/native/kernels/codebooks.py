"""Encodes the codebooks of the IQ2 and IQ3 types for `src/quants/codebooks.h`, from those of the `gguf` package."""

from __future__ import annotations

from typing import Any

import numpy as np


def encoded(type_name: str) -> bytes:
    """Return a type's codebook with 16 bits for each entry, or no bytes for a type without one."""
    if not type_name.startswith(("IQ2", "IQ3")):
        return b""
    from gguf import quants  # Only these types are worth the time that importing it takes.

    quantizer: Any = getattr(quants, type_name)
    quantizer.init_grid()
    ranks = np.searchsorted(quantizer.grid_map, quantizer.grid[0, 0])
    weight, bits = np.arange(ranks.shape[1]), 16 // ranks.shape[1]
    return bytes((ranks << weight % 2 * 8 + weight // 2 * bits).sum(axis=1).astype(np.uint16).tobytes())
