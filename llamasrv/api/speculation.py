"""Sets up speculative decoding from the `draft` option."""

from __future__ import annotations

from llamasrv import native
from llamasrv.api.options import LLMOptions
from llamasrv.engine.spec import DraftModelProposer, NgramProposer, PredictionProposer, Proposer, SpeculationController
from llamasrv.errors import ModelError, RequestError
from llamasrv.models import memory, resolve
from llamasrv.models.early_exit import first_layers
from llamasrv.native import internals
from llamasrv.native.memory import MemoryKind
from llamasrv.native.model import model_options

# A draft model runs its sequences one by one, which stops paying long before this many.
MAX_DRAFT_SEQUENCES = 4


def load_speculation(context: native.Context, options: LLMOptions) -> SpeculationController | None:
    """Return a controller with the proposers that `options` name, loading any draft models; None for `none`."""
    names = [name.strip() for name in options["draft"].split(",")]
    if [name.lower() for name in names] == ["none"]:
        return None
    model = context.model
    drafters = [_proposer(name, context, options["max_model_len"] or context.n_ctx) for name in dict.fromkeys(names)]
    proposers = [PredictionProposer(model.vocab.eog), *drafters]
    return SpeculationController(proposers, MemoryKind.of(model))


def _proposer(name: str, context: native.Context, max_length: int) -> Proposer:
    target, (kind, _, layers) = context.model, name.lower().partition(":")
    if kind == "ngram" and not layers:
        return NgramProposer(target.vocab.eog)
    advice = "draft takes ngram, a model or layers:N, joined by commas; or none alone."
    if kind in ("", "none") or (kind == "layers" and not layers.isdecimal()):
        raise RequestError(f"Cannot draft from {name!r}: {advice}", "draft")
    own_kernels = context.options["own_kernels"]
    sizing = {"n_parallel": MAX_DRAFT_SEQUENCES}
    try:
        path = first_layers(target, int(layers)) if kind == "layers" else resolve(name)
        local = internals.placement(target).local_names()
        n_gpu_layers = memory.layers_that_fit(path, max_length, sizing | {"device": local})
        options = model_options({"own_kernels": own_kernels, "n_gpu_layers": n_gpu_layers, "device": local})
        model = native.Model(path, **options)
    except ModelError as error:
        raise ModelError(f"Cannot draft from {name!r}: {error} ({advice})") from None
    internals.close_with(target, model)
    if not MemoryKind.of(model).can_roll_back_a_batch or internals.is_encoder(model):
        raise ModelError(f"Cannot draft from {name!r}: a draft model must generate text and be able to rewind.")
    n_ctx = min(max_length, memory.fitted_context(model, sizing | {"n_gpu_layers": n_gpu_layers}))
    n_seq = min(MAX_DRAFT_SEQUENCES, n_ctx)
    draft_context = model.context(
        n_ctx=n_ctx, n_seq=n_seq, n_outputs=1, n_threads=context.n_threads, own_kernels=own_kernels
    )
    return DraftModelProposer(draft_context, target.vocab)
