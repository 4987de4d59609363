"""Chooses the defaults that depend on the devices, and smaller ones if a GPU then runs out of memory."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from llamasrv import native
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError, RequestError
from llamasrv.models import memory, sequence_memory
from llamasrv.native.context import DEFAULT_BATCH
from llamasrv.native.devices import machine
from llamasrv.native.dry_run import ModelFile
from llamasrv.native.memory import MemoryKind

T = TypeVar("T")

logger = logging.getLogger("llamasrv.engine")

# The defaults for a model that is wholly on discrete GPUs, with this much memory left on each.
LARGE_GPU_BYTES = 8 * memory.GIB
LARGE_GPU_BATCH, LARGE_GPU_SEQUENCES = 2048, 64
# Each attempt at a load counts on this share of the memory that the GPUs report as free.
USABLE_SHARES = (1.0, 0.8, 0.6, 0.4, 0.2)
_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory", re.IGNORECASE)


def fit_weights(path: Path, options: LLMOptions, usable: float) -> None:
    """Fill in `n_gpu_layers`. A mixture of experts that does not fit gives up experts before layers."""
    if options["n_gpu_layers"] is not None:
        return
    n_ctx = options["n_ctx"] or options["max_model_len"]
    layers = memory.layers_that_fit(path, n_ctx, options, usable)
    if layers != -1 and not (options["n_cpu_moe"] or options["override_tensor"]):
        options["n_cpu_moe"] = memory.experts_to_move(path, n_ctx, options, usable)
        layers = memory.layers_that_fit(path, n_ctx, options, usable) if options["n_cpu_moe"] else layers
    options["n_gpu_layers"] = layers


def fit_context(model: native.Model, options: LLMOptions, usable: float) -> None:
    """Fill in `n_batch`, `n_parallel`, `max_rollback`, `n_ctx`, `cache_ram`, and `max_model_len` if below `n_ctx`."""
    given_n_ctx, limit = options["n_ctx"], options["max_model_len"]
    if given_n_ctx and limit and limit > given_n_ctx:
        raise RequestError(f"max_model_len exceeds n_ctx, {given_n_ctx}. Raise that, or leave it out.", "max_model_len")
    is_large = usable == 1 and _is_on_large_gpus(model)
    n_batch = options["n_batch"] = options["n_batch"] or (LARGE_GPU_BATCH if is_large else DEFAULT_BATCH)
    if MemoryKind.of(model).has_fixed_state:
        _fit_sequences(model, options, usable)
    default_n_seq = LARGE_GPU_SEQUENCES if is_large else memory.DEFAULT_SEQUENCES
    n_seq = options["n_parallel"] = min(options["n_parallel"] or default_n_seq, n_batch)
    n_ctx = memory.fitted_context(model, options, usable)
    limit = limit or n_ctx
    if not given_n_ctx:
        # Elsewhere a larger cache would take RAM from the start, or its idle prefixes would slow every pass.
        if is_large and model.has_per_sequence_attention(options["flash_attn"]):
            n_ctx = max(n_ctx, memory.fitted_pool(model, options, n_seq * limit))
        if limit > n_ctx:
            n_ctx = memory.fitted_context(model, {**options, "n_ctx": limit})
        n_ctx = min(n_ctx, n_seq * limit)
    options["n_ctx"], options["n_parallel"] = n_ctx, min(n_seq, n_ctx)
    # Left unset otherwise, so that a copy of these options with another n_ctx means what it says.
    if limit < n_ctx:
        options["max_model_len"] = limit
    if options["cache_ram"] is None:
        options["cache_ram"] = memory.default_cache_ram(machine.available_memory())


def load_within_memory(given: LLMOptions, load: Callable[[LLMOptions, float], T]) -> T:
    """Call `load` with options to fill in and a usable share, and again for as long as smaller defaults may help."""
    shares = list(USABLE_SHARES)
    while True:
        options, usable = given.copy(), shares.pop(0)
        try:
            loaded = load(options, usable)
        except ModelError as error:
            # The context's size is chosen only once the weights have loaded.
            can_shrink = given["n_gpu_layers"] is None or options["n_ctx"] != given["n_ctx"]
            is_on_gpu = options["n_gpu_layers"] != 0 and (options["rpc"] or machine.gpus())
            if not (shares and _OUT_OF_MEMORY.search(str(error)) and can_shrink and is_on_gpu):
                raise
            logger.warning("A device ran out of memory with %s. Trying a smaller plan.", _describe(options))
        else:
            if usable < 1:
                logger.warning("Loaded with %s.", _describe(options))
            return loaded


def _fit_sequences(model: native.Model, options: LLMOptions, usable: float) -> None:
    layers, gpus = options["n_gpu_layers"] or 0, model.gpus
    gpu_fraction = 0 if not gpus else 1 if layers < 0 else min(1, layers / model.n_layer)
    on_gpus = sum(max(0, usable * machine.gpu(gpu.address).free_bytes - memory.GPU_MARGIN) for gpu in gpus)
    free = memory.MemorySize(machine.available_memory(), on_gpus)
    max_bytes = sequence_memory.budget(free, model.n_bytes, gpu_fraction)
    if chosen := sequence_memory.fitted(ModelFile.of(model), options, max_bytes):
        options["n_parallel"], options["max_rollback"] = chosen


def _is_on_large_gpus(model: native.Model) -> bool:
    gpus = model.gpus
    if not model.is_wholly_on_gpus or any(gpu.shares_ram for gpu in gpus):
        return False
    return all(machine.gpu(gpu.address).free_bytes >= LARGE_GPU_BYTES for gpu in gpus)


def _describe(options: LLMOptions) -> str:
    names = ("n_gpu_layers", "n_cpu_moe", "n_ctx", "n_batch")
    return ", ".join(f"{name}={value}" for name, value in options.items() if name in names and value is not None)
