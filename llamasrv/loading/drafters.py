"""Loads the drafters of a plan: the free ones, a draft model, a head, or the target's MTP layers."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from functools import partial
from typing import Any

from llamasrv import native
from llamasrv._options import only
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.proposers import heads as proposers
from llamasrv.engine.spec.proposers.base import Proposer
from llamasrv.engine.spec.proposers.draft_model import DraftModelProposer
from llamasrv.engine.spec.proposers.model import ModelProposer
from llamasrv.engine.spec.proposers.ngram import NgramProposer
from llamasrv.engine.spec.proposers.prediction import PredictionProposer
from llamasrv.engine.spec.proposers.recycling import RecyclingProposer
from llamasrv.engine.spec.steady import SteadyController
from llamasrv.errors import LlamasrvError, ModelError
from llamasrv.loading.files import Drafter, naming_drafter
from llamasrv.loading.memory import drafter_context
from llamasrv.loading.plan import LoadPlan
from llamasrv.native.header import ModelKind
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.model import model_options
from llamasrv.native.rope import RopeOptions
from llamasrv.native.runtime import abort_guard
from llamasrv.native.speculative.contexts import DRAFT_OUTPUTS, DraftContext
from llamasrv.native.speculative.heads import HeadKind, HiddenStates, ModelWithMtp, head_kind
from llamasrv.native.weights import Weights

logger = logging.getLogger("llamasrv.engine")


def load_speculation(plan: LoadPlan, target: native.Context) -> SpeculationController | None:
    """Return a controller with the plan's drafters, after the proposer of predictions. None if it has no drafter."""
    loaded: list[Proposer] = [PredictionProposer(target.model.vocab.eog)]
    for drafter in plan.files.drafters:
        try:
            with naming_drafter(drafter.name):
                loaded.append(_load(drafter, plan, target))
        except LlamasrvError as error:
            if not drafter.is_automatic:
                raise
            logger.warning("Speculative decoding does without one of its drafters. %s", error)
    if not plan.files.drafters:
        return None
    model = target.model
    return SteadyController(loaded, model.n_ctx_train) if model.is_wholly_on_gpus else SpeculationController(loaded)


def _load(drafter: Drafter, plan: LoadPlan, target: native.Context) -> Proposer:
    if drafter.name == "ngram":
        return NgramProposer(target.model.vocab.eog)
    if drafter.name == "recycle":
        return RecyclingProposer(target)
    if not drafter.header:
        return _head(drafter.name, target.model, HeadKind.MTP, target)
    local = [gpu.device for gpu in target.model.gpus if gpu.backend != "RPC" and plan.layout.drafts_on_gpu]
    settings = {"own_kernels": target.options["own_kernels"], "n_gpu_layers": -1 if local else 0}
    is_head, contents = drafter.header.kind is ModelKind.HEAD, drafter.header.contents
    kind = ModelWithMtp if is_head and contents.has_mtp_weights else native.Model
    model = kind(drafter.header.path, **model_options({**settings, "device": local or ["none"]}))
    target.model.close_with(model)
    try:
        if is_head:
            return _head(drafter.name, model, head_kind(model), target)
        context = _context(model, target, drafter_context(drafter, target.n_ctx), is_mtp=False)
        shares_vocabulary = plan.files.header.contents.has_tokens_of(contents)
        return DraftModelProposer(drafter.name, context, SequenceMemory(target), shares_vocabulary)
    except BaseException:
        model.close()
        raise


def _context(model: Weights, target: native.Context, n_ctx: int, *, is_mtp: bool) -> DraftContext:
    """Create a context with the target's sequences."""
    settings: Any = {name: target.options.get(name) for name in ("n_batch", "flash_attn", "own_kernels")}
    settings |= {"n_seq": target.n_seq, "n_outputs": DRAFT_OUTPUTS, "n_threads": target.n_threads}
    if is_mtp:  # MTP layers were trained with the target's RoPE settings.
        settings |= only(RopeOptions, target.options)
    return DraftContext(model, target, is_mtp=is_mtp, n_ctx=max(target.n_seq, n_ctx), **settings)


def _head(name: str, model: Weights, kind: HeadKind, target: native.Context) -> ModelProposer[Any]:
    if model.vocab.size != target.model.vocab.size:
        raise ModelError(f"this {kind.value} head is for another model: its vocabulary differs.")
    states = HiddenStates(target, model, kind)
    # llama.cpp aborts if the head does not fit the target, so their first pass runs where an abort is caught.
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
