"""Divides memory among several models, and accounts for what each holds. Sizes come from `models.memory`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasrv._options import split_commas
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError
from llamasrv.models import memory, resolve, sequence_memory
from llamasrv.models.memory import Header, MemorySize, ModelEstimate
from llamasrv.models.names import local_path
from llamasrv.models.projectors import find_projector
from llamasrv.native.context import DEFAULT_CONTEXT
from llamasrv.server.registry.specs import ModelSpec, read_header

# A model gets this context length even beyond its share: a short context fails requests, and a reload does not.
PREFERRED_MIN_CONTEXT = 8192
# These may be given for every model, but do not reach an embedding model's context.
GENERATOR_CACHE_OPTIONS = ("n_parallel", "max_rollback", "n_batch", "flash_attn", "type_k", "type_v")


@dataclass(frozen=True)
class LoadPlan:
    """How a model will be loaded, and the memory that it will then take."""

    need: MemorySize
    embeds: bool
    fitted: LLMOptions
    """Replaces the defaults that assume a model has the machine to itself."""


class Budget:
    """The memory that `n_models` models share.

    It does its own accounting besides asking the system, which counts memory-mapped weights and unfilled caches as
    free.
    """

    def __init__(self, n_models: int) -> None:
        self._n_models = n_models
        self._total = memory.free_memory()

    def shortfall(self, need: MemorySize, held: Sequence[MemorySize], free: MemorySize) -> MemorySize:
        """Return how much memory is missing for `need`, while other models have `held` and the system has `free`."""
        self._total = MemorySize(*map(max, self._total, free))
        ram = min(free.ram, self._total.ram - sum(part.ram for part in held))
        gpu = min(free.gpu, self._total.gpu - sum(part.gpu for part in held))
        return MemorySize(max(0, need.ram - max(0, ram)), max(0, need.gpu - max(0, gpu)))

    def plan(self, model: ModelSpec) -> LoadPlan:
        """Fit the model's defaults to its share of memory. Downloads or converts the model if need be."""
        settings, path = model.settings, resolve(model.settings["model"])
        header = read_header(path, model)
        embeds = header.embeds or bool(settings["pooling"])
        fitted, files = (_as_embedder(model, header), [path]) if embeds else self._as_generator(model, path)
        cache_ram = fitted["cache_ram"] or 0
        if settings["rpc"]:  # Other machines hold the rest, and the model fits itself to them.
            return LoadPlan(MemorySize(memory.host_bytes(cache_ram)), embeds, fitted)
        options = {name: value for name, value in settings.items() if not embeds or name not in GENERATOR_CACHE_OPTIONS}
        estimate = ModelEstimate(header, files, options, self._total.gpu)
        max_bytes = sequence_memory.budget(self._share, estimate.weight_bytes, estimate.gpu_fraction)
        if not embeds and (sequences := sequence_memory.fitted(header.file, options, max_bytes)):
            fitted["n_parallel"], fitted["max_rollback"] = sequences
            estimate = ModelEstimate(header, files, options | sequences._asdict(), self._total.gpu)
        if header.is_diffusion:  # Its context is its batch, and has a default of its own.
            return LoadPlan(estimate.size(0, 0), embeds, fitted)
        limit = 0 if embeds else settings["max_model_len"] or 0
        n_ctx = fitted["n_ctx"] or max(limit, min(estimate.max_context, self._context_share(estimate)))
        fitted["n_ctx"] = n_ctx
        # The load would refuse these too, but only after every other model had been unloaded for it.
        if settings["n_gpu_layers"] is None:
            self._refuse_if_over_total(estimate.weight_bytes, "weights take", "Choose a smaller model")
        self._refuse_if_over_total(estimate.cache.at(n_ctx), "context takes", "Lower n_ctx")
        return LoadPlan(estimate.size(n_ctx, cache_ram), embeds, fitted)

    def _as_generator(self, model: ModelSpec, path: Path) -> tuple[LLMOptions, list[Path]]:
        """Return a generating model's fitted options and its files, except adapters and draft models from the Hub."""
        settings = model.settings
        fitted = LLMOptions(n_ctx=settings["n_ctx"], cache_ram=settings["cache_ram"])
        if fitted["cache_ram"] is None:
            fitted["cache_ram"] = memory.default_cache_ram(self._total.ram) // self._n_models
        projector = find_projector(settings["model"], path, settings["mmproj"])
        if not projector and "image_hosts" not in model.own:
            fitted["image_hosts"] = []  # They were given for the vision models.
        others = map(local_path, [*model.adapter_files, *split_commas(settings["draft"])])
        return fitted, [file for file in (path, projector, *others) if file and file.is_file()]

    @property
    def _share(self) -> MemorySize:
        return MemorySize(self._total.ram / self._n_models, self._total.gpu / self._n_models)

    def _context_share(self, estimate: ModelEstimate) -> int:
        """Return the context length for an equal share of the total, so that the order of loads does not matter."""
        preferred = min(PREFERRED_MIN_CONTEXT, estimate.context_within(self._total))
        return max(estimate.context_within(self._share), preferred, memory.MIN_USEFUL_CONTEXT)

    def _refuse_if_over_total(self, size: float, what: str, advice: str) -> None:
        total = max(sum(self._total), sum(memory.free_memory()))
        if size > total:
            raise ModelError(
                f"Its {what} {size / memory.GIB:.1f} GiB, but even with no other model there are only "
                f"{total / memory.GIB:.1f} GiB of memory. {advice}."
            )


def _as_embedder(model: ModelSpec, header: Header) -> LLMOptions:
    """Return an embedding model's fitted options."""
    model.check_as_embedder()
    # A context length that is given for every model is meant for those that generate.
    n_ctx = model.settings["n_ctx"] or DEFAULT_CONTEXT
    return LLMOptions(n_ctx=n_ctx if "n_ctx" in model.own else min(n_ctx, header.n_ctx_train), cache_ram=0)
