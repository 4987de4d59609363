"""Estimates the memory that a model takes (weights, KV cache and working memory), and the defaults that follow.

Every such estimate is made here. `native.dry_run` gets the KV cache's size from llama.cpp, `native.devices.placement`
says which device gets which layer, and the server's `registry.budget` divides memory among several models.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import le, mul
from pathlib import Path
from typing import Any, NamedTuple

from llamasrv import native
from llamasrv._options import checked, only
from llamasrv.errors import ModelError
from llamasrv.native import dry_run, rope
from llamasrv.native.context import DEFAULT_BATCH, ComputeOptions
from llamasrv.native.devices import machine
from llamasrv.native.devices.placement import EXPERTS, Placement
from llamasrv.native.dry_run import CacheSize, ModelFile
from llamasrv.native.runtime.gguf_header import file_bytes, tensor_bytes

MIB = 2**20
GIB = 2**30
# Left free on each GPU, for compute buffers and the driver.
GPU_MARGIN = GIB
# The largest batch whose compute buffers `GPU_MARGIN` covers. Above it the margin grows in proportion.
MARGIN_BATCH = 1024
# Beyond one trained context, the KV cache grows to at most this many tokens, and this share of a GPU's free memory.
MAX_POOL_TOKENS = 2**19
MAX_POOL_SHARE = 0.75
# Moving one more layer's experts costs little, so a mixture that does not fit keeps room for this many tokens.
MIXTURE_CONTEXT = 16384
# The RAM that a model takes for compute buffers, logits and the vocabulary's tables.
WORKING_BYTES = 256 * MIB
MAX_DEFAULT_CACHE_MIB = 4096
MIN_USEFUL_CONTEXT = 2048
# A fitted context length is a multiple of this.
CONTEXT_STEP = 256
# The default of `n_parallel`, and the least that `sequence_memory` lowers it to.
DEFAULT_SEQUENCES, MIN_SEQUENCES = 32, 4


class MemorySize(NamedTuple):
    """Bytes of RAM, and of memory on this machine's GPUs together."""

    ram: float = 0
    gpu: float = 0


@dataclass(frozen=True)
class Header:
    """What a GGUF says about its model, without the weights being loaded."""

    file: ModelFile
    metadata: dict[str, str]
    embeds: bool
    is_diffusion: bool = False

    @property
    def n_ctx_train(self) -> int:
        return metadata_number(self.metadata, "context_length") or MIN_USEFUL_CONTEXT


def metadata_number(metadata: Mapping[str, str], key: str) -> int:
    """Return the integer at `<architecture>.<key>`, or 0 if there is none."""
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}", "")
    return int(value) if value.isdecimal() else 0


def cache_size(file: ModelFile, options: Mapping[str, Any]) -> CacheSize:
    """Return the size of the KV cache and recurrent state.

    Reads `n_parallel`, `max_rollback` and the `ComputeOptions` in `options`.
    """
    compute = checked(ComputeOptions, only(ComputeOptions, options))
    n_batch = compute["n_batch"] or DEFAULT_BATCH
    n_batch = min(n_batch, compute["n_ctx"] or n_batch)
    n_seq = min(options.get("n_parallel") or MIN_SEQUENCES, n_batch)
    layout = {name: value for name, value in compute.items() if name in ("flash_attn", "type_k", "type_v")}
    cache = dry_run.cache_size(file, {**layout, "n_batch": n_batch, "n_seq": n_seq})
    return cache.with_rollback(options.get("max_rollback") or 0)


def free_memory() -> MemorySize:
    """Return the memory that is free for models now."""
    on_gpus = sum(max(0, gpu.free_bytes - GPU_MARGIN) for gpu in machine.preferred(machine.gpus()))
    return MemorySize(machine.available_memory(), on_gpus)


def where_it_fits(weight_bytes: int, free: MemorySize) -> str:
    """Return where weights of this size would run, in a word or two, or "no" if they exceed `free`."""
    if weight_bytes <= free.gpu:
        return "GPU"
    if weight_bytes + WORKING_BYTES > free.ram + free.gpu:
        return "no"
    return "GPU and RAM" if free.gpu else "RAM"


def default_cache_ram(available_bytes: float) -> int:
    """Return the default of `cache_ram`, in MiB: an eighth of the available RAM, up to a limit."""
    return min(MAX_DEFAULT_CACHE_MIB, int(available_bytes) // 8 // MIB)


def host_bytes(cache_ram: int) -> int:
    """Return the RAM that a model takes wherever its weights are: working memory, and `cache_ram` MiB of prefixes."""
    return WORKING_BYTES + cache_ram * MIB


class ModelEstimate:
    """The size of a model that is not loaded yet. It counts all GPUs as one, which is enough to budget by."""

    def __init__(self, header: Header, files: Iterable[Path], options: Mapping[str, Any], gpu_bytes: float) -> None:
        """`files` are all that load with the model, and `gpu_bytes` is the GPU memory that it could have."""
        self.weight_bytes = sum(map(file_bytes, files))
        self.cache = cache_size(header.file, options)
        self.max_context = rope.scaled_context(header.n_ctx_train, options, header.metadata)
        """The trained context length, as YaRN extends it."""
        self.gpu_fraction = self._gpu_fraction(header, options, gpu_bytes)

    def size(self, n_ctx: int, cache_ram: int) -> MemorySize:
        """Return all that the model takes with these options."""
        offloadable = self.weight_bytes + self.cache.at(n_ctx)
        on_gpu = self.gpu_fraction
        return MemorySize(offloadable * (1 - on_gpu) + host_bytes(cache_ram), offloadable * on_gpu)

    def context_within(self, limit: MemorySize) -> int:
        """Return as much of the trained context length as fits in `limit` beside the weights, which may be 0."""
        # As in `fitted_context`, half of the RAM is left to other programs.
        free = limit.gpu - self.weight_bytes if self.gpu_fraction == 1 else (limit.ram - self.weight_bytes) / 2
        return _longest_context(self.max_context, lambda n_ctx: self.cache.at(n_ctx) <= free)

    def _gpu_fraction(self, header: Header, options: Mapping[str, Any], gpu_bytes: float) -> float:
        if not gpu_bytes or [name.lower() for name in options["device"]] == ["none"]:
            return 0
        layers: int | None = options["n_gpu_layers"]
        if layers is None:
            return min(1, gpu_bytes / self.weight_bytes)
        return 1 if layers < 0 else min(1, layers / (metadata_number(header.metadata, "block_count") or 1))


class _Loads:
    """The weights and the layers that a placement puts on each device."""

    def __init__(self, placement: Placement, path: Path, metadata: Mapping[str, str]) -> None:
        self.n_layer = n_layer = metadata_number(metadata, "block_count")
        self._placement = placement
        self._by_layer = [0] * (n_layer + 1)
        """Bytes that go wherever their layer goes. The last entry is the output layer."""
        self._by_device = [0] * len(placement.devices)
        """Bytes that a tensor override puts on each device."""
        tensors = tensor_bytes(path) if placement.devices else {}
        for name, size in tensors.items():
            if placement.is_overridden(name):
                if (device := placement.override_device(name)) is not None:
                    self._by_device[device] += size
            elif block := re.match(r"blk\.([0-9]+)\.", name):
                self._by_layer[min(int(block[1]), n_layer)] += size
            # The input stays on the CPU, but a model with no output matrix copies the embeddings for one.
            elif "embd" not in name or (name == "token_embd.weight" and "output.weight" not in tensors):
                self._by_layer[n_layer] += size

    def at(self, n_gpu_layers: int) -> list[tuple[machine.Gpu, float, list[float]]]:
        """Return each device, with its bytes of weights and its share of each layer but the output."""
        shares = self._placement.layer_shares(self.n_layer, n_gpu_layers)
        return [
            (gpu, overridden + sum(map(mul, layers, self._by_layer)), layers[:-1])
            for gpu, overridden, layers in zip(self._placement.devices, self._by_device, shares, strict=True)
        ]

    def fit(self, n_gpu_layers: int, cache_bytes: Callable[[list[float]], float], margin: float, usable: float) -> bool:
        """Return whether each device has room for its weights and for the cache of its shares of the layers."""
        needs = ((gpu, weights + cache_bytes(shares)) for gpu, weights, shares in self.at(n_gpu_layers))
        return all(needed <= max(0, usable * gpu.free_bytes - margin) for gpu, needed in needs)


def layers_that_fit(path: Path, n_ctx: int | None, options: Mapping[str, Any] | None = None, usable: float = 1) -> int:
    """Return the highest `n_gpu_layers` that leaves memory for a useful context; -1 if the whole model fits.

    The `PlacementOptions` among `options` are read, `override_kv`, and those that `cache_size` reads. `usable` is the
    share of each device's free memory to count on.
    """
    options = options or {}
    placement = Placement(options)
    _check_weights(path, machine.available_memory() + sum(gpu.free_bytes for gpu in placement.devices))
    if not placement.devices:
        return 0
    metadata, cache = _read_sizes(path, options)
    loads, cache_bytes = _Loads(placement, path, metadata), partial(cache.at, n_ctx or 2 * MIN_USEFUL_CONTEXT)
    for count in (-1, *range(loads.n_layer, 0, -1)):
        if loads.fit(count, cache_bytes, _margin(options), usable):
            return count
    if placement.needs_devices:
        free = ", ".join(f"{gpu.name} has {gpu.free_bytes / GIB:.1f} GiB" for gpu in placement.devices)
        raise ModelError(
            f"No layer of {path.name} fits its device with {GPU_MARGIN / GIB:g} GiB to spare: {free}. "
            "Free some memory, or set n_gpu_layers to try regardless."
        )
    return 0


def experts_to_move(path: Path, n_ctx: int | None, options: Mapping[str, Any], usable: float = 1) -> int:
    """Return the lowest `n_cpu_moe` with which all layers fit the GPUs; -1 if none does; 0 for a dense model."""
    if not (Placement(options).devices and any(re.search(EXPERTS, name) for name in tensor_bytes(path))):
        return 0
    metadata, cache = _read_sizes(path, options)
    n_ctx = n_ctx or min(MIXTURE_CONTEXT, metadata_number(metadata, "context_length") or MIXTURE_CONTEXT)

    def fits(n_cpu_moe: int) -> bool:
        loads = _Loads(Placement({**options, "n_cpu_moe": n_cpu_moe}), path, metadata)
        return loads.fit(-1, partial(cache.at, n_ctx), _margin(options), usable)

    counts = range(1, metadata_number(metadata, "block_count") + 1)
    index = bisect_left(counts, True, key=fits)
    return counts[index] if index < len(counts) else -1


def fitted_context(model: native.Model, options: Mapping[str, Any], usable: float = 1) -> int:
    """Return the trained context length, or as much of it as memory allows. An `n_ctx` in `options` is only checked.

    `n_gpu_layers` is read too, the `RopeOptions`, and the options that `cache_size` reads.
    """
    cache = cache_size(ModelFile.of(model), options)
    loads = _loads_of(model, options)
    # An RPC worker that computes on its CPU reports all of its RAM as free, whatever it holds.
    devices = [
        (gpu, min(machine.gpu(gpu.address).free_bytes, usable * gpu.free_bytes - weights), shares)
        for gpu, weights, shares in loads
    ]

    def on_cpu(n_ctx: int) -> int:
        return round(cache.at(n_ctx) - sum(cache.at(n_ctx, shares) for *_, shares in loads))

    if asked := options.get("n_ctx"):
        # A local GPU fails the allocation itself. RAM is overcommitted, and the process would be killed later.
        _check_context(asked, on_cpu(asked), machine.available_memory())
        for gpu, free, shares in devices:
            if gpu.backend == "RPC":
                _check_context(asked, cache.at(asked, shares), free, f" on {gpu.name}")
        return int(asked)
    # Memory-mapped weights count as available although they must stay resident.
    ram = machine.available_memory() - max(0, model.n_bytes - sum(weights for _, weights, _ in loads))
    # The KV cache is written, and so resident, from the start: leave half of any RAM to other programs.
    limits: list[tuple[Callable[[int], float], float]] = [(on_cpu, ram / 2)]
    for gpu, free, shares in devices:
        is_ram = gpu.backend == "RPC" and gpu.free_bytes == gpu.total_bytes
        size = partial(cache.at, layer_shares=shares)
        limits.append((size, free / 2 if is_ram else free - _margin(options)))
    trained = rope.scaled_context(model.n_ctx_train or MIN_USEFUL_CONTEXT, options, model.metadata)
    # However full a device is, the context is not cut below a useful length.
    limits = [(size, max(free, size(MIN_USEFUL_CONTEXT))) for size, free in limits]
    return _longest_context(trained, lambda n_ctx: all(size(n_ctx) <= free for size, free in limits))


def fitted_pool(model: native.Model, options: Mapping[str, Any], wanted: int) -> int:
    """Return the largest `n_ctx`, up to `wanted`, for a model that is wholly on this machine's GPUs."""
    cache, loads = cache_size(ModelFile.of(model), options), _loads_of(model, options)
    free = [MAX_POOL_SHARE * machine.gpu(gpu.address).free_bytes - _margin(options) for gpu, _, _ in loads]
    ram = machine.available_memory() / 4

    def fits(n_ctx: int) -> bool:
        # llama.cpp reserves the largest attention mask, on each GPU and in RAM.
        mask = 2 * n_ctx * (options.get("n_batch") or DEFAULT_BATCH)
        sizes = (cache.at(n_ctx, shares) + mask for _, _, shares in loads)
        return mask <= ram and all(map(le, sizes, free))

    return _longest_context(min(wanted, MAX_POOL_TOKENS), fits)


def _margin(options: Mapping[str, Any]) -> float:
    """Return the bytes to leave free on each GPU."""
    return float(GPU_MARGIN * max(1, (options.get("n_batch") or DEFAULT_BATCH) / MARGIN_BATCH))


def _read_sizes(path: Path, options: Mapping[str, Any]) -> tuple[dict[str, str], CacheSize]:
    with native.Model(path, vocab_only=True, device=["none"], override_kv=options.get("override_kv", {})) as header:
        return header.metadata, cache_size(ModelFile.of(header), options)


def _loads_of(model: native.Model, options: Mapping[str, Any]) -> list[tuple[machine.Gpu, float, list[float]]]:
    if not model.gpus:
        return []
    return _Loads(model.placement, model.path, model.metadata).at(options.get("n_gpu_layers") or 0)


def _longest_context(trained: int, fits: Callable[[int], bool]) -> int:
    """Return `trained` if it fits, or else the longest multiple of `CONTEXT_STEP` that does, or 0."""
    if fits(trained):
        return trained
    lengths = range(CONTEXT_STEP, trained, CONTEXT_STEP)
    return CONTEXT_STEP * bisect_left(lengths, True, key=lambda n_ctx: not fits(n_ctx))


def _check_weights(path: Path, available: int) -> None:
    """Raise if the weights do not fit. Memory-mapped, they would load and then be read from disk for every token."""
    if (size := file_bytes(path)) > available:
        raise ModelError(
            f"The weights of {path.name} take {size / GIB:.1f} GiB, but only {available / GIB:.1f} GiB of memory is "
            "available. Choose a smaller model or quantization, or set n_gpu_layers to run it from disk regardless."
        )


def _check_context(n_ctx: int, needed: float, free: float, where: str = "") -> None:
    if needed > (free := max(0, free)):
        raise ModelError(
            f"A context of {n_ctx} tokens needs {needed / GIB:.1f} GiB{where}, but only "
            f"{free / GIB:.1f} GiB of memory is available. Lower n_ctx, or quantize the cache with type_k and type_v."
        )
