"""What llamasrv's other layers need of the native owners beyond their public API.

Every member of those classes without an underscore is promised to users for good. These functions are not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from llamasrv.errors import LlamasrvError
from llamasrv.native import raw
from llamasrv.native.batch import Batch
from llamasrv.native.context import Context
from llamasrv.native.devices import attention, machine
from llamasrv.native.devices.machine import Gpu
from llamasrv.native.devices.placement import Placement
from llamasrv.native.kernels.dispatcher import Dispatcher
from llamasrv.native.runtime.handles import Owner
from llamasrv.native.slot import Slot
from llamasrv.native.vocab import Vocab
from llamasrv.native.weights import Weights


def gpus(model: Weights) -> Sequence[Gpu]:
    """Return the GPUs and RPC workers that hold some of the model."""
    return model._gpus


def gpu_memory(model: Weights) -> dict[str, tuple[int, int]]:
    """Return the bytes in use and in all on each of the model's local GPUs, by any process. Any thread may call it."""
    now = (machine.gpu(gpu.address) for gpu in model._gpus if gpu.backend != "RPC")
    return {gpu.device: (gpu.total_bytes - gpu.free_bytes, gpu.total_bytes) for gpu in now}


def is_wholly_on_gpus(model: Weights) -> bool:
    """Return whether no layer runs on a CPU or an RPC worker, so that a forward pass leaves the host free."""
    return model._placement.is_wholly_on_gpus(model.n_layer)


def has_per_sequence_attention(model: Weights, flash_attn: bool | None) -> bool:
    """Return whether attention can keep to each sequence's own cells on all of the model's devices, as a CPU's can."""
    return flash_attn is not False and all(map(attention.has_per_sequence_attention, model._gpus))


def placement(model: Weights) -> Placement:
    """Return the devices and rules that the model was loaded with."""
    return model._placement


def bytes_by_type(model: Weights) -> Mapping[int, int]:
    """Return the size of the weights of each ggml type. It is empty where llamasrv's kernels cannot run."""
    return model._bytes_by_type


def is_encoder(model: Weights) -> bool:
    """Return whether the model's attention is bidirectional, so that it cannot generate."""
    return model._is_encoder


def is_diffusion(model: Weights) -> bool:
    return raw.llama_model_is_diffusion(model._handle)


def on_worker_loss(model: Weights, callback: Callable[[LlamasrvError], None]) -> None:
    """Have `callback` end the waits on the model if one of its RPC workers is lost."""
    model._on_loss = callback


def close_with(parent: Owner, child: Owner) -> None:
    """Make closing `parent` close `child` too."""
    parent._children.add(child)


def check_open(owner: Owner, holder: object) -> None:
    """Raise a `ClosedError` that names `holder` if `owner` is closed, or belongs to the parent process."""
    owner._check_open(holder)


def why_closed(owner: Owner) -> str | None:
    """Return the reason if `owner` was closed by a fault, such as the loss of an RPC worker."""
    return owner._why_closed


def launch(context: Context, batch: Batch) -> None:
    """Start `context.decode(batch)`. Call `synchronize` before reading its logits."""
    context._launch(batch)


def synchronize(context: Context) -> None:
    context._synchronize()


def has_own_matmul(context: Context) -> bool:
    """Return whether llamasrv's kernels multiply most of the weights."""
    return context._has_own_matmul


def dispatcher(context: Context) -> Dispatcher | None:
    """Return what hands the context's graph nodes to llamasrv's kernels, if they are in use."""
    return context._dispatcher


def tokens_view(slot: Slot) -> Sequence[int]:
    """Return `slot.tokens` without copying them."""
    return slot._tokens


class InfillTokens(NamedTuple):
    """The markers of a fill-in-the-middle prompt. Those that a vocabulary lacks are None."""

    prefix: int | None
    suffix: int | None
    middle: int | None
    repository: int | None
    file: int | None


def infill_tokens(vocab: Vocab) -> InfillTokens:
    tokens = (getattr(raw, f"llama_vocab_fim_{name}")(vocab._handle) for name in ("pre", "suf", "mid", "rep", "sep"))
    return InfillTokens(*(None if token == raw.LLAMA_TOKEN_NULL else token for token in tokens))


def all_pieces(vocab: Vocab) -> list[bytes]:
    """Return the bytes of every token."""
    return vocab._all_pieces()


def build_tables(vocab: Vocab) -> None:
    """Scan the vocabulary for its special tokens now, which would otherwise delay the first request."""
    _cached = vocab.eog, vocab._hidden
