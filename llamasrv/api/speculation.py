"""Sets up speculative decoding from the `draft` option."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from llamasrv import native
from llamasrv._options import split_commas
from llamasrv.api import drafters
from llamasrv.api.options import LLMOptions
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.proposers.base import Proposer
from llamasrv.engine.spec.proposers.model import ModelProposer
from llamasrv.engine.spec.proposers.ngram import NgramProposer
from llamasrv.engine.spec.proposers.prediction import PredictionProposer
from llamasrv.engine.spec.proposers.recycling import RecyclingProposer
from llamasrv.errors import LlamasrvError, ModelError, RequestError
from llamasrv.models import resolve
from llamasrv.models.early_exit import first_layers
from llamasrv.native.speculative import heads

logger = logging.getLogger("llamasrv.engine")

DRAFT_KEYWORDS = ("auto", "ngram", "recycle", "mtp", "layers", "none")
_ADVICE = "draft takes auto, ngram, recycle, mtp, a drafter or layers:N, joined by commas; or none alone."


def wants_mtp(options: LLMOptions) -> bool:
    """Return whether the model's MTP layers should be loaded, if it has any."""
    names = set(map(str.lower, split_commas(options["draft"])))
    return "mtp" in names or ("auto" in names and names <= {"auto", "ngram", "recycle"})


def load_speculation(context: native.Context, options: LLMOptions) -> SpeculationController | None:
    """Return a controller with the proposers that `options` name; None for `none`. Replaces `auto` by its choice."""
    names = list(
        dict.fromkeys(
            name.lower() if name.lower() in DRAFT_KEYWORDS else name for name in split_commas(options["draft"])
        )
    )
    if names == ["none"]:
        return None
    proposers = [_proposer(name, context) for name in names if name != "auto"]
    if "auto" in names:
        proposers = _with_automatic(proposers, context)
        options["draft"] = ",".join(proposer.name for proposer in proposers)
    return SpeculationController([PredictionProposer(context.model.vocab.eog), *proposers])


def _with_automatic(given: list[Proposer], context: native.Context) -> list[Proposer]:
    """Add the free proposers, and the model's own MTP layers or else a draft model, unless another was given."""
    named = [proposer.name for proposer in given]
    loaders: list[Callable[[], Proposer | None]] = [
        partial(_proposer, name, context) for name in ("ngram", "recycle") if name not in named
    ]
    if not any(isinstance(proposer, ModelProposer) for proposer in given):
        has_mtp = heads.has_mtp(context.model)
        loaders.append(partial(drafters.load_mtp if has_mtp else drafters.load_paired, context))
    added = []
    for load in loaders:
        try:
            added.append(load())
        except LlamasrvError as error:
            logger.warning("Speculative decoding does without one of its drafters. %s", error)
    return sorted(filter(None, [*added, *given]), key=lambda proposer: isinstance(proposer, ModelProposer))


def _proposer(name: str, context: native.Context) -> Proposer:
    target, (kind, _, layers) = context.model, name.lower().partition(":")
    if name == "ngram":
        return NgramProposer(target.vocab.eog)
    if name == "recycle":
        return RecyclingProposer(context)
    if kind in ("", "none") or (kind == "layers" and not layers.isdecimal()):
        raise RequestError(f"Cannot draft from {name!r}: {_ADVICE}", "draft")
    try:
        if name == "mtp":
            return drafters.load_mtp(context)
        return drafters.load(name, first_layers(target, int(layers)) if kind == "layers" else resolve(name), context)
    except ModelError as error:
        raise ModelError(f"Cannot draft from {name!r}: {error} ({_ADVICE})") from None
