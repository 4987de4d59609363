"""Reads what a GGUF says about its model, without loading its weights or its tokenizer."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.runtime import abort_guard, logs, overrides
from llamasrv.native.runtime.gguf_header import Contents, FileVersion, file_versions, read_contents
from llamasrv.native.speculative.heads import HEAD_ARCHITECTURES, MTP_ARCHITECTURES
from llamasrv.native.weights import read_metadata

T = TypeVar("T")
Overrides = tuple[tuple[str, str], ...]

# A model that states no context length is taken to have this one.
_UNSTATED_CONTEXT = 2048


class ModelKind(Enum):
    GENERATOR = auto()
    EMBEDDER = auto()
    """Also a reranker."""
    DIFFUSION = auto()
    HEAD = auto()
    """A draft head in a file of its own, which cannot run without its target."""


@dataclass(frozen=True)
class Header:
    """A model's file. Two are equal while the file and its overrides are the same."""

    path: Path
    versions: tuple[FileVersion, ...]
    overrides: Overrides
    contents: Contents = field(compare=False)
    metadata: Mapping[str, str] = field(compare=False)
    kind: ModelKind
    is_recurrent: bool
    has_fixed_state: bool
    """Whether each sequence has a recurrent state or a sliding window, however short it is."""

    @property
    def architecture(self) -> str:
        return self.contents.architecture

    @property
    def n_bytes(self) -> int:
        return sum(self.contents.sizes.values())

    @property
    def n_ctx_train(self) -> int:
        return metadata_number(self.metadata, "context_length") or _UNSTATED_CONTEXT

    @property
    def n_layer(self) -> int:
        """Its layers as `n_gpu_layers` counts them, which is with any MTP layers."""
        return metadata_number(self.metadata, "block_count")

    @property
    def n_mtp_layers(self) -> int:
        return metadata_number(self.metadata, "nextn_predict_layers")

    @property
    def n_own_layers(self) -> int:
        """The layers that have tensors in this file."""
        return len({name.split(".")[1] for name in self.contents.sizes if name.startswith("blk.")})

    @property
    def has_mtp(self) -> bool:
        """Whether it has MTP layers that llama.cpp can run."""
        return self.contents.has_mtp_weights and self.architecture in MTP_ARCHITECTURES


def metadata_number(metadata: Mapping[str, str], key: str) -> int:
    """Return the integer at `<architecture>.<key>`, or 0 if there is none."""
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}", "")
    return int(value) if value.isdecimal() else 0


def read_header(path: Path, override_kv: Mapping[str, Any] | None = None) -> Header:
    """Read a GGUF's header. It is cached until the file changes."""
    return _cached_header(path, file_versions(path), tuple((override_kv or {}).items()))


def guarded(path: Path, given: Overrides, work: Callable[[], T], settings: object) -> T:
    """Return the result of `work`, which reads a file that llama.cpp might abort on."""
    try:
        return abort_guard.run(path, work, (settings, given), Future())
    except ModelError as error:
        raise overrides.blamed(error, given) from None


@contextmanager
def hollow_model(
    path: Path, given: Overrides, *, devices: Sequence[int] = (), has_mtp: bool = False, vocab_only: bool = False
) -> Iterator[int]:
    """Load a model without its weights, as llama.cpp's own `--fit` does, and yield its address."""
    contents = read_contents(path)
    params = raw.llama_model_default_params()
    params.no_alloc, params.load_mode, params.use_extra_bufts = True, raw.LLAMA_LOAD_MODE_NONE, False
    params.n_gpu_layers, params.devices = -1 if devices else 0, (ctypes.c_void_p * (len(devices) + 1))(*devices)
    params.load_mtp, params.vocab_only = has_mtp, vocab_only
    blank_tokens = [
        ("tokenizer.ggml.model", "str:none"),
        (f"{contents.architecture}.vocab_size", f"int:{contents.n_vocab}"),
    ]
    with ExitStack() as stack:
        # The tokenizer would take most of the time, but an architecture with a padded vocabulary cannot do without.
        for more in (blank_tokens, []):
            params.kv_overrides = overrides.as_array([*more, *given])
            with logs.captured_errors() as errors:
                model = _load(path, params, stack, has_tensors=bool(contents.sizes))
            if model:
                stack.callback(raw.llama_model_free, model)
                yield model
                return
        raise ModelError(logs.reason(errors))


def _load(path: Path, params: Any, stack: ExitStack, *, has_tensors: bool) -> Any:
    if has_tensors or params.vocab_only:
        return raw.llama_model_load_from_file(os.fsencode(path), params)
    # llama.cpp can make up the tensors from the metadata, though it then takes every optional one to be there.
    if not (header := raw.gguf_init_from_file(os.fsencode(path), raw.gguf_init_params(no_alloc=True))):
        return None
    stack.callback(raw.gguf_free, header)
    return raw.llama_model_init_from_user(header, None, None, params)


@lru_cache(maxsize=64)
def _cached_header(path: Path, versions: tuple[FileVersion, ...], given: Overrides) -> Header:
    return guarded(path, given, partial(_read, path, versions, given), "header")


def _read(path: Path, versions: tuple[FileVersion, ...], given: Overrides) -> Header:
    contents = read_contents(path)
    is_head = contents.lacks_trunk or contents.architecture in HEAD_ARCHITECTURES
    with logs.captured_lines(), hollow_model(path, given, vocab_only=is_head) as model:
        metadata = read_metadata(model) | overrides.as_metadata(dict(given))
        has_pooling = metadata.get(f"{contents.architecture}.pooling_type", "0") != "0"
        is_causal = metadata.get(f"{contents.architecture}.attention.causal") != "false"
        kind = ModelKind.GENERATOR
        if is_head or raw.llama_model_is_diffusion(model):
            kind = ModelKind.HEAD if is_head else ModelKind.DIFFUSION
        elif has_pooling or not (is_causal and raw.llama_model_has_decoder(model)):
            kind = ModelKind.EMBEDDER
        is_recurrent = raw.llama_model_is_recurrent(model) or raw.llama_model_is_hybrid(model)
        has_fixed_state = is_recurrent or raw.llama_model_n_swa(model) > 0
    return Header(path, versions, given, contents, metadata, kind, is_recurrent, has_fixed_state)
