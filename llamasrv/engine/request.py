"""What the engine is asked to generate."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from llamasrv.constraints.base import Constraint
from llamasrv.engine.kv.media_spans import TEXT, MediaSpans, Span
from llamasrv.engine.output.detokenizer import StopChecker
from llamasrv.native import Context
from llamasrv.native.context import Floats
from llamasrv.native.lora import Adapter
from llamasrv.native.sampling.sampler import BatchSampler


class TileFeed(NamedTuple):
    """How one tile of an image gets into the KV cache."""

    encode: Callable[[], Future[Floats]]
    """Starts to compute its embeddings, on another thread."""
    decode: Callable[[Floats, Context, int, slice], None]
    """Decodes a slice of those embeddings into a sequence, in a batch of their own."""


@dataclass(frozen=True)
class Prompt:
    """Token ids, among which negative ones are placeholders for images."""

    tokens: Sequence[int]
    spans: MediaSpans = TEXT
    feeds: Mapping[Span, TileFeed] = field(default_factory=dict)
    has_causal_tiles: bool = False
    """Whether a tile may be cut into chunks of any size, as text may."""


@dataclass(frozen=True)
class Request:
    """Validated, rendered, tokenized and compiled: nothing in it can be refused any more."""

    prompt: Prompt
    sampler: BatchSampler
    """Shared by all choices and never used itself. Each makes its own from it, when it first samples."""
    seed: int | None
    max_tokens: int
    """Already limited to what is left of the context length."""
    stop: Callable[[], StopChecker] | None = None
    logprobs: int | None = None
    """How many top logprobs to report with each token's logprob; None reports nothing."""
    score_prompt: bool = False
    """Whether the prompt's tokens get logprobs too."""
    score_start: int = 0
    """The first of them that does."""
    reports_progress: bool = False
    constraint: Callable[[], Constraint] | None = None
    edits_logits: bool = False
    """Whether the constraint does more than forbid tokens, so that no mask of it may be skipped."""
    visible: frozenset[int] = frozenset()
    """The control tokens that appear in the text."""
    prediction: Sequence[int] = ()
    """The predicted output, as a source of draft tokens."""
    scope: Hashable = None
    """The cache salt."""
    adapter: Adapter | None = None
    reuse_prefix: bool = True
    """If false, all of the prompt is computed, whatever is cached. Later requests can still reuse it."""
