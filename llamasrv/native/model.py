"""A loaded GGUF."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

from pydantic import Field, with_config

from llamasrv.errors import DecodeError, LlamasrvError, ModelError
from llamasrv.native import _damage, _huge_pages, raw
from llamasrv.native._devices import Placement
from llamasrv.native._files import file_bytes, tensor_bytes
from llamasrv.native._options import STRICT_KEYS, checked
from llamasrv.native._owner import Owner
from llamasrv.native.context import Context, ContextOptions
from llamasrv.native.placement import PlacementOptions
from llamasrv.native.vocab import Vocab


@with_config(STRICT_KEYS)
class ModelOptions(PlacementOptions, total=False):
    mmap: Annotated[
        bool | None,
        Field(default=None, description="Map the file. Default: unless it is small enough to copy into huge pages."),
    ]
    mlock: Annotated[bool, Field(default=False, description="Keep the weights from being swapped out.")]


def _string(read: Callable[[Any, int], int]) -> str:
    """The result of a C function that fills a buffer as `snprintf` does."""
    buffer = ctypes.create_string_buffer(max(read(None, 0), 0) + 1)
    read(buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def _params(path: Path, options: ModelOptions, placement: Placement, vocab_only: bool) -> Any:
    params = raw.llama_model_default_params()
    params.vocab_only = vocab_only
    placement.apply(params)
    is_mapped = options["mmap"]
    if is_mapped is None:
        is_on_cpu = not placement.in_use(options["n_gpu_layers"])
        is_mapped = vocab_only or not (is_on_cpu and _huge_pages.are_worth_a_copy(file_bytes(path)))
    if not vocab_only and _huge_pages.are_offered():
        params.advising = _huge_pages.advising_callback()  # Not a field: the structure holds only its address.
        params.progress_callback = ctypes.cast(params.advising, ctypes.c_void_p)
    params.load_mode = {
        (True, False): raw.LLAMA_LOAD_MODE_AUTO,
        (True, True): raw.LLAMA_LOAD_MODE_MMAP_MLOCK,
        (False, True): raw.LLAMA_LOAD_MODE_MLOCK,
        (False, False): raw.LLAMA_LOAD_MODE_NONE,
    }[is_mapped, options["mlock"]]
    return params


class Model(Owner):
    """The weights and vocabulary of a GGUF file. For a split model, give the first part."""

    _on_loss: Callable[[LlamasrvError], None] | None = None
    """Ends the wait of all who wait for a call on this model. Without it, losing a worker in a call is fatal."""

    def __init__(
        self, path: str | os.PathLike[str], *, vocab_only: bool = False, **options: Unpack[ModelOptions]
    ) -> None:
        options = checked(ModelOptions, options)
        self.path = Path(path)
        if not self.path.is_file():
            raise ModelError(f"There is no model file at {self.path}.")
        self._placement = placement = Placement(options)
        self._gpus = placement.in_use(options["n_gpu_layers"])
        if placement.has_rules:
            Model(path, vocab_only=True).close()  # Refuses a damaged file, which reading its tensors would abort on.
            placement.check_rules(tensor_bytes(self.path))
        params = _params(self.path, options, placement, vocab_only)
        address = self._load(params)
        super().__init__(address, raw.llama_model_free, None, *placement.workers)
        # Keeps the file among the process's mappings, where tools such as `profile flame --pid` look for it.
        with self.path.open("rb") as file:
            self._name_tag = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
        self._vocab_only = vocab_only
        self.vocab = Vocab(self)
        self.metadata = {
            _string(partial(raw.llama_model_meta_key_by_index, address, index)): _string(
                partial(raw.llama_model_meta_val_str_by_index, address, index)
            )
            for index in range(raw.llama_model_meta_count(address))
        }
        if fault := _damage.latent_fault(self.metadata, self.vocab):
            self.close()
            raise ModelError(f"Cannot load {self.path}: {fault}")
        self.architecture = self.metadata.get("general.architecture", "")
        self.chat_template = self.metadata.get("tokenizer.chat_template")
        self.n_ctx_train = raw.llama_model_n_ctx_train(address)
        self.n_embd = raw.llama_model_n_embd_out(address)
        self.n_layer = raw.llama_model_n_layer(address)
        self.n_params = raw.llama_model_n_params(address)
        self.n_bytes = raw.llama_model_size(address)
        self._is_encoder = self.metadata.get(f"{self.architecture}.attention.causal") == "false" or not (
            raw.llama_model_has_decoder(address)
        )
        self.n_swa = raw.llama_model_n_swa(address)
        """The width of the attention window, or 0 if attention sees everything."""
        self.is_recurrent = raw.llama_model_is_recurrent(address) or raw.llama_model_is_hybrid(address)
        """Whether some layers keep a running state, which cannot be rewound."""

    def _load(self, params: Any) -> int:
        loading = Future[int]()
        self._on_loss = loading.set_exception
        for worker in self._placement.workers:
            worker.users.add(self)
        try:
            address = _damage.load(self.path, params, loading)
        except BaseException:
            self._leave_workers()
            raise
        self._on_loss = None
        return address

    def close(self) -> None:
        super().close()
        self._name_tag.close()
        self._leave_workers()

    def _leave_workers(self) -> None:
        """Each serves one process at a time, and is let go with the last handle that needs it."""
        if not self._why_closed:  # After a loss, a call may still be waiting for one.
            while self._placement.workers:
                self._placement.workers.pop().users.discard(self)
            self._on_loss = None

    def _lose(self, reason: str) -> None:
        self._why_closed = reason
        if self._on_loss:
            self._on_loss(DecodeError(reason))
        if self._held:
            self.close()

    def context(self, **options: Unpack[ContextOptions]) -> Context:
        """A new KV cache to decode with."""
        return Context(self, **options)
