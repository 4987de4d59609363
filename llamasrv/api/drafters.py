"""Loads the drafters that run a model: a draft model, a head in a file of its own, or the target's MTP layers."""

from __future__ import annotations

from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from llamasrv import native
from llamasrv._options import only
from llamasrv.engine.spec.proposers import heads as proposers
from llamasrv.engine.spec.proposers.draft_model import DraftModelProposer
from llamasrv.engine.spec.proposers.model import ModelProposer
from llamasrv.engine.spec.proposers.vocab_mapping import same_tokens
from llamasrv.errors import ModelError
from llamasrv.models import memory
from llamasrv.models.downloaded import Downloaded, downloaded_models
from llamasrv.native.devices import machine
from llamasrv.native.memory import MemoryKind, SequenceMemory
from llamasrv.native.model import model_options
from llamasrv.native.rope import RopeOptions
from llamasrv.native.runtime import abort_guard
from llamasrv.native.speculative import heads
from llamasrv.native.speculative.contexts import DraftContext
from llamasrv.native.speculative.heads import HeadKind, HiddenStates, ModelWithMtp
from llamasrv.native.weights import Weights

# A draft model is chosen unasked only if the target is this many times as large, and at least this large.
# Below that size a draft model's pass is mostly overhead.
MIN_SIZE_RATIO = 6
MIN_TARGET_BYTES = 512 * memory.MIB
# The KV cache of such a draft model, which nobody has planned memory for.
MAX_PAIRED_CONTEXT = 8192
# Reading each one's vocabulary delays the start.
MAX_PAIRING_CANDIDATES = 8
# A batch of drafts has at most this many rows of logits.
N_OUTPUTS = 64


def load(name: str, path: Path, target: native.Context, max_context: int | None = None) -> ModelProposer[Any]:
    """Load the draft model or the head in `path`."""
    local = target.model.placement.local_names()
    n_gpu_layers = _layers_that_fit(path, local)
    settings = {"own_kernels": target.options["own_kernels"], "n_gpu_layers": n_gpu_layers, "device": local}
    model = ModelWithMtp(path, **model_options(settings))
    target.model.close_with(model)
    try:
        if kind := heads.head_kind(model):
            return _head(name, model, kind, target)
        if not MemoryKind.of(model).can_roll_back_a_batch or model.is_encoder or model.is_diffusion:
            raise ModelError("a draft model must generate text and be able to rewind.")
        fitted = memory.fitted_context(model, {"n_parallel": target.n_seq, "n_gpu_layers": n_gpu_layers})
        context = _context(model, target, min(fitted, max_context or fitted), is_mtp=False)
        return DraftModelProposer(name, context, SequenceMemory(target))
    except BaseException:
        model.close()
        raise


def load_mtp(target: native.Context) -> ModelProposer[Any]:
    """Load the target's own MTP layers."""
    if not heads.has_mtp(target.model):
        raise ModelError(f"{target.model.path.name} has no MTP layers that llama.cpp can run.")
    return _head("mtp", target.model, HeadKind.MTP, target)


def load_paired(target: native.Context) -> ModelProposer[Any] | None:
    """Load the smallest downloaded model of the target's vocabulary, if there is one small enough to pay."""
    model = target.model
    if model.n_bytes < MIN_TARGET_BYTES:
        return None
    # Weights that are mapped count as available, although they must stay resident.
    max_bytes = min(model.n_bytes / MIN_SIZE_RATIO, (machine.available_memory() - model.n_bytes) / 4)
    with suppress(OSError):
        small = sorted((other for other in downloaded_models() if other.n_bytes <= max_bytes), key=lambda m: m.n_bytes)
        for other in small[:MAX_PAIRING_CANDIDATES]:
            if _can_pair(model, other):
                return load(other.name, other.path, target, MAX_PAIRED_CONTEXT)
    return None


def _can_pair(target: Weights, other: Downloaded) -> bool:
    try:
        with native.Model(other.path, vocab_only=True, device=["none"]) as header:
            is_alike = bool(header.chat_template) == bool(target.chat_template) and not header.is_recurrent
            is_whole = header.architecture not in heads.HEAD_ARCHITECTURES and not header.is_encoder
            if not (is_alike and is_whole and same_tokens(target.vocab, header.vocab)):
                return False
    except ModelError:
        return False
    # On the CPU it would hold up a target that is on a GPU.
    return not target.gpus or _layers_that_fit(other.path, target.placement.local_names()) == -1


def _layers_that_fit(path: Path, devices: list[str]) -> int:
    try:
        return memory.layers_that_fit(path, None, {"device": devices})
    except ModelError:
        # A head's cache cannot be sized without its target. It is small, and goes where the target's weights are.
        with native.Model(path, vocab_only=True, device=["none"]) as header:
            if header.architecture in (*heads.HEAD_ARCHITECTURES, *heads.MTP_ARCHITECTURES):
                return -1
        raise


def _context(model: Weights, target: native.Context, n_ctx: int, *, is_mtp: bool) -> DraftContext:
    """Create a context with the target's sequences and as much of `n_ctx` as memory allows."""
    n_ctx = max(target.n_seq, min(n_ctx, target.n_ctx))
    settings: Any = {name: target.options.get(name) for name in ("n_batch", "flash_attn", "own_kernels")}
    settings |= {"n_seq": target.n_seq, "n_outputs": N_OUTPUTS, "n_threads": target.n_threads}
    if is_mtp:  # Its layers were trained with the target's positions.
        settings |= only(RopeOptions, target.options)
    while True:
        try:
            return DraftContext(model, target, is_mtp=is_mtp, n_ctx=n_ctx, **settings)
        except ModelError:
            if (n_ctx := n_ctx // 2) < memory.MIN_USEFUL_CONTEXT:
                raise


def _head(name: str, model: Weights, kind: HeadKind, target: native.Context) -> ModelProposer[Any]:
    if model.vocab.size != target.model.vocab.size:
        raise ModelError(f"this {kind.value} head is for another model: its vocabulary differs.")
    states = HiddenStates(target, model, kind)
    # llama.cpp asserts that the two fit together, so they first run where that is caught.
    start = partial(_start_head, name, model, kind, target, states)
    return abort_guard.run(model.path, start, ("head of", target.model.path), Future())


def _start_head(
    name: str, model: Weights, kind: HeadKind, target: native.Context, states: HiddenStates
) -> proposers.HeadProposer:
    context = _context(model, target, target.n_ctx, is_mtp=kind is HeadKind.MTP)
    classes: dict[HeadKind, type[proposers.HeadProposer]] = {
        HeadKind.MTP: proposers.SharedCacheMtpProposer if context.shares_cache else proposers.MtpProposer,
        HeadKind.EAGLE3: proposers.Eagle3Proposer,
        HeadKind.DFLASH: proposers.DFlashProposer,
    }
    proposer = classes[kind](name, context, SequenceMemory(target), states)
    states.enable()
    try:
        with target.slot() as slot:
            slot.eval([0], copy=False)
            proposer.probe(slot.seq)
    except BaseException:
        states.enable(False)
        raise
    return proposer
