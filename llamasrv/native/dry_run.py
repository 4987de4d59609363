"""Asks llama.cpp how large a model's KV cache and recurrent state would be, without allocating anything.

Which layers keep what differs from one architecture to the next, and much of it is not in the metadata. So the model
and a context are created with `no_alloc`, as llama.cpp's own `--fit` does. Its memory breakdown has only a C++
interface, so the sizes are read from its log.
"""

from __future__ import annotations

import ctypes
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from llamasrv._options import checked
from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.context import DEFAULT_BATCH, ContextOptions, context_params
from llamasrv.native.runtime import abort_guard, logs, overrides
from llamasrv.native.runtime.gguf_header import FileVersion, file_versions
from llamasrv.native.weights import Weights

# llama.cpp rounds a KV cache up to a multiple of this many cells.
CELL_PADDING = 256
# The context length of a dry run. The log has hundredths of a MiB, which at this length is under a byte a token.
PROBE_TOKENS = 2**14
# A sliding window's cache counts as growing with the context if it is larger than this. Each cell takes real memory.
MAX_PROBE_TOKENS = 2**20

_LAYER = re.compile(r"llama_\w+[:,] layer +(\d+): dev = ")
_WINDOW = re.compile(r"llama_\w+: creating +SWA KV cache, size = (\d+) cells")
_SIZE = re.compile(r"(llama_\w+): (?:.*, )?size = +([\d.]+) MiB")


class ModelFile(NamedTuple):
    """What a dry run needs to know of a GGUF beforehand."""

    path: Path
    architecture: str
    n_vocab: int
    has_tensors: bool
    overrides: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, model: Weights) -> ModelFile:
        """Describe a model's file. One that was loaded with `vocab_only` will do."""
        return cls(model.path, model.architecture, model.vocab.size, model.n_bytes > 0, tuple(model._overrides.items()))


class CachePart(NamedTuple):
    """One of a context's caches: full attention, a sliding window or recurrent state."""

    layers: tuple[int, ...]
    """The layers that have a share of it, taken as equal. Empty if llama.cpp does not name them."""
    bytes_per_token: float = 0
    max_tokens: float = math.inf
    fixed_bytes: float = 0

    def size(self, n_ctx: int) -> float:
        cells = math.ceil(n_ctx / CELL_PADDING) * CELL_PADDING
        return self.fixed_bytes + self.bytes_per_token * min(cells, self.max_tokens)

    def fraction(self, layer_shares: Sequence[float]) -> float:
        """Return how much of it is on a device that has these shares of the model's layers."""
        layers = self.layers or range(len(layer_shares))
        return sum(layer_shares[layer] for layer in layers if layer < len(layer_shares)) / max(1, len(layers))


@dataclass(frozen=True)
class CacheSize:
    """The size of a model's KV cache and recurrent state, at any context length."""

    parts: tuple[CachePart, ...]
    has_rollback: bool = False
    """Whether its recurrent state can be kept after each of several tokens, so that those can be taken back."""

    def with_rollback(self, n_tokens: int) -> CacheSize:
        """Return the size with a snapshot of the recurrent state for each of `n_tokens`."""
        copies = 1 + n_tokens * self.has_rollback
        return replace(self, parts=tuple(part._replace(fixed_bytes=part.fixed_bytes * copies) for part in self.parts))

    def at(self, n_ctx: int, layer_shares: Sequence[float] | None = None) -> float:
        """Return the bytes for `n_ctx` tokens: all of them, or those on a device with these shares of the layers."""
        return sum(
            part.size(n_ctx) * (1 if layer_shares is None else part.fraction(layer_shares)) for part in self.parts
        )


def cache_size(file: ModelFile, options: Mapping[str, Any]) -> CacheSize:
    """Return the cache's size for these `ContextOptions`, whatever their `n_ctx`. Cached until the file changes."""
    return _cache_size(file, file_versions(file.path), tuple(sorted(options.items())))


@lru_cache(maxsize=256)
def _cache_size(file: ModelFile, _versions: tuple[FileVersion, ...], given: tuple[tuple[str, Any], ...]) -> CacheSize:
    options = checked(ContextOptions, dict(given))
    return abort_guard.run(file.path, partial(_dry_run, file, options), ("dry run", given, file), Future())


def _dry_run(file: ModelFile, options: ContextOptions) -> CacheSize:
    with ExitStack() as stack:
        lines, errors = stack.enter_context(logs.captured_lines()), stack.enter_context(logs.captured_errors())
        # The tokenizer would take most of the time, but an architecture with a padded vocabulary cannot do without.
        if not (model := _load(file, stack, _no_tokenizer(file))):
            errors.clear()
            model = _load(file, stack)
        if not model:
            raise ModelError(logs.reason(errors))
        stack.callback(raw.llama_model_free, model)
        if raw.llama_model_has_encoder(model) and raw.llama_model_has_decoder(model):
            return CacheSize(())  # `Context` refuses it by name, and llama.cpp may crash on such a context.
        # Long enough for a sliding window's cache to reach its full size.
        n_batch = options["n_batch"] or DEFAULT_BATCH
        window = raw.llama_model_n_swa(model) * options["n_seq"] + n_batch
        n_ctx = min(MAX_PROBE_TOKENS, (window // PROBE_TOKENS + 2) * PROBE_TOKENS)
        options = options | {"n_ctx": n_ctx, "n_threads": 1, "n_outputs": n_batch}
        params = context_params(options, n_ctx, is_encoder=False)
        params.n_rs_seq = int(n_batch > 2 and raw.llama_model_is_hybrid(model))
        if not (context := raw.llama_init_from_model(model, params)):
            raise ModelError(f"no context can be created with these options: {logs.reason(errors)}")
        n_snapshots = raw.llama_n_rs_seq(context)
        raw.llama_free(context)
        parts = (part._replace(fixed_bytes=part.fixed_bytes / (1 + n_snapshots)) for part in _parts(lines, n_ctx))
        return CacheSize(tuple(parts), has_rollback=bool(n_snapshots))


def _no_tokenizer(file: ModelFile) -> list[tuple[str, str]]:
    """Return the metadata overrides that replace the tokenizer with as many blank tokens."""
    return [("tokenizer.ggml.model", "str:none"), (f"{file.architecture}.vocab_size", f"int:{file.n_vocab}")]


def _load(file: ModelFile, stack: ExitStack, more_overrides: Iterable[tuple[str, str]] = ()) -> Any:
    """Load a model on the CPU without its weights. Returns its address, or None."""
    params = raw.llama_model_default_params()
    params.no_alloc, params.load_mode, params.use_extra_bufts = True, raw.LLAMA_LOAD_MODE_NONE, False
    params.n_gpu_layers, params.devices = 0, (ctypes.c_void_p * 1)()
    params.kv_overrides = overrides.as_array([*more_overrides, *file.overrides])
    stack.callback(lambda: params)  # The model keeps pointers into its arrays.
    if file.has_tensors:
        return raw.llama_model_load_from_file(os.fsencode(file.path), params)
    # llama.cpp can make up the tensors from the metadata, though it then takes every optional one to be there.
    if not (header := raw.gguf_init_from_file(os.fsencode(file.path), raw.gguf_init_params(no_alloc=True))):
        return None
    stack.callback(raw.gguf_free, header)
    return raw.llama_model_init_from_user(header, None, None, params)


def _parts(lines: Iterable[str], n_ctx: int) -> Iterator[CachePart]:
    """Yield the caches in the log of a context of `n_ctx` tokens. Each logs its layers, and then its size."""
    layers: list[int] = []
    window = n_ctx
    for line in lines:
        if found := _LAYER.match(line):
            layers.append(int(found[1]))
        elif found := _WINDOW.match(line):
            window = int(found[1])
        elif found := _SIZE.match(line):
            size = float(found[2]) * 2**20
            if found[1] != "llama_kv_cache":
                yield CachePart(tuple(layers), fixed_bytes=size)
            else:
                yield CachePart(tuple(layers), size / window, window if window < n_ctx else math.inf)
            layers, window = [], n_ctx
