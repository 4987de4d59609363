"""Embeddings and reranking. Nothing is generated, so there is no scheduler: inputs are only packed into batches."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from numbers import Integral
from typing import Any, Literal, Unpack, get_args

import numpy as np
from numpy.typing import NDArray

from llamasrv import native
from llamasrv.errors import ClosedError, ContextOverflowError, RequestError
from llamasrv.models import resolve
from llamasrv.models.pairs import encode_pair
from llamasrv.native import _threads, raw
from llamasrv.native._options import checked
from llamasrv.native._owner import Closing
from llamasrv.native.context import DEFAULT_CONTEXT
from llamasrv.native.model import ModelOptions

Floats = NDArray[np.float32]
Tokens = list[int]
Inputs = str | Sequence[int] | Iterable[str | Sequence[int]]
Pooling = Literal["mean", "cls", "last", "rank"]
UsageCallback = Callable[[int], object]

# Attention costs the square of a whole pack, though its inputs cannot see each other. A GPU has that to spare.
_CPU_PACK_TOKENS = 256
_PACK_SEQUENCES = 64
# No real text has more characters to a token, so a longer one is refused without being tokenized.
_CHARACTERS_PER_TOKEN = 256


class Embedder(Closing):
    """An embedding model or a reranker. Threads and event loops may share one, and take turns batch by batch.

    `pooling` overrides the model's own, and is needed if it has none. `n_ctx` is the most tokens in one input.
    `n_batch` is how many tokens of short inputs are packed into one forward pass. `options` load and place the
    model as they do for `LLM`, except that by default every layer is offloaded.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        pooling: Pooling | None = None,
        n_ctx: int | None = None,
        n_batch: int | None = None,
        n_threads: int | None = None,
        own_kernels: bool = True,
        **options: Unpack[ModelOptions],
    ) -> None:
        if n_batch is not None and not (isinstance(n_batch, int) and n_batch > 0):
            raise RequestError(f"n_batch must be a positive integer, not {n_batch!r}.", "n_batch")
        options = checked(ModelOptions, options)
        self.path = resolve(model)
        self.model = native.Model(self.path, **options)
        try:
            self.pooling = _pooling(self.model, pooling)
            self._context = _context(self.model, self.pooling, n_ctx, n_threads=n_threads, own_kernels=own_kernels)
        except BaseException:
            self.model.close()
            raise
        self.n_ctx = self._context.n_ctx
        self.n_embd: int = self.model.n_embd
        self._pack_tokens = min(n_batch or (self.n_ctx if self.model._gpus else _CPU_PACK_TOKENS), self.n_ctx)
        self._batch = native.Batch(self._context)
        self._worker = ThreadPoolExecutor(1, "llamasrv-embedder")

    def embed(
        self,
        texts: Inputs,
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        on_usage: UsageCallback | None = None,
    ) -> Floats:
        """One row for each text or list of token ids. A lone text or list of ids gives a lone row, of one dimension.

        `dimensions` keeps only the leading components. `on_usage` is called once, with the number of input tokens.
        """
        inputs, finish = self._plan_embedding(texts, dimensions, normalize)
        return finish(self._compute(inputs, on_usage))

    def rerank(self, query: str, texts: Iterable[str], *, on_usage: UsageCallback | None = None) -> Floats:
        """The model's score for each text, in input order. Higher is more relevant to `query`."""
        return _scores(self._compute(self._pairs(query, texts), on_usage))

    @property
    def aio(self) -> AsyncEmbedder:
        """The same calls, to await."""
        return AsyncEmbedder(self)

    def close(self) -> None:
        """Free the model. Calls under way raise `ClosedError` after their present batch. Closing twice is harmless."""
        self.model.close()
        self._leave_cores()
        self._worker.shutdown()

    def _plan_embedding(
        self, texts: Inputs, dimensions: int | None, normalize: bool
    ) -> tuple[list[Tokens], Callable[[list[Floats]], Floats]]:
        self.model._check_open(self)
        if self.pooling == "rank":
            raise RequestError(
                f"{self.path.name} is a reranker and gives no embeddings. Use an embedding model.", "model"
            )
        if dimensions is not None and not (isinstance(dimensions, Integral) and 1 <= dimensions <= self.n_embd):
            raise RequestError(f"dimensions must be from 1 to {self.n_embd}, not {dimensions!r}.", "dimensions")
        items = [texts] if isinstance(texts, str) else _listed(texts)
        are_ids = bool(items) and isinstance(items[0], Integral)
        lone = are_ids or isinstance(texts, str)
        inputs = [self._tokens(item, index) for index, item in enumerate([items] if are_ids else items)]

        def finish(pooled: list[Floats]) -> Floats:
            rows = np.array(pooled, np.float32).reshape(-1, self.n_embd)[:, :dimensions].copy()
            if normalize:
                rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
            return rows[0] if lone else rows

        return inputs, finish

    def _tokens(self, item: Any, index: int) -> Tokens:
        if isinstance(item, str):
            self._check_characters(len(item), index)
            return self._fitting(self.model.vocab.encode(item), index)
        if isinstance(item, bytes | bytearray) or not isinstance(item, Sequence | np.ndarray):
            raise RequestError(
                f"Input {index} must be text or a list of token ids, not {type(item).__name__}.", "texts"
            )
        return self._fitting(self.model.vocab.check(item), index)

    def _pairs(self, query: str, texts: Iterable[str]) -> list[Tokens]:
        self.model._check_open(self)
        if self.pooling != "rank":
            raise RequestError(
                f"{self.path.name} is an embedding model and cannot rerank. "
                "Use a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2.",
                "model",
            )
        if not isinstance(query, str):
            raise RequestError(f"The query must be text, not {type(query).__name__}.", "query")
        pairs = []
        for index, text in enumerate(_listed(texts)):
            if not isinstance(text, str):
                raise RequestError(f"Input {index} must be text, not {type(text).__name__}.", "texts")
            self._check_characters(len(query) + len(text), index)
            pairs.append(self._fitting(encode_pair(self.model, query, text), index))
        return pairs

    def _check_characters(self, count: int, index: int) -> None:
        if count > self.n_ctx * _CHARACTERS_PER_TOKEN:
            raise self._overflow(index, f"{count} characters")

    def _fitting(self, tokens: Tokens, index: int) -> Tokens:
        if not tokens:
            raise RequestError(f"Input {index} is empty.", "texts")
        if len(tokens) > self.n_ctx:
            raise self._overflow(index, f"{len(tokens)} tokens")
        return tokens

    def _overflow(self, index: int, size: str) -> ContextOverflowError:
        what = f"input {index} and the query have" if self.pooling == "rank" else f"input {index} has"
        fix = "Shorten or split it" + (", or raise n_ctx." if self.n_ctx < self.model.n_ctx_train else ".")
        return ContextOverflowError(
            f"This model's maximum context length is {self.n_ctx} tokens, but {what} {size}. {fix}", "texts"
        )

    def _compute(self, inputs: list[Tokens], on_usage: UsageCallback | None) -> list[Floats]:
        return [row for future in self._submit(inputs, on_usage) for row in future.result()]

    def _submit(self, inputs: list[Tokens], on_usage: UsageCallback | None) -> Iterator[Future[list[Floats]]]:
        """Queue a pack only when the last is done, so that callers take turns and one that leaves costs no more."""
        if on_usage:
            on_usage(sum(map(len, inputs)))
        try:
            for pack in packs(inputs, self._pack_tokens, self._context.n_seq):
                yield self._worker.submit(self._decode, pack)
        except RuntimeError:
            raise ClosedError("This Embedder is closed.") from None
        finally:
            self._leave_cores()

    def _leave_cores(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self._worker.submit(_threads.end_work)

    def _decode(self, pack: list[Tokens]) -> list[Floats]:
        self.model._check_open(self)
        self._context.clear()
        self._batch.clear()
        for seq, tokens in enumerate(pack):
            self._batch.add(tokens, seq=seq, position=0, outputs=len(tokens))
        if not self.model._gpus:
            _threads.start_work()
        self._context.decode(self._batch)
        return [self._context.embedding(seq) for seq in range(len(pack))]


class AsyncEmbedder:
    """`Embedder.aio`. Neither tokenizing nor decoding blocks the loop, and cancelling stops at the present batch."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder

    async def embed(
        self,
        texts: Inputs,
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        on_usage: UsageCallback | None = None,
    ) -> Floats:
        inputs, finish = await asyncio.to_thread(self._embedder._plan_embedding, texts, dimensions, normalize)
        return finish(await self._compute(inputs, on_usage))

    async def rerank(self, query: str, texts: Iterable[str], *, on_usage: UsageCallback | None = None) -> Floats:
        return _scores(await self._compute(await asyncio.to_thread(self._embedder._pairs, query, texts), on_usage))

    async def _compute(self, inputs: list[Tokens], on_usage: UsageCallback | None) -> list[Floats]:
        return [row for future in self._embedder._submit(inputs, on_usage) for row in await asyncio.wrap_future(future)]


def packs(inputs: Iterable[Tokens], max_tokens: int, max_sequences: int) -> Iterator[list[Tokens]]:
    """The inputs in order, in groups within both limits. An input longer than `max_tokens` goes alone."""
    pack: list[Tokens] = []
    size = 0
    for tokens in inputs:
        if pack and (size + len(tokens) > max_tokens or len(pack) == max_sequences):
            yield pack
            pack, size = [], 0
        pack.append(tokens)
        size += len(tokens)
    if pack:
        yield pack


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes | bytearray | dict) or not isinstance(texts, Iterable):
        raise RequestError(f"Expected a list of texts, not {type(texts).__name__}.", "texts")
    return list(texts)


def _scores(rows: list[Floats]) -> Floats:
    # A head with two labels, as in Qwen3's rerankers, has "yes" first.
    return np.array([row[0] for row in rows], np.float32)


def _pooling(model: native.Model, asked: Pooling | None) -> Pooling:
    names: dict[str, Pooling] = {str(getattr(raw, f"LLAMA_POOLING_TYPE_{n.upper()}")): n for n in get_args(Pooling)}
    own = names.get(model.metadata.get(f"{model.architecture}.pooling_type", ""))
    # Many published encoder rerankers do not state their pooling. Other models lack the head that ranking needs.
    if asked == "rank" and own != "rank" and (own or not model._is_encoder):
        raise RequestError(f"{model.path.name} is not a reranker, so pooling='rank' has no meaning for it.", "pooling")
    if chosen := asked or own:
        return chosen
    choices = "'mean', 'last' or 'cls'" + (" ('rank' if it is a reranker)" if model._is_encoder else "")
    raise RequestError(
        f"{model.path.name} does not say how to pool its tokens into an embedding. "
        f"Use an embedding model, or set pooling to {choices}.",
        "pooling",
    )


def _context(model: native.Model, pooling: Pooling, n_ctx: int | None, **compute: Any) -> native.Context:
    # Past its trained length, a BERT would read beyond its table of positions.
    if n_ctx is not None and not (isinstance(n_ctx, int) and 2 <= n_ctx <= model.n_ctx_train):
        raise RequestError(f"n_ctx must be from 2 to {model.n_ctx_train} for this model, not {n_ctx!r}.", "n_ctx")
    n_ctx = n_ctx or min(model.n_ctx_train, DEFAULT_CONTEXT)
    # llama.cpp cuts a recurrent model's batch into runs of equal length, and would pool only the last of them.
    n_seq = 1 if model.is_recurrent else min(_PACK_SEQUENCES, n_ctx)
    return model.context(embeddings=True, pooling=pooling, n_ctx=n_ctx, n_batch=n_ctx, n_seq=n_seq, **compute)
