"""Reads the `draft` option."""

from __future__ import annotations

from llamasrv import native
from llamasrv.api.options import LLMOptions
from llamasrv.engine.drafts import Drafter, LookupDrafter, ModelDrafter, PredictionDrafter, Speculation
from llamasrv.errors import ModelError, RequestError
from llamasrv.models import memory, resolve
from llamasrv.models.early_exit import first_layers

# A draft model runs its jobs one by one, which stops paying long before this many.
DRAFT_SEQUENCES = 4


def load_speculation(context: native.Context, options: LLMOptions) -> Speculation | None:
    names = [name.strip() for name in options["draft"].split(",")]
    if [name.lower() for name in names] == ["none"]:
        return None
    model = context.model
    drafters = [PredictionDrafter(model.vocab.eog), *(_drafter(name, context) for name in dict.fromkeys(names))]
    return Speculation(drafters, is_recurrent=model.is_recurrent)


def _drafter(name: str, context: native.Context) -> Drafter:
    target, (kind, _, layers) = context.model, name.lower().partition(":")
    if kind == "ngram" and not layers:
        return LookupDrafter(target.vocab.eog)
    advice = "draft takes ngram, a model or layers:N, joined by commas; or none alone."
    if kind in ("", "none") or (kind == "layers" and not layers.isdecimal()):
        raise RequestError(f"Cannot draft from {name!r}: {advice}", "draft")
    try:
        path = first_layers(target, int(layers)) if kind == "layers" else resolve(name)
        local = target._placement.local_names()
        n_gpu_layers = memory.layers_that_fit(path, context.n_ctx, {"device": local})
        model = native.Model(path, n_gpu_layers=n_gpu_layers, device=local)
    except ModelError as error:
        raise ModelError(f"Cannot draft from {name!r}: {error} ({advice})") from None
    target._children.add(model)  # So that closing the one closes both.
    if model.is_recurrent or model._is_encoder:
        raise ModelError(f"Cannot draft from {name!r}: a draft model must generate text and be able to rewind.")
    n_ctx = min(context.n_ctx, memory.fitted_context(model, None, "f16", "f16", n_gpu_layers))
    n_seq, own_kernels = min(DRAFT_SEQUENCES, n_ctx), context.options["own_kernels"]
    small = model.context(n_ctx=n_ctx, n_seq=n_seq, n_outputs=1, n_threads=context.n_threads, own_kernels=own_kernels)
    return ModelDrafter(small, target.vocab)
