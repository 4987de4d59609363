"""A KV cache and the forward passes that fill it."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from contextlib import ExitStack
from typing import Annotated, Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from llamasrv._options import checked
from llamasrv.errors import CacheFullError, DecodeError, ModelError, RequestError
from llamasrv.native import raw, rope
from llamasrv.native.batch import Batch, Limits, NativeBatch
from llamasrv.native.devices import machine
from llamasrv.native.kernels import selection
from llamasrv.native.kernels.build import program
from llamasrv.native.kernels.weight_copies import WeightCopies
from llamasrv.native.runtime import logs, state_file, threadpool
from llamasrv.native.runtime.handles import Handle, Owner
from llamasrv.native.slot import Slot
from llamasrv.native.weights import Weights

Floats = NDArray[np.float32]
CacheType = Annotated[
    Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"],
    BeforeValidator(lambda name: str(name).lower()),
]
DEFAULT_CONTEXT = 4096
DEFAULT_BATCH = 512
_BYTES = ctypes.POINTER(ctypes.c_uint8)


class ComputeOptions(rope.RopeOptions, total=False):
    """The options that a `Context` and an `LLM` have in common."""

    n_ctx: Annotated[
        int | None,
        Field(
            default=None,
            ge=2,
            le=rope.MAX_CONTEXT,
            description="Context length: the tokens in the KV cache, which all requests share.",
        ),
    ]
    n_threads: Annotated[
        int | None,
        Field(default=None, ge=1, le=512, description="The most CPU threads. Default: the physical cores."),
    ]
    n_batch: Annotated[
        int | None,
        Field(
            default=None,
            ge=1,
            le=2**17,
            description="Batch size: the most tokens in one forward pass. Default: 512; an LLM on a large GPU, 2048.",
        ),
    ]
    flash_attn: Annotated[
        bool | None, Field(default=None, description="Flash attention. Default: wherever the backend has it.")
    ]
    own_kernels: Annotated[
        bool, Field(default=True, description="Use llamasrv's faster CPU kernels where they apply, not llama.cpp's.")
    ]
    type_k: Annotated[CacheType, Field(default="f16", description="KV cache data type for keys.")]
    type_v: Annotated[CacheType, Field(default="f16", description="KV cache data type for values.")]
    moe_cache_size: Annotated[
        int,
        Field(default=0, ge=0, le=2**24, description="MiB of GPU memory that caches the experts which are on the CPU."),
    ]
    moe_cache_cpu_share: Annotated[
        float,
        Field(default=0, ge=0, le=1, description="The share of that cache's misses to compute on the CPU, not upload."),
    ]


class ContextOptions(ComputeOptions, total=False):
    n_seq: Annotated[int, Field(default=4, ge=1, le=256, description="Sequences that the cache can tell apart.")]
    n_outputs: Annotated[int, Field(default=64, ge=1, le=2**17, description="The most rows of logits in one batch.")]
    embeddings: Annotated[bool, Field(default=False, description="Compute embeddings instead of logits.")]
    pooling: Annotated[Literal["mean", "cls", "last", "rank"] | None, Field(default=None)]


def context_params(options: ContextOptions, n_ctx_train: int, is_encoder: bool) -> Any:
    """Return llama.cpp's parameters for checked `options`."""
    params = raw.llama_context_default_params()
    params.n_ctx = options["n_ctx"] or min(n_ctx_train or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    # Equal sizes: pooling and non-causal attention need a whole input in one batch, and the caller does the chunking.
    params.n_batch = params.n_ubatch = min(options["n_batch"] or DEFAULT_BATCH, params.n_ctx)
    params.n_seq_max = options["n_seq"]
    if params.n_seq_max > params.n_batch:
        raise RequestError(f"n_seq={params.n_seq_max} exceeds the batch size, {params.n_batch}.", "n_seq")
    outputs_every_token = options["embeddings"] or is_encoder
    if outputs_every_token:
        # llama.cpp rounds the tokens of the graph that it reserves up to a multiple of the sequences, but not its
        # outputs, and then aborts in the pooling.
        params.n_batch = params.n_ubatch = math.ceil(params.n_batch / params.n_seq_max) * params.n_seq_max
        params.n_ctx = max(params.n_ctx, params.n_batch)
    params.n_outputs_max = min(params.n_batch, max(options["n_outputs"], params.n_seq_max))
    params.n_outputs_max = params.n_batch if outputs_every_token else params.n_outputs_max
    params.n_threads = params.n_threads_batch = options["n_threads"] or machine.default_threads()
    # On a CPU, turning it off is level when decoding and up to a quarter slower on prompts.
    params.flash_attn_type = raw.LLAMA_FLASH_ATTN_TYPE_AUTO if options["flash_attn"] is None else options["flash_attn"]
    params.type_k = getattr(raw, f"GGML_TYPE_{options['type_k'].upper()}")
    params.type_v = getattr(raw, f"GGML_TYPE_{options['type_v'].upper()}")
    if options["moe_cache_cpu_share"] and not options["moe_cache_size"]:
        raise RequestError("moe_cache_cpu_share has no effect without moe_cache_size.", "moe_cache_cpu_share")
    params.moe_cache_size, params.moe_cache_cpu_share = options["moe_cache_size"] << 20, options["moe_cache_cpu_share"]
    rope.apply(options, params)
    params.embeddings = options["embeddings"]
    params.pooling_type = getattr(raw, f"LLAMA_POOLING_TYPE_{(options['pooling'] or 'unspecified').upper()}")
    params.kv_unified = True
    params.swa_full = False
    return params


class Context(Owner):
    """A KV cache of `n_ctx` tokens, shared by `n_seq` sequences. Calls from several threads are serialized."""

    _may_have_encoder = False
    _dependencies: tuple[Handle, ...] = ()
    """What must outlive it, besides its model."""
    weight_copies: WeightCopies | None = None

    def __init__(self, model: Weights, **options: Unpack[ContextOptions]) -> None:
        given = checked(ContextOptions, options)
        self.options: ContextOptions = {**given, "n_batch": given["n_batch"] or DEFAULT_BATCH}
        if model._vocab_only:
            raise ModelError("A model loaded with vocab_only=True has no weights to decode with.")
        has_both = raw.llama_model_has_encoder(model._handle) and raw.llama_model_has_decoder(model._handle)
        if has_both and not self._may_have_encoder:
            raise ModelError(f"{model.architecture} is an encoder-decoder model, which llamasrv cannot run.")
        params = context_params(self.options, model.n_ctx_train, model.is_encoder)
        if params.moe_cache_size and not (model.uploads_weights and model.placement.keeps_tensors_on_cpu):
            problem = "moe_cache_size has no effect unless a GPU's layers keep their experts on the CPU."
            raise RequestError(f"{problem} Leave it out, or set n_cpu_moe.", "moe_cache_size")
        rope.warn_of_unused(self.options, model.metadata)
        has_kernels = self.options["own_kernels"]
        executor = selection.new_executor(model.bytes_by_type, is_repacked=model._is_repacked) if has_kernels else None
        self.executor = executor
        self._adjust(params)
        with logs.captured_errors() as errors, ExitStack() as adoptions:
            for wrapper in (executor, self.weight_copies):
                if wrapper:
                    adoptions.enter_context(wrapper.adopting())
            address = raw.llama_init_from_model(model._handle, params)
        if not address:
            raise ModelError(f"Cannot create a context of {params.n_ctx} tokens: {logs.reason(errors)}")
        self._lock = threading.RLock()
        threads = executor.handle if executor else threadpool.new_pool(params.n_threads)
        if not executor:
            raw.llama_attach_threadpool(address, threads, threads)
        super().__init__(address, raw.llama_free, model, threads, *self._dependencies)
        self._dependencies = ()  # The handle holds them now, so that closing releases them.
        self.model = model
        # llama.cpp rounds the KV cache up; holding to the size asked for keeps limits predictable.
        self.n_ctx: int = min(given["n_ctx"] or params.n_ctx, raw.llama_n_ctx(address))
        self.n_batch = min(raw.llama_n_batch(address), given["n_batch"] or DEFAULT_BATCH, self.n_ctx)
        self.n_seq = raw.llama_n_seq_max(address)
        self.n_outputs: int = params.n_outputs_max
        self.n_threads: int = params.n_threads
        self._limits = Limits(self.n_batch, self.n_outputs, self.n_seq)
        self._memory = raw.llama_get_memory(address)
        self._is_asynchronous = bool(model.placement.devices)
        self._threads_in_use = self.n_threads
        self._outputs: list[int] = []
        self._row_type: Any = ctypes.c_float * model.vocab.size
        self._slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
        self._slot_batch = Batch(self)
        self._native_batch = NativeBatch(self._handle)

    @property
    def has_own_matmul(self) -> bool:
        """Whether our kernels multiply most of the weights that are on the CPU."""
        model = self.model
        is_readable = not (model._is_repacked or model.is_wholly_on_gpus)
        return bool(self.executor) and is_readable and selection.covers_most(model.bytes_by_type)

    def invariant_kernels(self) -> str | None:
        """Return the name of our kernels' build, if a lone sequence's logits are the same however it is batched.

        It judges by the nodes of the passes so far.
        """
        model, executor = self.model, self.executor
        has_blas = raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_ACCEL)
        # AMX multiplies large batches in another precision.
        if (
            not executor
            or executor.library.build == "AMX"
            or model.gpus
            or has_blas
            or model.is_recurrent
            or model.n_swa
        ):
            return None
        counts = [(kind.op, count) for kind, count in executor.counts().items() if kind.op != raw.GGML_OP_RMS_NORM]
        has_attention = any(op == raw.GGML_OP_FLASH_ATTN_EXT for op, _ in counts)
        is_invariant = has_attention and not any(count.declined for _, count in counts)
        return program(executor.library.build).file_name() if is_invariant else None

    def _adjust(self, params: Any) -> None:
        """Lets a subclass change llama.cpp's parameters before the context is made."""

    def slot(self) -> Slot:
        """An empty sequence that keeps its own tokens. It is given back when closed or dropped."""
        with self._lock:
            seq = next((seq for seq in range(self.n_seq) if seq not in self._slots), None)
            if seq is None:
                raise RequestError(f"All {self.n_seq} slots are in use: close one, or raise n_seq.", "n_seq")
            self.truncate(seq, 0)
            slot = self._slots[seq] = Slot(self, seq)
            return slot

    def decode(self, batch: Batch) -> None:
        """Run one forward pass. After `CacheFullError` nothing has changed; after other errors, clear the sequences."""
        with self._lock:
            self.launch(batch)
            self.synchronize()

    def launch(self, batch: Batch) -> None:
        """Start a forward pass. On a GPU it may go on after this returns, until `synchronize`."""
        if batch._limits is not self._limits:
            raise RequestError("This batch was made for another context.", "batch")
        if not batch._size:
            raise RequestError("The batch is empty.", "batch")
        _alive = self._handle
        with self._lock:
            self._native_batch.set_tokens(batch)
            self._process(batch._outputs.copy())

    def synchronize(self) -> None:
        """Wait for the devices with the GIL released. Reading logits would wait too, but holding it."""
        if self._is_asynchronous:
            raw.llama_synchronize(self._handle)

    def _process(self, outputs: list[int]) -> None:
        """Start the forward pass of `_native_batch`. The caller holds the lock."""
        handle, batch = self._handle, self._native_batch
        if not self.executor:
            self._share_ggml_threads()
        with logs.captured_errors() as errors:
            self._outputs = []
            status = raw.llama_process(handle, raw.LLAMA_PROCESS_TYPE_DECODE, batch)
            if status == 0:
                self._outputs = outputs
            elif status == 1:
                raise CacheFullError(f"The KV cache of {self.n_ctx} tokens has no room for {batch.size} more.")
            elif status == -1:
                raise RequestError(f"llama.cpp refused the batch: {logs.reason(errors)}", "batch")
            elif status == -2:
                advice = "Free some, or lower n_batch or n_ctx."
                raise DecodeError(f"The forward pass ran out of memory: {logs.reason(errors)}. {advice}")
            else:
                raise DecodeError(f"The forward pass failed with status {status}: {logs.reason(errors)}")

    def _share_ggml_threads(self) -> None:
        """Fit ggml's threads to the cores that this process's other contexts leave. An executor does that itself."""
        threadpool.claim_openmp_team()
        if (n_threads := threadpool.share_of_cores(self.n_threads)) != self._threads_in_use:
            self._threads_in_use = n_threads
            raw.llama_set_n_threads(self._handle, n_threads, n_threads)

    def logits(self, index: int = -1, *, copy: bool = True) -> Floats:
        """The logits after token `index` of the last batch; -1 is its last output.

        With `copy=False` the row is llama.cpp's own memory, and must not be touched after the next decode.
        """
        handle = self._handle
        with self._lock:
            has_row = bool(self._outputs) if index == -1 else index in self._outputs
            pointer = raw.llama_get_logits_ith(handle, index) if has_row and not self.options["embeddings"] else None
            if not pointer:
                raise RequestError(f"The last batch has no logits at index {index}.", "index")
            memory = self._row_type.from_address(ctypes.addressof(pointer.contents))
            memory.origin = self, self._outputs, handle  # The handle keeps the memory alive.
            row = np.frombuffer(memory, np.float32)
            return row.copy() if copy else row

    def embedding(self, seq: int) -> Floats:
        """The pooled embedding of a sequence in the last batch; for a reranker, its scores."""
        handle = self._checked(seq)
        with self._lock:
            pointer = raw.llama_get_embeddings_seq(handle, seq)
            if not pointer:
                raise RequestError(f"Sequence {seq} has no embedding: the context needs embeddings and a pooling.")
            is_reranker = raw.llama_pooling_type(handle) == raw.LLAMA_POOLING_TYPE_RANK
            size = raw.llama_model_n_cls_out(self.model._handle) if is_reranker else self.model.n_embd
            return np.ctypeslib.as_array(pointer, (size,)).copy()

    def length(self, seq: int) -> int:
        """Return the position of the next token of sequence `seq`."""
        _alive = self._checked(seq)
        with self._lock:
            return raw.llama_memory_seq_pos_max(self._memory, seq) + 1

    def can_truncate(self, seq: int, length: int) -> bool:
        """Return whether `truncate` would keep `length` tokens.

        Recurrent state cannot be rolled back, and a sliding window forgets what an earlier position would need.
        """
        if length == 0 or length >= self.length(seq):
            return True
        with self._lock:
            oldest = raw.llama_memory_seq_pos_min(self._memory, seq)
        return not self.model.is_recurrent and oldest <= max(0, length - self.model.n_swa + 1)

    def truncate(self, seq: int, length: int) -> int:
        """Keep the first `length` tokens of a sequence, or none if the model cannot. Returns how many remain."""
        _alive = self._checked(seq)
        if length < 0:
            raise RequestError(f"Cannot keep {length} tokens.", "length")
        with self._lock:
            if length and length >= (held := self.length(seq)):
                return held
            if length and self.can_truncate(seq, length) and raw.llama_memory_seq_rm(self._memory, seq, length, -1):
                return length
            raw.llama_memory_seq_rm(self._memory, seq, -1, -1)
            return 0

    def copy(self, source: int, target: int) -> None:
        """Make `target` equal to `source`. They share their cells, so this takes no room in the KV cache."""
        _alive = self._checked(source), self._checked(target)
        with self._lock:
            if source != target:
                self.truncate(target, 0)
                raw.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def clear(self) -> None:
        """Empty every sequence."""
        _alive = self._handle
        with self._lock:
            raw.llama_memory_clear(self._memory, False)
            for slot in self._slots.values():
                slot._tokens.clear()

    def _identity(self) -> str:
        """Return a digest of all that the bytes of its saved states depend on, besides their tokens."""
        return state_file.identity(self.model._files, {**self.options, "override_kv": self.model._overrides})

    def _state_size(self, seq: int, *, partial: bool = False) -> int:
        handle = self._checked(seq)
        with self._lock:
            flags = raw.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
            return raw.llama_state_seq_get_size_ext(handle, seq, flags)

    def _read_state(self, seq: int, *, partial: bool = False, size: int = 0) -> NDArray[np.uint8]:
        """Copy a sequence out; with `partial`, only its recurrent state or its sliding window."""
        with self._lock:
            data = np.empty(size or self._state_size(seq, partial=partial), np.uint8)
            flags = raw.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
            raw.llama_state_seq_get_data_ext(self._handle, data.ctypes.data_as(_BYTES), data.size, seq, flags)
            return data

    def _write_state(self, seq: int, data: NDArray[np.uint8], *, rewind_to: int | None = None) -> bool:
        """Load what `_read_state` gave, or else leave the sequence empty. llama.cpp trusts these bytes.

        A partial state takes the sequence back to `rewind_to`, the length that it had when the state was read.
        """
        handle = self._checked(seq)
        with self._lock, logs.captured_errors():
            if rewind_to is None:
                self.truncate(seq, 0)
            flags = 0 if rewind_to is None else raw.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
            is_loaded = raw.llama_state_seq_set_data_ext(handle, data.ctypes.data_as(_BYTES), data.size, seq, flags)
            if is_loaded and (rewind_to is None or raw.llama_memory_seq_rm(self._memory, seq, rewind_to, -1)):
                return True
            self.truncate(seq, 0)
            return False

    def _checked(self, seq: int) -> Handle:
        """Validate `seq`, and return the handle, which keeps the context alive while the caller holds it."""
        if not 0 <= seq < self.n_seq:
            raise RequestError(f"Sequence {seq} is out of range: this context has n_seq={self.n_seq}.", "seq")
        return self._handle
