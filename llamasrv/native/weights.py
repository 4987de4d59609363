"""Loads a GGUF file: its weights, vocabulary and metadata."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack, cast

from pydantic import BeforeValidator, Field

from llamasrv._options import checked
from llamasrv.errors import DecodeError, LlamasrvError, ModelError
from llamasrv.native import raw
from llamasrv.native.devices import attention, machine
from llamasrv.native.devices.options import PlacementOptions
from llamasrv.native.devices.placement import Placement
from llamasrv.native.kernels import amx, selection
from llamasrv.native.runtime import abort_guard, huge_pages, overrides
from llamasrv.native.runtime.gguf_header import file_bytes, file_versions, read_contents
from llamasrv.native.runtime.handles import Owner
from llamasrv.native.vocab import Vocab


class ModelOptions(PlacementOptions, total=False):
    mmap: Annotated[
        bool | None,
        Field(
            default=None,
            description="Memory-map the model. Default: unless it is small enough to copy into huge pages.",
        ),
    ]
    mlock: Annotated[bool, Field(default=False, description="Lock the weights in RAM, against swapping.")]
    repack: Annotated[
        bool | None,
        Field(default=None, description="Let llama.cpp repack weights for its CPU kernels. Default: unless ours run."),
    ]
    override_kv: Annotated[
        dict[str, bool | int | float | str],
        BeforeValidator(overrides.parse),
        Field(default={}, description="Replace metadata, as KEY=TYPE:VALUE and commas. TYPE: int, float, bool or str."),
    ]


def _string(read: Callable[[Any, int], int]) -> str:
    """The result of a C function that fills a buffer as `snprintf` does."""
    buffer = ctypes.create_string_buffer(max(read(None, 0), 0) + 1)
    read(buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def read_metadata(model: int) -> dict[str, str]:
    """Return the scalar metadata of the model at this address, as text."""
    key, value = raw.llama_model_meta_key_by_index, raw.llama_model_meta_val_str_by_index
    indices = range(raw.llama_model_meta_count(model))
    return {_string(partial(key, model, index)): _string(partial(value, model, index)) for index in indices}


def _params(path: Path, options: ModelOptions, placement: Placement, vocab_only: bool) -> Any:
    params = raw.llama_model_default_params()
    params.vocab_only = vocab_only
    placement.apply(params)
    params.kv_overrides = overrides.as_array(cast(dict[str, str], options["override_kv"]).items())
    is_mapped = options["mmap"]
    if is_mapped is None:
        is_on_cpu = not placement.in_use(options["n_gpu_layers"])
        is_mapped = vocab_only or not (is_on_cpu and huge_pages.should_copy_weights(file_bytes(path)))
    if not vocab_only and huge_pages.are_available():
        params.advising = huge_pages.madvise_callback()  # Not a field: the structure holds only its address.
        params.progress_callback = ctypes.cast(params.advising, ctypes.c_void_p)
    params.load_mode = {
        (True, False): raw.LLAMA_LOAD_MODE_AUTO,
        (True, True): raw.LLAMA_LOAD_MODE_MMAP_MLOCK,
        (False, True): raw.LLAMA_LOAD_MODE_MLOCK,
        (False, False): raw.LLAMA_LOAD_MODE_NONE,
    }[is_mapped, options["mlock"]]
    return params


class Weights(Owner):
    """All of a `Model` but the method that creates a context, so that contexts can depend on it."""

    on_worker_loss: Callable[[LlamasrvError], None] | None = None
    """Fails the callers that wait on this model if an RPC worker is lost. Without it, a loss in a call is fatal."""
    _loads_mtp = False

    def __init__(
        self, path: str | os.PathLike[str], *, vocab_only: bool = False, **options: Unpack[ModelOptions]
    ) -> None:
        options = checked(ModelOptions, options)
        self.path = Path(path)
        if not self.path.is_file():
            raise ModelError(f"There is no model file at {self.path}.")
        self.placement = placement = Placement(options)
        self.gpus = placement.in_use(options["n_gpu_layers"])
        if placement.has_rules:
            Weights(path, vocab_only=True).close()  # Refuses a damaged file, which reading its tensors would abort on.
            placement.check_rules(read_contents(self.path).sizes)
        params = _params(self.path, options, placement, vocab_only)
        params.load_mtp = self._loads_mtp
        self.bytes_by_type: dict[int, int] = {}
        """The size of its weights of each ggml type."""
        files = file_versions(self.path)
        self._overrides = cast(dict[str, str], options["override_kv"])
        log: list[str] = []
        make_params = partial(self._complete_params, params, options["repack"])
        address = self._load(make_params, (options, vocab_only), log if self._overrides else None)
        self._files = files if files == file_versions(self.path) else ()
        """The versions of the files that were loaded. Empty if they changed meanwhile."""
        self._is_repacked: bool = params.use_extra_bufts
        super().__init__(address, raw.llama_model_free, None, *placement.workers)
        # Keeps the file among the process's mappings, where tools such as `profile flame --pid` look for it.
        with self.path.open("rb") as file:
            self._file_mapping = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
        self._vocab_only = vocab_only
        self.vocab = Vocab(self)
        self.metadata = read_metadata(address)
        fault = overrides.find_mistyped(log)
        if not (fault or vocab_only):  # With the vocabulary alone, most keys go unread.
            overrides.warn_of_unused(self._overrides, log, self.metadata)
        self.metadata |= overrides.as_metadata(self._overrides)
        if fault := fault or abort_guard.find_metadata_fault(self.metadata, self.vocab):
            self.close()
            raise ModelError(f"Cannot load {self.path}: {fault}")
        self.architecture = self.metadata.get("general.architecture", "")
        self.chat_template = self.metadata.get("tokenizer.chat_template")
        self.n_ctx_train = raw.llama_model_n_ctx_train(address)
        self.n_embd = raw.llama_model_n_embd_out(address)
        self.n_layer = raw.llama_model_n_layer(address)
        self.n_params = raw.llama_model_n_params(address)
        self.n_bytes = raw.llama_model_size(address)
        self.is_encoder = self.metadata.get(f"{self.architecture}.attention.causal") == "false" or not (
            raw.llama_model_has_decoder(address)
        )
        self.is_diffusion = raw.llama_model_is_diffusion(address)
        self.is_wholly_on_gpus = placement.is_wholly_on_gpus(self.n_layer)
        self.uploads_weights = not self.is_wholly_on_gpus and any(gpu.is_discrete for gpu in self.gpus)
        """Whether each long batch first copies the weights that are in RAM to a GPU."""
        self.n_swa = raw.llama_model_n_swa(address)
        """The width of the attention window, or 0 if attention sees everything."""
        self.is_recurrent = raw.llama_model_is_recurrent(address) or raw.llama_model_is_hybrid(address)
        """Whether some layers keep a running state, which cannot be rolled back."""

    def gpu_memory(self) -> dict[str, tuple[int, int]]:
        """Return the bytes that all processes use on each of its local GPUs, and the total. Any thread may call it."""
        now = (machine.gpu(gpu.address) for gpu in self.gpus if gpu.backend != "RPC")
        return {gpu.device: (gpu.total_bytes - gpu.free_bytes, gpu.total_bytes) for gpu in now}

    def has_per_sequence_attention(self, flash_attn: bool | None) -> bool:
        """Return whether attention can keep to each sequence's own cells on all of its devices, as a CPU's can."""
        return attention.is_per_sequence(self.gpus, flash_attn)

    def _complete_params(self, params: Any, repack: bool | None) -> Any:
        """Set the fields of `params` that depend on the file's tensors, and return them."""
        with suppress(ModelError):  # The load itself then says what is wrong with the file.
            if not params.vocab_only:
                self.bytes_by_type = read_contents(self.path).bytes_by_type
        if repack is None:  # Our kernels cannot read weights that are repacked.
            repack = not (self.bytes_by_type and selection.covers_most(self.bytes_by_type))
        if repack and not params.vocab_only:
            amx.disable_if_broken()
        params.use_extra_bufts = repack
        return params

    def _load(self, make_params: Callable[[], Any], settings: object, log: list[str] | None) -> int:
        loading = Future[int]()
        self.on_worker_loss = loading.set_exception
        for worker in self.placement.workers:
            worker.users.add(self)
        try:
            address = abort_guard.load(self.path, make_params, settings, loading, log)
        except BaseException as error:
            self._release_workers()
            if isinstance(error, ModelError):
                raise overrides.blamed(error, self._overrides) from None
            raise
        self.on_worker_loss = None
        return address

    def close(self) -> None:
        super().close()
        self._file_mapping.close()
        self._release_workers()

    def _release_workers(self) -> None:
        """Drop the RPC workers. Each serves one process at a time, and disconnects when its last user lets go."""
        if not self.why_closed:  # After a loss, a call may still be waiting for one.
            while self.placement.workers:
                self.placement.workers.pop().users.discard(self)
            self.on_worker_loss = None

    def _handle_worker_loss(self, reason: str) -> None:
        """Fail the waiting callers and close the model, after the loss of an RPC worker."""
        self.why_closed = reason
        if self.on_worker_loss:
            self.on_worker_loss(DecodeError(reason))
        if self._held:
            self.close()
