"""How much of a model goes on the GPU, and how long a context fits beside it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from llamasrv import native
from llamasrv.errors import ModelError
from llamasrv.native import machine
from llamasrv.native.model import file_bytes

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


def layers_that_fit(path: Path, n_ctx: int | None) -> int:
    """The value of `n_gpu_layers` that leaves room for a useful context; -1 if all of the model fits."""
    gpus = machine.gpus()
    _check_weights(path, machine.available_memory() + sum(gpu.free_bytes for gpu in gpus))
    if not gpus:
        return 0
    with native.Model(path, vocab_only=True) as header:
        metadata = header.metadata
    needed = file_bytes(path) + kv_bytes_per_token(metadata) * (n_ctx or 2 * SHORTEST_USEFUL_CONTEXT)
    free = max(0, sum(gpu.free_bytes - GPU_MARGIN for gpu in gpus))
    return -1 if needed <= free else _number(metadata, "block_count") * free // needed


def fitted_context(model: native.Model, asked: int | None, type_k: str, type_v: str, n_gpu_layers: int) -> int:
    """The trained length, or as much of it as memory allows. A length that was asked for is only checked."""
    per_token = kv_bytes_per_token(model.metadata, type_k, type_v)
    trained = model.n_ctx_train or SHORTEST_USEFUL_CONTEXT
    gpus = machine.gpus() if n_gpu_layers else []
    share_on_gpu = 0 if not gpus else 1 if n_gpu_layers < 0 else min(1, n_gpu_layers / model.n_layer)
    # Mapped weights count as available although they must stay resident.
    ram = machine.available_memory() - model.n_bytes * (1 - share_on_gpu)
    if asked:
        is_exact = not (gpus or model.n_swa or model.is_recurrent)
        if is_exact and asked * per_token > machine.available_memory():
            raise ModelError(
                f"A context of {asked} tokens needs {asked * per_token / GIB:.1f} GiB, but only "
                f"{machine.available_memory() / GIB:.1f} GiB of memory is available. Lower n_ctx, "
                "or quantize the cache with type_k and type_v."
            )
        return asked
    # The cache is written, and so resident, from the start: leave half of the memory to other programs.
    pools = [(ram / 2, 1 - share_on_gpu), (sum(gpu.free_bytes - GPU_MARGIN for gpu in gpus), share_on_gpu)]
    fits = min((int(room / (per_token * share)) for room, share in pools if per_token * share), default=trained)
    return min(trained, max(SHORTEST_USEFUL_CONTEXT, fits // 256 * 256))
