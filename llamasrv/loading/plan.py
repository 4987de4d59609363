"""`plan` decides how a model is loaded, for every command and class that loads one. It allocates nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, cast

from llamasrv.errors import RequestError
from llamasrv.loading import diffusion
from llamasrv.loading.files import ModelFiles
from llamasrv.loading.fitting import MIN_SEQUENCES, Fitter
from llamasrv.loading.memory import MIB, WORKING_BYTES, Layout, Machine, MemorySize, totals
from llamasrv.loading.options import LoadOptions
from llamasrv.native.context import DEFAULT_CONTEXT
from llamasrv.native.header import ModelKind

MAX_DEFAULT_CACHE_MIB = 4096
# The inputs that an embedding model computes in one forward pass.
EMBEDDER_SEQUENCES = 64
# A draft model that nobody asked for must leave this share of the context, and take at most this one of free RAM.
MIN_PAIRED_CONTEXT_SHARE, MAX_PAIRED_RAM_SHARE = 0.75, 0.25
_EXPLAINED = (
    "n_gpu_layers", "n_cpu_moe", "n_ctx", "n_batch", "n_parallel", "max_rollback", "cache_ram", "bf16_copies", "mmap",
    "draft",
)  # fmt: skip


class Use(NamedTuple):
    """Memory that one part takes in one place: a device, `RAM` or `disk`."""

    what: str
    place: str
    n_bytes: int


@dataclass(frozen=True)
class LoadPlan:
    """What goes where, and why."""

    files: ModelFiles
    options: LoadOptions
    """Those given, with all that depends on the machine filled in. They are read-only."""
    layout: Layout
    uses: tuple[Use, ...]
    need: MemorySize
    """All that it takes on this machine. A GPU that shares the RAM counts as RAM."""
    fits: str
    """Where it runs: `GPU`, `GPU and RAM` or `RAM`. It is `no` if even without a prefix cache it exceeds the RAM."""
    reasons: Mapping[str, str]
    """For each option that the plan chose, why."""
    copy_bytes: Mapping[str, int]
    """The most that BF16 copies of weights may take, by the name of each device."""

    @property
    def max_model_len(self) -> int:
        return self.options["max_model_len"] or self.layout.n_ctx

    def document(self) -> dict[str, Any]:
        """Return the plan as JSON's types."""
        options = [(name, self.options.get(name), self.reasons[name]) for name in _EXPLAINED if name in self.reasons]
        return {
            "options": [dict(zip(("name", "value", "reason"), row, strict=True)) for row in options],
            "memory": [{"what": use.what, "place": use.place, "bytes": use.n_bytes} for use in self.uses],
        }


def plan(files: ModelFiles, options: LoadOptions, machine: Machine, share: float = 1) -> LoadPlan:
    """Return the plan for a model that has `share` of the machine. Raises if it cannot load with these options."""
    alone = _plan(files, options, machine, share)
    if not (pairable := files.pairable) or not pairable.header:
        return alone
    if pairable.header.n_bytes > MAX_PAIRED_RAM_SHARE * (machine.ram - alone.need.ram):
        return alone
    paired = _plan(replace(files, drafters=(*files.drafters, pairable)), options, machine, share)
    # A draft model on the CPU would hold up a target that is on a GPU.
    is_free = paired.layout[:2] == alone.layout[:2] and paired.layout.drafts_on_gpu and paired.fits != "no"
    return paired if is_free and paired.max_model_len >= MIN_PAIRED_CONTEXT_SHARE * alone.max_model_len else alone


def _plan(files: ModelFiles, options: LoadOptions, machine: Machine, share: float) -> LoadPlan:
    fitter = Fitter(files, options, machine, share)
    if files.kind is ModelKind.GENERATOR:
        layout, chosen = _generator(fitter, files, options, share * min(machine.ram / 8 / MIB, MAX_DEFAULT_CACHE_MIB))
    else:
        layout, chosen = (_embedder if files.kind is ModelKind.EMBEDDER else _diffusion)(files, options)
        layout = fitter.place(layout, layout.n_ctx)
    copy_bytes = fitter.copy_bytes(layout) if files.kind is ModelKind.GENERATOR else {}
    chosen |= {"bf16_copies": math.ceil(sum(copy_bytes.values()) / MIB), "n_threads": machine.n_threads}
    chosen["cache_disk"] = (options["cache_disk"] or 0) * layout.spare_sequences
    chosen = {**layout._asdict(), **chosen, **({"mmap": False} if fitter.pins_weights(layout) else {})}
    filled = cast(LoadOptions, MappingProxyType({name: chosen.get(name, value) for name, value in options.items()}))
    defaults = dict.fromkeys(("n_batch", "n_parallel"), "the default")
    given = {name: "as given" for name in _EXPLAINED if options.get(name) not in (None, "auto")}
    devices, allocations = machine.placement.devices, fitter.estimator.allocations(layout)
    places = [*(gpu.device for gpu in devices), "RAM"]
    uses = [
        Use(one.what, place, round(size)) for one in allocations for place, size in zip(places, one.sizes, strict=True)
    ]
    uses += [Use("BF16 copies, at most", device, size) for device, size in copy_bytes.items()]
    prefix_cache = chosen["cache_ram"] * MIB
    uses += [Use("prefix cache, at most", "RAM", prefix_cache), Use("working memory", "RAM", WORKING_BYTES)]
    uses.append(Use("weights that are read as needed", "disk", fitter.estimator.lazy_bytes))
    *by_device, in_ram = totals(allocations)
    on_devices = list(zip(devices, by_device, strict=True))
    ram = in_ram + sum(size for device, size in on_devices if device.shares_ram) + WORKING_BYTES
    gpu = sum(size for device, size in on_devices if device.is_discrete) + sum(copy_bytes.values())
    is_whole = layout.is_wholly_offloaded(files.header.n_layer) and not machine.placement.keeps_tensors_on_cpu
    fits = "RAM" if not any(by_device) else "GPU" if is_whole else "GPU and RAM"
    return LoadPlan(
        files,
        filled,
        layout,
        tuple(use for use in uses if use.n_bytes),
        MemorySize(ram + prefix_cache, gpu),
        fits if ram <= machine.ram else "no",
        MappingProxyType(defaults | fitter.reasons | given),
        MappingProxyType(copy_bytes),
    )


def _generator(
    fitter: Fitter, files: ModelFiles, options: LoadOptions, default_cache_ram: float
) -> tuple[Layout, dict[str, Any]]:
    diffusion.check_unused(options, f"{files.header.path.name} ({files.header.architecture})")
    n_ctx, limit, cache_ram = options["n_ctx"], options["max_model_len"], options["cache_ram"]
    if n_ctx and limit and limit > n_ctx:
        raise RequestError(f"max_model_len exceeds n_ctx, {n_ctx}. Raise that, or leave it out.", "max_model_len")
    layout, most = fitter.causal_layout()
    fitter.reasons["cache_ram"] = f"an eighth of the RAM, up to {MAX_DEFAULT_CACHE_MIB} MiB"
    fitter.reasons["draft"] = "all that this model and the downloaded ones offer"
    return layout, {
        # A limit that equals n_ctx is left unset, so that it follows n_ctx if a caller copies and changes these.
        "max_model_len": most if most < layout.n_ctx else limit,
        "cache_ram": int(default_cache_ram) if cache_ram is None else cache_ram,
        "draft": ",".join(drafter.name for drafter in files.drafters) or "none",
    }


def _embedder(files: ModelFiles, options: LoadOptions) -> tuple[Layout, dict[str, Any]]:
    trained = files.header.n_ctx_train
    n_ctx = options["n_ctx"] or min(trained, DEFAULT_CONTEXT)
    # Past its trained length, a BERT would read beyond its table of positions.
    if n_ctx > trained:
        raise RequestError(f"n_ctx must be from 2 to {trained} for this model, not {n_ctx}.", "n_ctx")
    # llama.cpp cuts a recurrent model's batch into micro-batches of equal length, and would pool only the last of them.
    n_parallel = 1 if files.header.is_recurrent else min(EMBEDDER_SEQUENCES, n_ctx)
    return Layout(-1, 0, n_ctx, n_ctx, n_parallel), {"cache_ram": 0, "draft": "none", "max_model_len": None}


def _diffusion(files: ModelFiles, options: LoadOptions) -> tuple[Layout, dict[str, Any]]:
    n_ctx, chosen = diffusion.sizes(options, files.header.n_ctx_train)
    # A diffusion model's sequences take turns, so its context has room for one.
    chosen |= {"n_parallel": options["n_parallel"] or MIN_SEQUENCES, "cache_ram": 0, "draft": "none"}
    return Layout(-1, 0, n_ctx, n_ctx, 1), chosen | {"max_model_len": None}
