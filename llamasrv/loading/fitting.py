"""Fits a model's layers, sequences and context to a machine, one choice after another."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Callable

from llamasrv.errors import ModelError, RequestError
from llamasrv.loading.files import ModelFiles
from llamasrv.loading.memory import GIB, GPU_MARGIN, MAX_SEQUENCES, MIB, Estimator, Layout, Machine, totals
from llamasrv.loading.options import LoadOptions
from llamasrv.native import rope
from llamasrv.native.context import DEFAULT_BATCH
from llamasrv.native.devices.placement import EXPERTS
from llamasrv.native.state_blocks import UNSUPPORTED_ARCHITECTURES

MIN_USEFUL_CONTEXT = 2048
# Layers go to the CPU to leave room for this many tokens. Moving experts costs less, so they leave room for more.
DENSE_CONTEXT, MIXTURE_CONTEXT = 4096, 16384
# One of several models gets this many tokens even beyond its share, since a short context fails requests.
MIN_SHARED_CONTEXT = 8192
# A fitted context length is a multiple of this.
CONTEXT_STEP = 256
DEFAULT_SEQUENCES, MIN_SEQUENCES = 32, 4
# The defaults for a model that is wholly on discrete GPUs, with this much memory left on each.
LARGE_GPU_BYTES, LARGE_GPU_BATCH, LARGE_GPU_SEQUENCES = 8 * GIB, 2048, 64
# Each long batch uploads the experts that are in RAM, so such a mixture gets the largest of these batches whose further
# buffers take at most this share of its GPUs.
UPLOADING_BATCHES, MAX_BATCH_SHARE = (4096, 2048, 1024), 1 / 8
# Those experts upload several times faster from pinned memory, which the system can neither swap nor drop.
MAX_PINNED_SHARE = 1 / 2
# Beyond one trained context, the KV cache grows to at most this many tokens, and this share of a GPU's free memory.
MAX_POOL_TOKENS, MAX_POOL_SHARE = 2**19, 0.75
# Where each sequence has a state or a window of its own, these together may take such a share of the free memory.
STATE_RAM_SHARE, STATE_GPU_SHARE = 1 / 8, 1 / 4
# States in RAM are resident from the start, so they are also held to this size, or to this share of the weights.
MAX_STATE_RAM, MAX_STATE_WEIGHTS_SHARE = 2 * GIB, 1 / 4
# Pairs of sequences and snapshots, the best first. Drafts of three tokens gain most of what a head can, so the last
# three snapshots outlast all but one sequence.
SEQUENCE_CHOICES = [(32, 31), (32, 15), (32, 7), (16, 7), (8, 7), (4, 7), (4, 3), (2, 3), (1, 3), (1, 0)]


class Fitter:
    """Each method fills in what the options leave open, and notes in `reasons` why."""

    def __init__(self, files: ModelFiles, options: LoadOptions, machine: Machine, share: float) -> None:
        self.estimator = Estimator(files, options, machine)
        self.reasons: dict[str, str] = {}
        self._header, self._drafters = files.header, files.drafters
        self._options, self._machine, self._share = options, machine, share
        self._devices = machine.placement.devices
        self._has_experts = any(re.search(EXPERTS, name) for name in files.header.contents.sizes)
        self._trained = rope.scaled_context(files.header.n_ctx_train, options, files.header.metadata)

    def causal_layout(self) -> tuple[Layout, int]:
        """Return the layout of a causal model, and the most tokens in one request."""
        options = self._options
        n_ctx, n_batch = options["n_ctx"] or options["max_model_len"], options["n_batch"] or DEFAULT_BATCH
        layout = Layout(-1, 0, n_ctx or DENSE_CONTEXT, n_batch, options["n_parallel"] or DEFAULT_SEQUENCES)
        can_save = self._header.architecture not in UNSUPPORTED_ARCHITECTURES and min(n_batch, layout.n_ctx) > 1
        layout = layout._replace(spare_sequences=int(can_save and bool(options["cache_disk"])))
        unplaced, mixture_context = self._sequences(layout, 0), n_ctx or min(MIXTURE_CONTEXT, self._trained)
        layout = self.place(unplaced, mixture_context)
        if self._uploads_experts(layout) and not options["n_batch"]:
            layout = self._with_long_batches(unplaced, layout, mixture_context)
        large = layout._replace(n_batch=options["n_batch"] or LARGE_GPU_BATCH)
        if not self._header.has_fixed_state:
            large = large._replace(n_parallel=options["n_parallel"] or LARGE_GPU_SEQUENCES)
        if is_large := self._is_on_large_gpus(layout) and self._fits_devices(large):
            layout = large
            self.reasons |= dict.fromkeys(("n_batch", "n_parallel"), "the default for a large GPU")
        layout = self._sequences(layout, self._state_budget(layout))
        layout = layout._replace(n_parallel=min(layout.n_parallel, layout.n_batch))
        n_ctx, limit = self._context(layout, may_grow=is_large and self._share == 1)
        most = min(n_ctx, layout.n_batch, MAX_SEQUENCES) - layout.spare_sequences
        return layout._replace(n_ctx=n_ctx, n_parallel=min(layout.n_parallel, most)), limit

    def place(self, layout: Layout, mixture_context: int) -> Layout:
        """Choose `n_gpu_layers` and `n_cpu_moe`. A mixture of experts gives up experts before layers."""
        options, layers = self._options, self._options["n_gpu_layers"]
        layout = layout._replace(n_cpu_moe=options["n_cpu_moe"] or 0)
        if layers is not None:
            layout = layout._replace(n_gpu_layers=layers)
            return layout._replace(drafts_on_gpu=self._fits_devices(layout))
        self._check_weights()
        if not self._devices:
            self.reasons["n_gpu_layers"] = "there is no GPU to use"
            return layout._replace(n_gpu_layers=0)
        is_left_open = options["n_cpu_moe"] is None and not options["override_tensor"]
        if self._has_experts and is_left_open and not self._fits_devices(layout):
            roomy, counts = layout._replace(n_ctx=mixture_context), range(1, self._header.n_layer + 1)
            index = bisect_left(counts, True, key=lambda count: self._fits_devices(roomy._replace(n_cpu_moe=count)))
            layout = layout._replace(n_cpu_moe=counts[index] if index < len(counts) else -1)
            self.reasons["n_cpu_moe"] = f"the fewest that leave room for {mixture_context} tokens"
        most_first = (-1, *range(self._header.n_layer, 0, -1))
        layers = next((count for count in most_first if self._fits_devices(layout._replace(n_gpu_layers=count))), 0)
        self.reasons["n_gpu_layers"] = (
            "all fit" if layers < 0 else f"the most that leave room for {layout.n_ctx} tokens"
        )
        if not layers and self._machine.placement.needs_devices:
            free = ", ".join(f"{gpu.name} has {gpu.free_bytes / GIB:.1f} GiB" for gpu in self._devices)
            raise ModelError(
                f"No layer of {self._header.path.name} fits its device with {GPU_MARGIN / GIB:g} GiB to spare: {free}. "
                "Free some memory, or set n_gpu_layers to try regardless."
            )
        # With no layer on a GPU, a rule for experts has nothing to move.
        return layout._replace(n_gpu_layers=layers, n_cpu_moe=layout.n_cpu_moe if layers else options["n_cpu_moe"] or 0)

    def pins_weights(self, layout: Layout) -> bool:
        """Return whether the weights that stay in RAM should be read into pinned memory, and not be mapped."""
        if self._options["mmap"] is not None or not self._uploads_experts(layout) or self.estimator.lazy_bytes:
            return False
        if pins := self._usage(layout)[0][-1] <= MAX_PINNED_SHARE * self._share * self._machine.ram:
            self.reasons["mmap"] = "the CPU's experts upload faster from pinned memory, and RAM has room"
        return pins

    def copy_bytes(self, layout: Layout) -> dict[str, int]:
        """Return the memory for BF16 copies on each device, by name. It is only what nothing else has a use for."""
        given, devices = self._options["bf16_copies"], self._devices
        is_split_by_layer = self._options["split_mode"] in ("layer", "none")
        if not (self._is_wholly_on_discrete_gpus(layout) and is_split_by_layer):
            if given:
                problem = "bf16_copies has no effect unless discrete GPUs hold all of the model's layers."
                raise RequestError(f"{problem} Leave it out.", "bf16_copies")
            return {}
        # One of several models leaves the memory to the others, unless it is told otherwise.
        if given is None and self._share < 1:
            return {}
        taken = totals(self.estimator.allocations(layout))
        left = (self._share * free - size - GPU_MARGIN for free, size in zip(self._machine.free, taken, strict=False))
        sizes = [max(0, min(pair)) for pair in zip(left, self.estimator.copy_sizes(), strict=True)]
        scale = 1 if given is None else min(1, given * MIB / (sum(sizes) or 1))
        self.reasons["bf16_copies"] = "what the context leaves, to be used if the GPU measures faster with them"
        return {gpu.device: int(scale * size) for gpu, size in zip(devices, sizes, strict=True)}

    def _uploads_experts(self, layout: Layout) -> bool:
        has_gpu = layout.n_gpu_layers != 0 and any(gpu.is_discrete for gpu in self._devices)
        return self._has_experts and has_gpu and not self._is_wholly_on_gpus(layout)

    def _with_long_batches(self, unplaced: Layout, usual: Layout, n_ctx: int) -> Layout:
        """Return the layout with the largest batch that leaves its layers and `n_ctx` tokens on the GPUs."""

        def on_gpus(layout: Layout) -> float:
            return sum(totals(self.estimator.allocations(layout._replace(n_ctx=n_ctx)))[:-1])

        most = on_gpus(usual) + MAX_BATCH_SHARE * sum(self._machine.free)
        for n_batch in UPLOADING_BATCHES:
            if on_gpus(usual._replace(n_batch=n_batch)) <= most:
                layout = self.place(unplaced._replace(n_batch=n_batch), n_ctx)
                if layout.n_gpu_layers == usual.n_gpu_layers and self._fits_devices(layout._replace(n_ctx=n_ctx)):
                    self.reasons["n_batch"] = "each batch uploads the CPU's experts, so a prompt takes few"
                    return layout
        return self.place(unplaced, n_ctx)

    def _fits_devices(self, layout: Layout) -> bool:
        """Return whether every device keeps its margin."""
        sizes = totals(self.estimator.allocations(layout))
        return all(size <= max(0, free - GPU_MARGIN) for size, free in zip(sizes, self._machine.free, strict=False))

    def _usage(self, layout: Layout) -> tuple[list[float], list[float]]:
        """Return each place's fixed bytes, and those that grow with the context. RAM includes GPUs that share it."""
        allocations = self.estimator.allocations(layout)
        fixed = totals(allocations, fixed_only=True)
        growing = [size - part for size, part in zip(totals(allocations), fixed, strict=True)]
        for sizes in (fixed, growing):
            sizes[-1] += sum(size for size, gpu in zip(sizes, self._devices, strict=False) if gpu.shares_ram)
        return fixed, growing

    def _check_weights(self) -> None:
        """Raise if the weights do not fit. Mapped, they would load and then be read from disk for every token."""
        separate = (free for gpu, free in zip(self._devices, self._machine.free, strict=True) if not gpu.shares_ram)
        if (size := self.estimator.weight_bytes) > (available := self._machine.ram + sum(separate)):
            raise ModelError(
                f"The weights of {self._header.path.name} take {size / GIB:.1f} GiB, but only "
                f"{available / GIB:.1f} GiB of memory is available. Choose a smaller model or quantization, or set "
                "n_gpu_layers to run it from disk regardless."
            )

    def _is_wholly_on_gpus(self, layout: Layout) -> bool:
        n_layer = self._header.n_layer
        # The placement knows of RPC workers and of override_tensor, which the layout does not.
        return layout.is_wholly_offloaded(n_layer) and self._machine.placement.is_wholly_on_gpus(n_layer)

    def _is_wholly_on_discrete_gpus(self, layout: Layout) -> bool:
        return self._is_wholly_on_gpus(layout) and all(gpu.is_discrete for gpu in self._devices)

    def _is_on_large_gpus(self, layout: Layout) -> bool:
        left = (free - size for free, size in zip(self._machine.free, self._usage(layout)[0], strict=False))
        return self._is_wholly_on_discrete_gpus(layout) and min(left) >= LARGE_GPU_BYTES

    def _state_budget(self, layout: Layout) -> float:
        """Return the bytes that the sequences' own states and windows may take."""
        fixed, machine, n_layer = self._usage(layout)[0], self._machine, self._header.n_layer
        on_gpus = min(1, layout.n_gpu_layers / (n_layer or 1)) if layout.n_gpu_layers >= 0 else 1
        on_gpus *= bool(self._devices)
        pairs = zip(machine.free, fixed, strict=False)
        gpu = STATE_GPU_SHARE * sum(max(0, self._share * free - size - GPU_MARGIN) for free, size in pairs)
        most_ram = max(MAX_STATE_RAM, MAX_STATE_WEIGHTS_SHARE * self.estimator.weight_bytes)
        ram = min(STATE_RAM_SHARE * self._share * machine.ram, most_ram)
        return min(limit / part for limit, part in ((gpu, on_gpus), (ram, 1 - on_gpus)) if part)

    def _sequences(self, layout: Layout, max_bytes: float) -> Layout:
        """Choose `n_parallel` and `max_rollback`, where each sequence has memory of its own however short it is."""
        if not self._header.has_fixed_state:
            return layout
        given, rollback = self._options["n_parallel"], self._options["max_rollback"]
        size = self.estimator.context_size(layout._replace(n_parallel=MIN_SEQUENCES, max_rollback=1))
        if not size.max_rollback or (rollback is None and not self._drafters):
            rollback = 0

        def cost(n_parallel: int, max_rollback: int) -> float:
            return n_parallel * (size.window_per_sequence + size.state_per_sequence * (1 + max_rollback))

        choices = [(given or count, most if rollback is None else rollback) for count, most in SEQUENCE_CHOICES]
        max_bytes = max(max_bytes, cost(MIN_SEQUENCES, 0))
        n_parallel, max_rollback = next((choice for choice in choices if cost(*choice) <= max_bytes), choices[-1])
        reason = f"each sequence's state and each snapshot of it take {cost(1, 0) / 2**20:.0f} MiB"
        self.reasons |= dict.fromkeys(("n_parallel", "max_rollback"), reason)
        return layout._replace(n_parallel=n_parallel, max_rollback=max_rollback)

    def _context(self, layout: Layout, *, may_grow: bool) -> tuple[int, int]:
        """Return `n_ctx`, and the most tokens in one request."""
        n_ctx, limit = self._options["n_ctx"], self._options["max_model_len"]
        if n_ctx:
            self._check_context(layout._replace(n_ctx=n_ctx))
            return n_ctx, limit or n_ctx
        n_ctx = _longest(self._trained, self._context_test(layout, 1))
        if self._share < 1:
            shared = _longest(n_ctx, self._context_test(layout, self._share))
            n_ctx = max(shared, min(n_ctx, MIN_SHARED_CONTEXT))
        self.reasons["n_ctx"] = "the trained context" if n_ctx == self._trained else "as much as fits"
        limit = limit or n_ctx
        # On other machines a larger cache would take RAM from the start, or its idle prefixes would slow each pass.
        if may_grow and self._machine.has_per_sequence_attention:
            pool = _longest(min(layout.n_parallel * limit, MAX_POOL_TOKENS), self._pool_test(layout))
            if pool > n_ctx:
                n_ctx, self.reasons["n_ctx"] = pool, "a whole context for each sequence, as far as a large GPU has room"
        if not limit <= n_ctx <= layout.n_parallel * limit:
            n_ctx, self.reasons["n_ctx"] = min(max(limit, n_ctx), layout.n_parallel * limit), "it follows max_model_len"
            self._check_context(layout._replace(n_ctx=n_ctx))
        return n_ctx, limit

    def _context_test(self, layout: Layout, share: float) -> Callable[[int], bool]:
        """Return a test of whether a context length fits a share of the machine. A useful length always does."""
        fixed, least = self._usage(layout._replace(n_ctx=MIN_USEFUL_CONTEXT))
        # A KV cache is written, and so resident, from the start. So half of any RAM is left to other programs.
        is_ram = [*(gpu.backend == "RPC" and gpu.free_bytes == gpu.total_bytes for gpu in self._devices), True]
        left = (share * free - size for free, size in zip((*self._machine.free, self._machine.ram), fixed, strict=True))
        limits = [free / 2 if halved else free - GPU_MARGIN for free, halved in zip(left, is_ram, strict=True)]
        return self._within(layout, list(map(max, limits, least)))

    def _pool_test(self, layout: Layout) -> Callable[[int], bool]:
        pairs = zip(self._machine.free, self._usage(layout)[0], strict=False)
        limits = [MAX_POOL_SHARE * (free - size) - GPU_MARGIN for free, size in pairs]
        return self._within(layout, [*limits, self._machine.ram / 4])

    def _within(self, layout: Layout, limits: list[float]) -> Callable[[int], bool]:
        def fits(n_ctx: int) -> bool:
            sizes = self._usage(layout._replace(n_ctx=n_ctx))[1]
            return all(math.floor(size) <= limit for size, limit in zip(sizes, limits, strict=True))

        return fits

    def _check_context(self, layout: Layout) -> None:
        """Raise if a context exceeds RAM, here or on an RPC worker, where the process would only be killed later.

        A local GPU fails the allocation itself.
        """
        allocations = self.estimator.allocations(layout)
        fixed = totals(allocations, fixed_only=True)
        caches = totals([one for one in allocations if not one.is_fixed and one.what != "compute buffers"])
        shared = sum(size for gpu, size in zip(self._devices, caches, strict=False) if gpu.shares_ram)
        places = [(caches[-1] + shared, self._machine.ram, "")]
        for gpu, size, free, taken in zip(self._devices, caches, self._machine.free, fixed, strict=False):
            if gpu.backend == "RPC":
                places.append((size, max(0, free - taken), f" on {gpu.name}"))
        for needed, free, where in places:
            if needed > free:
                raise ModelError(
                    f"A context of {layout.n_ctx} tokens needs {needed / GIB:.1f} GiB{where}, but only "
                    f"{free / GIB:.1f} GiB of memory is available. "
                    "Lower n_ctx, or quantize the cache with type_k and type_v."
                )


def _longest(most: int, fits: Callable[[int], bool]) -> int:
    """Return `most` if it fits, or else the longest multiple of `CONTEXT_STEP` that does, or 0."""
    if fits(most):
        return most
    return CONTEXT_STEP * bisect_left(range(CONTEXT_STEP, most, CONTEXT_STEP), True, key=lambda n_ctx: not fits(n_ctx))
