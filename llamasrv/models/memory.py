"""How much of a model goes on the GPU, and how long a context fits beside it."""

from __future__ import annotations

from collections.abc import Mapping
from operator import mul
from pathlib import Path
from typing import Any

from llamasrv import native
from llamasrv.errors import ModelError
from llamasrv.native import machine
from llamasrv.native._devices import Placement
from llamasrv.native._files import file_bytes, tensor_bytes

GIB = 2**30
BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
# Room for compute buffers, and for the driver.
GPU_MARGIN = GIB
SHORTEST_USEFUL_CONTEXT = 2048


def _number(metadata: Mapping[str, str], key: str) -> int:
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}", "")
    return int(value) if value.isdecimal() else 0


def kv_bytes_per_token(metadata: Mapping[str, str], type_k: str = "f16", type_v: str = "f16") -> int:
    """Exact for plain attention. An upper bound where layers differ, as with sliding windows."""
    heads = _number(metadata, "attention.head_count")
    if not heads:
        return 0
    width = _number(metadata, "embedding_length") // heads
    key, value = (_number(metadata, f"attention.{part}_length") or width for part in ("key", "value"))
    layers = _number(metadata, "block_count") // (_number(metadata, "full_attention_interval") or 1)
    kv_heads = _number(metadata, "attention.head_count_kv") or heads
    return int(layers * kv_heads * (key * BITS[type_k] + value * BITS[type_v]) / 8)


def _check_weights(path: Path, available: int) -> None:
    """Mapped weights that do not fit would load, and then be read from disk again for every token."""
    if (size := file_bytes(path)) > available:
        raise ModelError(
            f"The weights of {path.name} take {size / GIB:.1f} GiB, but only {available / GIB:.1f} GiB of memory is "
            "available. Choose a smaller model or quantization, or set n_gpu_layers to run it from disk regardless."
        )


class _Loads:
    """What each device of a placement gets of a model."""

    def __init__(self, placement: Placement, path: Path, metadata: Mapping[str, str]) -> None:
        self.n_layer = _number(metadata, "block_count")
        self._placement = placement
        tensors = tensor_bytes(path) if placement.devices else {}
        self._by_layer, self._by_device = placement.sort_weights(tensors, self.n_layer)

    def at(self, n_gpu_layers: int) -> list[tuple[machine.Gpu, float, float]]:
        """Each device, with its bytes of weights and its share of the KV cache."""
        shares = self._placement.layer_shares(self.n_layer, n_gpu_layers)
        return [
            (gpu, moved + sum(map(mul, layers, self._by_layer)), sum(layers[:-1]) / max(1, self.n_layer))
            for gpu, moved, layers in zip(self._placement.devices, self._by_device, shares, strict=True)
        ]


def layers_that_fit(path: Path, n_ctx: int | None, options: Mapping[str, Any] | None = None) -> int:
    """The value of `n_gpu_layers` that leaves room for a useful context; -1 if all of the model fits.

    Of `options`, those that place a model count.
    """
    placement = Placement(options or {})
    _check_weights(path, machine.available_memory() + sum(gpu.free_bytes for gpu in placement.devices))
    if not placement.devices:
        return 0
    with native.Model(path, vocab_only=True) as header:
        loads = _Loads(placement, path, header.metadata)
        cache = kv_bytes_per_token(header.metadata) * (n_ctx or 2 * SHORTEST_USEFUL_CONTEXT)
    for count in (-1, *range(loads.n_layer, 0, -1)):
        needs = [(gpu, weights + cache * share) for gpu, weights, share in loads.at(count)]
        if all(needed <= max(0, gpu.free_bytes - GPU_MARGIN) for gpu, needed in needs):
            return count
    if placement.needs_devices:
        free = ", ".join(f"{gpu.name} has {gpu.free_bytes / GIB:.1f} GiB" for gpu in placement.devices)
        raise ModelError(
            f"No layer of {path.name} fits its device with {GPU_MARGIN / GIB:g} GiB to spare: {free}. "
            "Free some memory, or set n_gpu_layers to try regardless."
        )
    return 0


def fitted_context(model: native.Model, asked: int | None, type_k: str, type_v: str, n_gpu_layers: int) -> int:
    """The trained length, or as much of it as memory allows. A length that was asked for is only checked."""
    per_token = kv_bytes_per_token(model.metadata, type_k, type_v)
    trained = model.n_ctx_train or SHORTEST_USEFUL_CONTEXT
    loads = _Loads(model._placement, model.path, model.metadata).at(n_gpu_layers) if model._gpus else []
    share_here = max(0, round(1 - sum(share for *_, share in loads), 6))
    # A worker that computes on its CPU calls all of its RAM free, whatever it holds.
    rooms = [
        (gpu, min(machine.gpu(gpu.address).free_bytes, gpu.free_bytes - weights), share)
        for gpu, weights, share in loads
    ]
    if asked:
        # A GPU of this machine refuses by itself, whereas RAM is promised, and its user killed later.
        limits = [(f" on {gpu.name}", room, share) for gpu, room, share in rooms if gpu.backend == "RPC"]
        for place, room, share in [("", machine.available_memory(), share_here), *limits]:
            if not (model.n_swa or model.is_recurrent) and (needed := asked * per_token * share) > max(0, room):
                raise ModelError(
                    f"A context of {asked} tokens needs {needed / GIB:.1f} GiB{place}, but only "
                    f"{max(0, room) / GIB:.1f} GiB of memory is available. Lower n_ctx, "
                    "or quantize the cache with type_k and type_v."
                )
        return asked
    # Mapped weights count as available although they must stay resident.
    ram = machine.available_memory() - max(0, model.n_bytes - sum(weights for _, weights, _ in loads))
    # The cache is written, and so resident, from the start: leave half of any RAM to other programs.
    pools = [(ram / 2, share_here)]
    for gpu, room, share in rooms:
        is_ram = gpu.backend == "RPC" and gpu.free_bytes == gpu.total_bytes
        pools.append((room / 2 if is_ram else room - GPU_MARGIN, share))
    fits = min((int(room / (per_token * share)) for room, share in pools if per_token * share), default=trained)
    return min(trained, max(SHORTEST_USEFUL_CONTEXT, fits // 256 * 256))
