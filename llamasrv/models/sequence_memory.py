"""Chooses `n_parallel` and `max_rollback` for models in which each sequence has memory of its own, however short it is.

Those are the recurrent and hybrid models, for their state, and those with a sliding window.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from llamasrv.models import memory
from llamasrv.native.context import DEFAULT_BATCH
from llamasrv.native.dry_run import ModelFile

# The sequences together may take this share of the free RAM or of a GPU's free memory.
RAM_SHARE, GPU_SHARE = 1 / 8, 1 / 4
# In RAM, where all of it is written at the start, they take at most this much, or this share of the weights.
MAX_RAM_BYTES, MAX_WEIGHTS_SHARE = 2 * memory.GIB, 1 / 4


class Sequences(NamedTuple):
    n_parallel: int
    max_rollback: int


# The best first. Drafts of up to seven tokens gain most of what longer ones do.
CHOICES = [Sequences(*pair) for pair in [(32, 31), (32, 15), (32, 7), (16, 7), (8, 7), (4, 7), (4, 3), (4, 0)]]


def budget(free: memory.MemorySize, weight_bytes: float, gpu_fraction: float) -> float:
    """Return the bytes for the sequences of a model that has `gpu_fraction` of its layers on GPUs."""
    in_ram = min(RAM_SHARE * free.ram, max(MAX_RAM_BYTES, MAX_WEIGHTS_SHARE * weight_bytes))
    limits = [(GPU_SHARE * free.gpu, gpu_fraction), (in_ram, 1 - gpu_fraction)]
    return min(limit / fraction for limit, fraction in limits if fraction)


def fitted(file: ModelFile, options: Mapping[str, Any], max_bytes: float) -> Sequences | None:
    """Return the best choice within `max_bytes` that keeps to `options`, or None for any other kind of model."""
    cache = memory.cache_size(file, {**options, "n_parallel": None, "max_rollback": 0})
    n_batch = min(options.get("n_batch") or DEFAULT_BATCH, options.get("n_ctx") or math.inf)
    n_measured = min(memory.MIN_SEQUENCES, n_batch)
    state = sum(part.fixed_bytes for part in cache.parts) / n_measured
    windows = [part for part in cache.parts if part.max_tokens < math.inf]
    window = sum(part.bytes_per_token * max(0, part.max_tokens - n_batch) for part in windows) / n_measured
    if not (state or windows):
        return None
    rollback = options.get("max_rollback")
    if not cache.has_rollback or (rollback is None and options["draft"].strip().lower() == "none"):
        rollback = 0
    choices = [
        Sequences(options.get("n_parallel") or choice.n_parallel, choice.max_rollback if rollback is None else rollback)
        for choice in CHOICES
    ]
    fitting = (
        choice for choice in choices if choice.n_parallel * (window + state * (1 + choice.max_rollback)) <= max_bytes
    )
    return next(fitting, choices[-1])
