"""The one estimator of memory: what a model's files take on each device, for a choice of layers and sizes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from llamasrv.loading.files import Drafter, ModelFiles
from llamasrv.loading.options import LoadOptions
from llamasrv.native import raw
from llamasrv.native.devices import attention, dry_run, machine
from llamasrv.native.devices.placement import EXPERTS, Placement
from llamasrv.native.header import Header, ModelKind

MIB = 2**20
GIB = 2**30
# Each GPU keeps this much free beyond all that is planned, for the driver and for kernels' scratch memory.
GPU_MARGIN = GIB
# The RAM that a model takes for logits and the vocabulary's tables.
WORKING_BYTES = 256 * MIB
# llama.cpp reads the rows of this table from disk as they are needed, if it is larger than this.
LAZY_TENSOR, MIN_LAZY_BYTES = "per_layer_token_embd.weight", 4 * GIB
MAX_PAIRED_CONTEXT = 8192
MAX_SEQUENCES = 256  # LLAMA_MAX_SEQ
_BLOCK = re.compile(r"blk\.([0-9]+)\.")


class MemorySize(NamedTuple):
    """Bytes of RAM, and of this machine's discrete GPUs together."""

    ram: float = 0
    gpu: float = 0


@dataclass(frozen=True)
class Machine:
    """The memory, threads and devices that a model may use."""

    ram: float
    n_threads: int
    placement: Placement
    free: tuple[float, ...]
    """The bytes to count on, for each of the placement's devices."""
    has_per_sequence_attention: bool

    @classmethod
    def detect(cls, options: LoadOptions, usable: float = 1) -> Machine:
        """Describe this machine now, with the share `usable` of each device's free memory."""
        placement = Placement(options)
        return cls(
            machine.available_memory(),
            options["n_threads"] or machine.default_threads(),
            placement,
            tuple(usable * gpu.free_bytes for gpu in placement.devices),
            attention.is_per_sequence(placement.devices, options["flash_attn"]),
        )


class Layout(NamedTuple):
    """The choices that decide how much memory goes where."""

    n_gpu_layers: int
    n_cpu_moe: int
    n_ctx: int
    n_batch: int
    n_parallel: int
    max_rollback: int = 0
    drafts_on_gpu: bool = True
    spare_sequences: int = 0
    """The disk tier needs one."""

    def is_wholly_offloaded(self, n_layer: int) -> bool:
        """Return whether it leaves none of a model's `n_layer` layers, and none of their experts, on the CPU."""
        return not (0 <= self.n_gpu_layers <= n_layer or self.n_cpu_moe)


class Allocation(NamedTuple):
    """One use of memory."""

    what: str
    sizes: list[float]
    """Its bytes on each device, and last in RAM."""
    is_fixed: bool = True
    """False for caches and compute buffers, which follow the sizes of the context."""


def totals(allocations: Sequence[Allocation], *, fixed_only: bool = False) -> list[float]:
    """Return the bytes on each device, and last in RAM."""
    chosen = (allocation.sizes for allocation in allocations if allocation.is_fixed or not fixed_only)
    return [sum(sizes) for sizes in zip(*chosen, strict=True)]


def drafter_context(drafter: Drafter, n_ctx: int) -> int:
    """Return the tokens in a drafter's KV cache. A head needs every one of the target's."""
    if not drafter.header or drafter.header.kind is ModelKind.HEAD:
        return n_ctx
    return min(n_ctx, drafter.header.n_ctx_train, MAX_PAIRED_CONTEXT if drafter.is_automatic else n_ctx)


class Estimator:
    """Sizes one model's files on one machine. Caches and compute buffers come from llama.cpp's dry runs."""

    def __init__(self, files: ModelFiles, options: LoadOptions, on: Machine) -> None:
        self._files, self._options = files, options
        self._placement = on.placement
        self._devices = devices = on.placement.devices
        self._local = [index for index, gpu in enumerate(devices) if gpu.backend != "RPC"]
        header = files.header
        tensors = header.contents.sizes
        can_map = options["mmap"] is not False or not any(gpu.is_integrated for gpu in devices)
        self.lazy_bytes = size if (size := tensors.get(LAZY_TENSOR, 0)) > MIN_LAZY_BYTES and can_map else 0
        """The weights that stay on disk."""
        n_loaded = header.n_layer if files.has_mtp else header.n_layer - header.n_mtp_layers
        self._tensors = {
            name: size
            for name, size in tensors.items()
            if not (n_loaded <= _layer_of(name, -1) or (self.lazy_bytes and name == LAZY_TENSOR))
        }
        self.weight_bytes = sum(self._tensors.values())
        self._weights_by_rule: dict[int, tuple[list[int], list[int], list[int]]] = {}

    def context_size(self, layout: Layout, header: Header | None = None) -> dry_run.ContextSize:
        """Return the size of the model's context, or of that of the draft model `header`."""
        options = self._options
        n_batch = min(layout.n_batch, options["n_ctx"] or layout.n_batch)
        shape = dry_run.Shape(
            n_batch, min(layout.n_parallel + layout.spare_sequences, n_batch, MAX_SEQUENCES), options["flash_attn"]
        )
        if options["n_gpu_layers"] != 0:
            shape = shape._replace(devices=tuple(filter(None, (self._devices[index].address for index in self._local))))
        if not header:
            shape = shape._replace(type_k=options["type_k"], type_v=options["type_v"], max_rollback=layout.max_rollback)
            shape = shape._replace(has_mtp=self._files.has_mtp, embeds=self._files.kind is ModelKind.EMBEDDER)
        return dry_run.context_size(header or self._files.header, shape)

    def allocations(self, layout: Layout) -> list[Allocation]:
        """Return all that is allocated, but for the prefix cache and the working memory, which are always in RAM."""
        shares = self._placement.layer_shares(self._files.header.n_layer, layout.n_gpu_layers)
        context, (weights, copied) = self.context_size(layout), self._weights(layout, shares)
        used = [index for index in range(len(shares)) if weights[index] or any(shares[index])]
        compute = self._compute(context, layout.n_ctx, used)
        if used:
            compute[used[0]] += copied
        found = [Allocation("weights", weights)]
        for what, is_state in (("KV cache", False), ("recurrent state", True)):
            parts = [part for part in context.parts if bool(part.fixed_bytes) == is_state]
            sizes = [sum(part.size(layout.n_ctx) * part.fraction(layers[:-1]) for part in parts) for layers in shares]
            found.append(Allocation(what, [*sizes, sum(part.size(layout.n_ctx) for part in parts) - sum(sizes)], False))
        # mtmd has no dry run that C can call, so its compute buffer is taken to be as large as its weights.
        first_local = [index for index in used if index in self._local][:1]
        return [
            *found,
            Allocation("compute buffers", compute, False),
            Allocation("projector", self._spread(2 * self._files.projector_bytes, first_local)),
            Allocation("adapters", self._spread(self._files.adapter_bytes, used)),
            Allocation("expert cache", self._spread(self._options["moe_cache_size"] * MIB if used else 0, used)),
            *self._drafters(layout, context, shares, used),
        ]

    def copy_sizes(self) -> list[float]:
        """Return what BF16 copies of the quantized matrices would take on each device, with all layers offloaded."""
        header = self._files.header
        shares, by_layer = self._placement.layer_shares(header.n_layer, -1), [0] * (header.n_layer + 1)
        head = "output.weight" if "output.weight" in self._tensors else "token_embd.weight"
        for name, size in self._tensors.items():
            traits = raw.ggml_get_type_traits(header.contents.types[name]).contents
            if traits.is_quantized and (name == head or _BLOCK.match(name)) and not re.search(EXPERTS, name):
                by_layer[min(_layer_of(name, header.n_layer), header.n_layer)] += (
                    2 * size // traits.type_size * traits.blck_size
                )
        return [sum(map(mul, layers, by_layer)) for layers in shares]

    def _drafters(
        self, layout: Layout, target: dry_run.ContextSize, shares: list[list[float]], used: list[int]
    ) -> Iterator[Allocation]:
        for drafter in self._files.drafters:
            places = [index for index in used if index in self._local and layout.drafts_on_gpu]
            if header := drafter.header:
                yield Allocation(f"{drafter.name}: weights", self._spread(header.n_bytes, places))
                # A head cannot run dry without its target's weights, so its layers are sized as the target's are.
                is_head = header.kind is ModelKind.HEAD
                context = target.of_layers(header.n_own_layers) if is_head else self.context_size(layout, header)
            elif drafter.name == "mtp" and target.mtp:
                context, places = target.mtp, [index for index in used if shares[index][-2]]
            else:
                continue
            n_ctx = drafter_context(drafter, layout.n_ctx)
            sizes = zip(self._spread(context.cache(n_ctx), places), self._compute(context, n_ctx, places), strict=True)
            yield Allocation(f"{drafter.name}: context", list(map(sum, sizes)), False)

    def _compute(self, context: dry_run.ContextSize, n_ctx: int, places: list[int]) -> list[float]:
        """Return the compute buffers of a context that runs on the devices `places`. Each has a whole one."""
        graph, host = context.compute.at(n_ctx), context.host_compute.at(n_ctx)
        return [*(graph * (index in places) for index in range(len(self._devices))), host if places else graph]

    def _spread(self, size: float, places: list[int]) -> list[float]:
        """Divide `size` among the devices `places` by their free memory, as llama.cpp does. With none, it is in RAM."""
        free = [(gpu.free_bytes or 1) * (index in places) for index, gpu in enumerate(self._devices)]
        return [*(size * part / (sum(free) or 1) for part in free), 0 if places else size]

    def _weights(self, layout: Layout, shares: list[list[float]]) -> tuple[list[float], float]:
        """Return the weights in each place, and the most of one layer that a long batch copies from RAM to a GPU."""
        by_layer, by_device, kept = self._by_rule(layout.n_cpu_moe)
        sizes = [placed + sum(map(mul, layers, by_layer)) for placed, layers in zip(by_device, shares, strict=True)]
        on_cpu = [1 - sum(layers[layer] for layers in shares) for layer in range(len(by_layer))]
        # A model with no output matrix puts a second copy of its embeddings on the output's device.
        is_tied = "output.weight" not in self._tensors
        second = is_tied * self._tensors.get("token_embd.weight", 0) * (1 - on_cpu[-1])
        copied = max(
            (size * share + more for size, share, more in zip(by_layer[:-1], on_cpu, kept, strict=False)), default=0
        )
        return [*sizes, max(0, self.weight_bytes + second - sum(sizes))], copied

    def _by_rule(self, n_cpu_moe: int) -> tuple[list[int], list[int], list[int]]:
        """Divide the weights by what decides their place, and return three lists of bytes.

        The first has each layer's bytes that go wherever the layer does. The second has the bytes that tensor overrides
        put on each device. The third has each layer's bytes that overrides keep on the CPU. The output counts as the
        last layer.
        """
        if n_cpu_moe not in self._weights_by_rule:
            placement, n_layer = self._placement.with_cpu_experts(n_cpu_moe), self._files.header.n_layer
            by_layer, by_device, kept = [0] * (n_layer + 1), [0] * len(self._devices), [0] * (n_layer + 1)
            for name, size in self._tensors.items() if self._devices else ():
                layer = min(_layer_of(name, n_layer), n_layer)
                if (device := placement.override_device(name)) is not None:
                    by_device[device] += size
                elif placement.is_overridden(name):
                    kept[layer] += size
                # The input's embeddings stay on the CPU.
                elif (
                    layer < n_layer
                    or "embd" not in name
                    or (name == "token_embd.weight" and "output.weight" not in self._tensors)
                ):
                    by_layer[layer] += size
            self._weights_by_rule[n_cpu_moe] = by_layer, by_device, kept
        return self._weights_by_rule[n_cpu_moe]


def _layer_of(tensor: str, default: int) -> int:
    return int(block[1]) if (block := _BLOCK.match(tensor)) else default
