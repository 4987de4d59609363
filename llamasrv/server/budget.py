"""How several models share the memory: what each will take, and what is left for the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from llamasrv import native
from llamasrv.api import loading
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError
from llamasrv.models import memory, resolve
from llamasrv.models.names import local_path
from llamasrv.models.projectors import find_projector
from llamasrv.native import machine
from llamasrv.native._files import file_bytes
from llamasrv.native._options import split_commas
from llamasrv.native.context import DEFAULT_CONTEXT
from llamasrv.server.lineup import Listed
from llamasrv.server.settings import ModelEntry

# Compute buffers, logits and the vocabulary's tables. Also the least memory that idle models must leave free.
WORKING_BYTES = 256 * loading.MIB
# A model gets this much even beyond its share, as a context that is too short fails requests and a reload does not.
DECENT_CONTEXT = 8192


class Memory(NamedTuple):
    ram: float = 0
    gpu: float = 0


@dataclass(frozen=True)
class Header:
    metadata: dict[str, str]
    embeds: bool
    is_recurrent: bool

    @property
    def trained(self) -> int:
        return self.number("context_length") or memory.SHORTEST_USEFUL_CONTEXT

    def number(self, key: str) -> int:
        return memory._number(self.metadata, key)


@dataclass(frozen=True)
class Plan:
    need: Memory
    embeds: bool
    fitted: LLMOptions
    """In place of defaults that assume a model has the machine to itself."""


def read_header(path: Path) -> Header:
    return _header(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=256)
def _header(path: Path, _modified: int) -> Header:
    with native.Model(path, vocab_only=True) as model:
        refusal = loading._refusal(model, path.name)
        if refusal and not isinstance(refusal, loading.EmbeddingModelError):
            raise refusal
        return Header(model.metadata, bool(refusal), model.is_recurrent)


def free_memory() -> Memory:
    on_gpus = sum(max(0, gpu.free_bytes - memory.GPU_MARGIN) for gpu in machine.preferred(machine.gpus()))
    return Memory(machine.available_memory(), on_gpus)


class Budget:
    """Keeps books as well as looking, as the system counts mapped weights and caches that are yet to fill as free."""

    def __init__(self, sharers: int) -> None:
        self._sharers = sharers
        self._total = free_memory()

    def lack(self, need: Memory, held: Sequence[Memory], free: Memory) -> Memory:
        """What is missing of each kind of memory, if `need` is to join `held` while the system has `free`."""
        self._total = Memory(*map(max, self._total, free))
        ram = min(free.ram, self._total.ram - sum(part.ram for part in held))
        gpu = min(free.gpu, self._total.gpu - sum(part.gpu for part in held))
        return Memory(max(0, need.ram - max(0, ram)), max(0, need.gpu - max(0, gpu)))

    def plan(self, model: Listed) -> Plan:
        """Downloads or converts the model if need be."""
        settings, path = model.settings, resolve(model.settings["model"])
        header = read_header(path)
        embeds = header.embeds or bool(settings["pooling"])
        fitted, parts = (_as_embedder(model, header), [path]) if embeds else self._as_generator(model, path)
        own_memory = WORKING_BYTES + (fitted["cache_ram"] or 0) * loading.MIB
        if settings["rpc"]:  # Other machines hold the rest, and the model fits itself to them.
            return Plan(Memory(own_memory), embeds, fitted)
        weights = sum(map(file_bytes, parts))
        per_token = memory.kv_bytes_per_token(header.metadata, settings["type_k"], settings["type_v"])
        on_gpu = self._part_on_gpu(settings, header, weights)
        n_ctx = fitted["n_ctx"] = fitted["n_ctx"] or min(header.trained, self._context(weights, per_token, on_gpu == 1))
        is_exact = not (embeds or header.is_recurrent or header.number("attention.sliding_window"))
        self._refuse_hopeless(weights * (settings["n_gpu_layers"] is None), n_ctx * per_token * is_exact)
        size = weights + n_ctx * per_token
        return Plan(Memory(size * (1 - on_gpu) + own_memory, size * on_gpu), embeds, fitted)

    def _as_generator(self, model: Listed, path: Path) -> tuple[LLMOptions, list[Path]]:
        """Also the files that load with it, less adapters and drafts from the Hub."""
        settings = model.settings
        fitted = LLMOptions(n_ctx=settings["n_ctx"], cache_ram=settings["cache_ram"])
        if fitted["cache_ram"] is None:
            fitted["cache_ram"] = min(4096, int(self._total.ram) // 8 // loading.MIB) // self._sharers
        projector = find_projector(settings["model"], path, settings["mmproj"])
        if not projector and "image_hosts" not in model.own:
            fitted["image_hosts"] = []  # They were given for the models that see.
        others = map(local_path, [*model.adapter_files, *split_commas(settings["draft"])])
        return fitted, [file for file in (path, projector, *others) if file and file.is_file()]

    def _part_on_gpu(self, settings: ModelEntry, header: Header, weights: int) -> float:
        if not self._total.gpu or [name.lower() for name in settings["device"]] == ["none"]:
            return 0
        if (layers := settings["n_gpu_layers"]) is None:
            return min(1, self._total.gpu / weights)
        return 1 if layers < 0 else min(1, layers / (header.number("block_count") or 1))

    def _context(self, weights: int, per_token: int, is_on_gpu: bool) -> int:
        """From the model's share and not from what is free, so that it does not depend on the order of loads."""

        def tokens(sharers: int) -> int:
            # As for a model that is alone, half of the RAM stays with other programs.
            room = self._total.gpu / sharers - weights if is_on_gpu else (self._total.ram / sharers - weights) / 2
            return int(room / (per_token or 1)) // 256 * 256

        return max(tokens(self._sharers), min(DECENT_CONTEXT, tokens(1)), memory.SHORTEST_USEFUL_CONTEXT)

    def _refuse_hopeless(self, weights: int, context: int) -> None:
        """The load would refuse these too, but only after every other model had made way for it."""
        total = max(sum(self._total), sum(free_memory()))
        parts = (weights, "weights take", "Choose a smaller model"), (context, "context takes", "Lower n_ctx")
        for size, what, fix in parts:
            if size > total:
                raise ModelError(
                    f"Its {what} {size / memory.GIB:.1f} GiB, but even with no other model there are only "
                    f"{total / memory.GIB:.1f} GiB of memory. {fix}."
                )


def _as_embedder(model: Listed, header: Header) -> LLMOptions:
    model.check_as_embedder()
    # A context that is given for every model is meant for those that generate.
    n_ctx = model.settings["n_ctx"] or DEFAULT_CONTEXT
    return LLMOptions(n_ctx=n_ctx if "n_ctx" in model.own else min(n_ctx, header.trained), cache_ram=0)
