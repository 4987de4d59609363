"""Divides memory among several models, and accounts for what each holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from llamasrv._options import checked, only
from llamasrv.loading.files import find
from llamasrv.loading.memory import GPU_MARGIN, Machine, MemorySize
from llamasrv.loading.options import LoadOptions
from llamasrv.loading.plan import LoadPlan, plan
from llamasrv.native.devices import machine
from llamasrv.server.registry.specs import ModelSpec


class Budget:
    """The memory that several models share.

    It does its own accounting besides asking the system, which counts memory-mapped weights and unfilled caches as
    free.
    """

    def __init__(self) -> None:
        self._total = MemorySize()
        self._most_by_device: dict[str, int] = {}
        """The most that each GPU has had free, which is what it has with none of these models."""
        self.free()

    def free(self) -> MemorySize:
        """Return the memory that is free for models now."""
        gpus = machine.gpus()
        self._most_by_device = {
            gpu.device: max(gpu.free_bytes, self._most_by_device.get(gpu.device, 0)) for gpu in gpus
        }
        on_gpus = sum(max(0, gpu.free_bytes - GPU_MARGIN) for gpu in machine.preferred(gpus) if not gpu.shares_ram)
        free = MemorySize(machine.available_memory(), on_gpus)
        self._total = MemorySize(*map(max, self._total, free))
        return free

    def shortfall(self, need: MemorySize, held: Sequence[MemorySize], free: MemorySize) -> MemorySize:
        """Return how much memory is missing for `need`, while other models have `held` and the system has `free`."""
        ram = min(free.ram, self._total.ram - sum(part.ram for part in held))
        gpu = min(free.gpu, self._total.gpu - sum(part.gpu for part in held))
        return MemorySize(max(0, need.ram - max(0, ram)), max(0, need.gpu - max(0, gpu)))

    def plan(self, model: ModelSpec, n_models: int) -> LoadPlan:
        """Plan for an equal share of the machine without its models, so that the order of loads does not matter.

        It downloads or converts the model if need be.
        """
        embeds, given = model.keywords()
        options = checked(LoadOptions, only(LoadOptions, given))
        files, now = find(model.settings["model"], options, embeds=embeds), Machine.detect(options)
        self.free()
        free = tuple(self._most_by_device.get(gpu.device, gpu.free_bytes) for gpu in now.placement.devices)
        return plan(files, options, replace(now, ram=self._total.ram, free=free), 1 / n_models)
