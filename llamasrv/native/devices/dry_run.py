"""Asks llama.cpp how large a context's caches and compute buffers would be, without allocating them.

Which layers keep what differs from one architecture to the next, and much of it is not in the metadata. So a context
is created on a model without weights. llama.cpp's memory breakdown has only a C++ interface, so its log is read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from llamasrv._options import checked
from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.context import ContextOptions, context_params
from llamasrv.native.header import Header, guarded, hollow_model
from llamasrv.native.runtime import logs
from llamasrv.native.speculative.contexts import DRAFT_OUTPUTS, usable_rollback

# llama.cpp rounds a KV cache up to a multiple of this many cells.
CELL_PADDING = 256
# The context length of a dry run. The log has hundredths of a MiB, which at this length is under a byte a token.
PROBE_TOKENS = 2**14
# A sliding window's cache counts as growing with the context if it is larger than this. Each cell takes real memory.
MAX_PROBE_TOKENS = 2**20

_LAYER = re.compile(r"llama_\w+[:,] layer +(\d+): dev = ")
_WINDOW = re.compile(r"llama_\w+: creating +SWA KV cache, size = (\d+) cells")
_SIZE = re.compile(r"(llama_\w+): (?:.*, )?size = +([\d.]+) MiB")
_COMPUTE = re.compile(r"\w+: +(\S+) compute buffer size = +([\d.]+) MiB")


class Shape(NamedTuple):
    """What decides the size of a context, besides its length."""

    n_batch: int
    n_seq: int
    flash_attn: bool | None = None
    type_k: str = "f16"
    type_v: str = "f16"
    max_rollback: int = 0
    has_mtp: bool = False
    embeds: bool = False
    devices: tuple[int, ...] = ()
    """The addresses of the GPUs that compute it, since each backend has its own kind of attention."""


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
class Line:
    """A size that grows with the context length."""

    base: float = 0
    per_token: float = 0

    def at(self, n_ctx: int) -> float:
        return self.base + self.per_token * n_ctx


@dataclass(frozen=True)
class ContextSize:
    """The size of a context of one shape, at any length."""

    shape: Shape
    parts: tuple[CachePart, ...] = ()
    compute: Line = field(default_factory=Line)
    """The compute buffer of each device that runs the graph."""
    host_compute: Line = field(default_factory=Line)
    """The inputs and masks that stay in RAM beside a GPU."""
    max_rollback: int = 0
    """The snapshots that it keeps of its recurrent state."""
    mtp: ContextSize | None = None

    def cache(self, n_ctx: int) -> float:
        return sum(part.size(n_ctx) for part in self.parts)

    @property
    def state_per_sequence(self) -> float:
        return sum(part.fixed_bytes for part in self.parts) / self.shape.n_seq / (1 + self.max_rollback)

    @property
    def window_per_sequence(self) -> float:
        windows = (part for part in self.parts if part.max_tokens < math.inf)
        return (
            sum(part.bytes_per_token * max(0, part.max_tokens - self.shape.n_batch) for part in windows)
            / self.shape.n_seq
        )

    def of_layers(self, count: int) -> ContextSize:
        """Return the size of a context with `count` layers of full attention, as wide as the widest here."""
        widest = max((part.bytes_per_token / (len(part.layers) or 1) for part in self.parts), default=0)
        return replace(self, parts=(CachePart((), count * widest),))


def output_rows(n_seq: int) -> int:
    """Return the rows of logits in the engine's batches, which leaves room for drafts."""
    return max(DRAFT_OUTPUTS, 2 * n_seq)


@lru_cache(maxsize=256)
def context_size(header: Header, shape: Shape) -> ContextSize:
    """Return the size of a context. The model must not be a draft head, on whose graph llama.cpp would crash."""
    return guarded(header.path, header.overrides, partial(_dry_run, header, shape), shape)


def _dry_run(header: Header, shape: Shape) -> ContextSize:
    hollow = hollow_model(header.path, header.overrides, devices=shape.devices, has_mtp=shape.has_mtp)
    with logs.captured_lines(), hollow as model:
        if raw.llama_model_has_encoder(model) and raw.llama_model_has_decoder(model):
            return ContextSize(shape)  # `Context` refuses it by name, and llama.cpp may crash on such a context.
        # The longer context lets a sliding window's cache reach its full size.
        window = raw.llama_model_n_swa(model) * shape.n_seq + shape.n_batch
        short = math.ceil(shape.n_batch / CELL_PADDING) * CELL_PADDING
        long = min(MAX_PROBE_TOKENS, (window // PROBE_TOKENS + 2) * PROBE_TOKENS)
        (few, _), (many, max_rollback) = (_logs(model, shape, n_ctx) for n_ctx in (short, long))
    sizes = []
    for first, second in zip(few, many, strict=True):
        pairs = zip(_compute_bytes(first), _compute_bytes(second), strict=True)
        slopes = [(size, max(0, larger - size) / (long - short)) for size, larger in pairs]
        compute, host = (Line(max(0, size - slope * short), slope) for size, slope in slopes)
        sizes.append(ContextSize(shape, tuple(_parts(second, long)), compute, host, max_rollback))
    return replace(sizes[0], mtp=sizes[1] if shape.has_mtp else None)


def _logs(model: int, shape: Shape, n_ctx: int) -> tuple[list[list[str]], int]:
    """Return the log of creating a context and then its MTP context, if any, and the snapshots that the first keeps."""
    given = {name: value for name, value in shape._asdict().items() if name in ContextOptions.__annotations__}
    given |= {"n_ctx": n_ctx, "n_threads": 1, "n_outputs": output_rows(shape.n_seq), "embeddings": shape.embeds}
    params = context_params(checked(ContextOptions, given), n_ctx, is_encoder=False)
    params.n_rs_seq = usable_rollback(shape.max_rollback, params)
    with ExitStack() as stack:
        target, lines = _create(model, params, stack)
        found = [lines]
        if shape.has_mtp:
            given |= {"type_k": "f16", "type_v": "f16", "n_outputs": DRAFT_OUTPUTS}
            params = context_params(checked(ContextOptions, given), n_ctx, is_encoder=False)
            params.ctx_type, params.ctx_other = raw.LLAMA_CONTEXT_TYPE_MTP, target
            found.append(_create(model, params, stack)[1])
        return found, raw.llama_n_rs_seq(target)


def _create(model: int, params: Any, stack: ExitStack) -> tuple[int, list[str]]:
    with logs.captured_lines() as lines, logs.captured_errors() as errors:
        if not (context := raw.llama_init_from_model(model, params)):
            raise ModelError(f"no context can be created with these options: {logs.reason(errors)}")
    stack.callback(raw.llama_free, context)
    return context, lines


def _compute_bytes(lines: Iterable[str]) -> tuple[float, float]:
    """Return the largest compute buffer of a device, and those in RAM beside it. With no GPU, the CPU is the device."""
    sizes = {found[1]: float(found[2]) * 2**20 for found in map(_COMPUTE.match, lines) if found}
    host = sum(sizes.pop(name) for name in list(sizes) if name == "CPU" or name.endswith("_Host"))
    return (max(sizes.values()), host) if sizes else (host, 0)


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
