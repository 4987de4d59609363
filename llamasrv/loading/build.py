"""Carries out a `LoadPlan`, and plans again for less memory if a GPU then runs out."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from typing import TypeVar, cast

from llamasrv import native
from llamasrv._disk_store import DiskStore, model_folder
from llamasrv._options import only
from llamasrv.engine.diffusion import DiffusionStepper, Schedule
from llamasrv.engine.step import Stepper
from llamasrv.errors import LibraryError, ModelError
from llamasrv.loading.drafters import load_speculation
from llamasrv.loading.files import ModelFiles, find
from llamasrv.loading.memory import MIB, Machine
from llamasrv.loading.options import LoadOptions
from llamasrv.loading.plan import LoadPlan, plan
from llamasrv.native.context import ComputeOptions
from llamasrv.native.devices.dry_run import output_rows
from llamasrv.native.header import ModelKind
from llamasrv.native.kernels.weight_copies import WeightCopies
from llamasrv.native.model import model_options
from llamasrv.native.projector import Projector
from llamasrv.native.speculative.contexts import TargetContext
from llamasrv.native.speculative.heads import ModelWithMtp

T = TypeVar("T")

logger = logging.getLogger("llamasrv.engine")

# Each attempt at a load counts on this share of the memory that the GPUs report as free.
USABLE_SHARES = (1.0, 0.8, 0.6, 0.4, 0.2)
_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory", re.IGNORECASE)


def within_memory(files: ModelFiles, options: LoadOptions, build: Callable[[LoadPlan], T]) -> T:
    """Call `build` with a plan, and with smaller ones for as long as a device runs out of memory."""
    failed, message = None, ""
    for usable in USABLE_SHARES:
        chosen = plan(files, options, Machine.detect(options, usable))
        if failed and _on_devices(chosen) >= _on_devices(failed):
            continue
        if failed:
            logger.warning("A device ran out of memory with %s. Trying %s.", _describe(failed), _describe(chosen))
        try:
            return build(chosen)
        except ModelError as error:
            if not _OUT_OF_MEMORY.search(str(error)) or not _on_devices(chosen):
                raise
            # Only the message is kept, since the error's traceback would keep the failed load's memory alive.
            failed, message = chosen, str(error)
    raise ModelError(message)


def find_generator(name: str | os.PathLike[str], options: LoadOptions) -> ModelFiles:
    """As `files.find`, but refuse a model that does not generate."""
    if (files := find(name, options)).kind is ModelKind.EMBEDDER:
        described = f"{name} ({files.header.architecture})"
        raise ModelError(f"{described} makes embeddings or ranks texts, and generates none. Use Embedder for it.")
    return files


def plan_alone(name: str | os.PathLike[str], options: LoadOptions) -> LoadPlan:
    """Return the plan for a generating model with no drafter and no projector, as the profiler measures it."""
    alone: LoadOptions = {**options, "draft": "none", "mmproj": "none"}
    return plan(find_generator(name, alone), alone, Machine.detect(alone))


def load_model(chosen: LoadPlan) -> native.Model:
    """Load the weights."""
    kind = ModelWithMtp if chosen.files.has_mtp else native.Model
    return kind(chosen.files.header.path, **model_options(chosen.options))


def load_projector(chosen: LoadPlan, model: native.Model) -> Projector | None:
    """Load the model's multimodal projector, if it has one for images."""
    if not (path := chosen.files.projector):
        return None
    options = chosen.options
    projector = Projector(
        model,
        path,
        n_threads=cast(int, options["n_threads"]),
        flash_attn=options["flash_attn"],
        own_kernels=options["own_kernels"],
    )
    if projector.supports_vision:
        return projector
    projector.close()
    if options["mmproj"]:
        raise ModelError(f"{path} is a projector for sound, and llamasrv takes only images. Leave it out.")
    return None


def create_stepper(chosen: LoadPlan, model: native.Model, stream_interval: float) -> Stepper | DiffusionStepper:
    """Create the context, the drafters and the stepper that runs them. `stream_interval` is in seconds."""
    options, layout = chosen.options, chosen.layout
    compute = only(ComputeOptions, options)
    if chosen.files.kind is ModelKind.DIFFUSION:
        block_size, steps = cast(tuple[int, int], (options["diffusion_block_size"], options["diffusion_steps"]))
        schedule = Schedule(block_size, steps, options["diffusion_threshold"])
        context = model.context(**compute, n_seq=1, n_outputs=block_size)
        return DiffusionStepper(context, cast(int, options["n_parallel"]), schedule)
    n_seq, copies = layout.n_parallel + layout.spare_sequences, _weight_copies(chosen, model)
    has_spare, n_outputs = bool(layout.spare_sequences), output_rows(n_seq)
    context = TargetContext(model, layout.max_rollback, copies, has_spare, **compute, n_seq=n_seq, n_outputs=n_outputs)
    store = DiskStore(model_folder(model.path), cast(int, options["cache_disk"]) * MIB) if has_spare else None
    cache_bytes = cast(int, options["cache_ram"]) * MIB
    return Stepper(context, load_speculation(chosen, context), store, cache_bytes=cache_bytes, interval=stream_interval)


def _weight_copies(chosen: LoadPlan, model: native.Model) -> WeightCopies | None:
    max_bytes = {gpu.address: size for gpu in model.gpus if (size := chosen.copy_bytes.get(gpu.device))}
    try:
        return WeightCopies(model, max_bytes) if max_bytes else None
    except (LibraryError, OSError) as error:
        logger.warning("No BF16 copies are made, so long prompts may be slower. %s", error)
        return None


def _on_devices(chosen: LoadPlan) -> int:
    """Return the bytes that loading allocates on devices. Copies come later, and stop where memory ends."""
    planned = sum(use.n_bytes for use in chosen.uses if use.place not in ("RAM", "disk"))
    return planned - sum(chosen.copy_bytes.values())


def _describe(chosen: LoadPlan) -> str:
    return ", ".join(f"{name}={value}" for name, value in list(chosen.layout._asdict().items())[:5])
