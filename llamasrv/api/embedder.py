"""Embeddings and reranking. Nothing is generated, so there is no scheduler: inputs are only packed into batches."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from numbers import Integral
from typing import Literal, Unpack, cast, get_args

import numpy as np
from numpy.typing import NDArray

from llamasrv import native
from llamasrv._options import checked, only
from llamasrv.api import tracing
from llamasrv.api.input.embedding import EmbeddingInputs, Tokens, as_list, packs
from llamasrv.api.passes import PassThread
from llamasrv.errors import RequestError
from llamasrv.loading import build
from llamasrv.loading.files import find
from llamasrv.loading.options import LoadOptions
from llamasrv.loading.plan import LoadPlan
from llamasrv.models.pairs import check_reranker
from llamasrv.native import raw
from llamasrv.native.context import ComputeOptions
from llamasrv.native.runtime import threadpool
from llamasrv.native.runtime.handles import Closing
from llamasrv.native.weights import ModelOptions

logger = logging.getLogger("llamasrv")

Floats = NDArray[np.float32]
Inputs = str | Sequence[int] | Iterable[str | Sequence[int]]
Pooling = Literal["mean", "cls", "last", "rank"]
UsageCallback = Callable[[int], object]

# A pack is the inputs of one batch. Attention is quadratic in the whole pack, though its inputs cannot see each other,
# so packs are small on a CPU.
_CPU_PACK_TOKENS = 256


class Embedder(Closing):
    """An embedding model or a reranker. Threads and event loops may share one, and their batches interleave.

    `pooling` overrides the model's own, and is needed if it has none. `n_ctx` is the most tokens in one input.
    `n_batch` is how many tokens of short inputs are packed into one forward pass. `options` load and place the
    model as they do for `LLM`.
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
        compute = {"n_ctx": n_ctx, "n_threads": n_threads, "own_kernels": own_kernels}
        settings = checked(LoadOptions, {**checked(ModelOptions, options), **compute})
        if os.environ.get(tracing.VARIABLE):
            logger.warning("%s records generation only, so this Embedder is not traced.", tracing.VARIABLE)
        files = find(model, settings, embeds=True)
        self.path = files.header.path
        self.plan, self._context = build.within_memory(files, settings, partial(_load, pooling))
        self.model = cast(native.Model, self._context.model)
        self.pooling = cast(Pooling, self._context.options["pooling"])
        self.n_ctx = self._context.n_ctx
        self.n_embd: int = self.model.n_embd
        self._pack_tokens = min(n_batch or (self.n_ctx if self.model.gpus else _CPU_PACK_TOKENS), self.n_ctx)
        self._inputs = EmbeddingInputs(self.model, self.n_ctx, is_reranker=self.pooling == "rank")
        self._batch = native.Batch(self._context)
        self.pass_thread = PassThread()

    def embed(
        self,
        texts: Inputs,
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
        on_usage: UsageCallback | None = None,
    ) -> Floats:
        """One row for each text or list of token ids. A single text or list of ids gives a 1-D array.

        `dimensions` keeps only the leading components. `truncate` cuts an input that is too long, instead of refusing
        it. `on_usage` is called once, with the number of input tokens.
        """
        inputs, finish = self._plan_embedding(texts, dimensions, normalize, truncate)
        return finish(self._compute(inputs, on_usage))

    def rerank(
        self, query: str, texts: Iterable[str], *, truncate: bool = False, on_usage: UsageCallback | None = None
    ) -> Floats:
        """The model's score for each text, in input order. Higher is more relevant to `query`."""
        return _scores(self._compute(self._pairs(query, texts, truncate), on_usage))

    @property
    def aio(self) -> AsyncEmbedder:
        """The same calls, to await."""
        return AsyncEmbedder(self)

    def close(self) -> None:
        """Free the model. Calls under way raise `ClosedError` after their present batch. Closing twice is harmless."""
        self.model.close()
        self.pass_thread.close()

    def _plan_embedding(
        self, texts: Inputs, dimensions: int | None, normalize: bool, truncate: bool
    ) -> tuple[list[Tokens], Callable[[list[Floats]], Floats]]:
        """Validate and tokenize. Returns the inputs, and the function that makes the result from their embeddings."""
        self.model.check_open(self)
        if self.pooling == "rank":
            raise RequestError(
                f"{self.path.name} is a reranker and gives no embeddings. Use an embedding model.", "model"
            )
        if dimensions is not None and not (isinstance(dimensions, Integral) and 1 <= dimensions <= self.n_embd):
            raise RequestError(f"dimensions must be from 1 to {self.n_embd}, not {dimensions!r}.", "dimensions")
        items = [texts] if isinstance(texts, str) else as_list(texts)
        are_ids = bool(items) and isinstance(items[0], Integral)
        is_single = are_ids or isinstance(texts, str)
        inputs = [
            self._inputs.tokens(item, index, truncate) for index, item in enumerate([items] if are_ids else items)
        ]

        def finish(pooled: list[Floats]) -> Floats:
            rows = np.array(pooled, np.float32).reshape(-1, self.n_embd)[:, :dimensions].copy()
            if normalize:
                rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
            return rows[0] if is_single else rows

        return inputs, finish

    def _pairs(self, query: str, texts: Iterable[str], truncate: bool) -> list[Tokens]:
        self.model.check_open(self)
        if self.pooling != "rank":
            raise RequestError(
                f"{self.path.name} is an embedding model and cannot rerank. "
                "Use a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2.",
                "model",
            )
        return self._inputs.pairs(query, texts, truncate)

    def _compute(self, inputs: list[Tokens], on_usage: UsageCallback | None) -> list[Floats]:
        return [row for future in self._submit(inputs, on_usage) for row in future.result()]

    def _submit(self, inputs: list[Tokens], on_usage: UsageCallback | None) -> Iterator[Future[list[Floats]]]:
        """Queue each pack only when the last is done, so that callers interleave and a cancelled call stops there."""
        if on_usage:
            on_usage(sum(map(len, inputs)))
        try:
            for pack in packs(inputs, self._pack_tokens, self._context.n_seq):
                yield self.pass_thread.submit(partial(self._decode, pack))
        finally:
            self.pass_thread.release_cores()

    def _decode(self, pack: list[Tokens]) -> list[Floats]:
        self.model.check_open(self)
        self._context.clear()
        self._batch.clear()
        for seq, tokens in enumerate(pack):
            self._batch.add(tokens, seq=seq, position=0, outputs=len(tokens))
        if not self.model.gpus:
            threadpool.start_work()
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
        truncate: bool = False,
        on_usage: UsageCallback | None = None,
    ) -> Floats:
        inputs, finish = await asyncio.to_thread(self._embedder._plan_embedding, texts, dimensions, normalize, truncate)
        return finish(await self._compute(inputs, on_usage))

    async def rerank(
        self, query: str, texts: Iterable[str], *, truncate: bool = False, on_usage: UsageCallback | None = None
    ) -> Floats:
        return _scores(
            await self._compute(await asyncio.to_thread(self._embedder._pairs, query, texts, truncate), on_usage)
        )

    async def _compute(self, inputs: list[Tokens], on_usage: UsageCallback | None) -> list[Floats]:
        return [row for future in self._embedder._submit(inputs, on_usage) for row in await asyncio.wrap_future(future)]


def _load(requested: Pooling | None, plan: LoadPlan) -> tuple[LoadPlan, native.Context]:
    model = build.load_model(plan)
    try:
        if (pooling := _pooling(model, requested)) == "rank":
            check_reranker(model)
        compute = only(ComputeOptions, plan.options)
        return plan, model.context(**compute, embeddings=True, pooling=pooling, n_seq=plan.layout.n_parallel)
    except BaseException:
        model.close()
        raise


def _scores(rows: list[Floats]) -> Floats:
    # A head with two labels, as in Qwen3's rerankers, has "yes" first.
    return np.array([row[0] for row in rows], np.float32)


def _pooling(model: native.Model, requested: Pooling | None) -> Pooling:
    names: dict[str, Pooling] = {str(getattr(raw, f"LLAMA_POOLING_TYPE_{n.upper()}")): n for n in get_args(Pooling)}
    declared = names.get(model.metadata.get(f"{model.architecture}.pooling_type", ""))
    # An encoder that states no pooling may be a reranker, as many published ones are. No other model has the head.
    if requested == "rank" and declared != "rank" and (declared or not model.is_encoder):
        raise RequestError(f"{model.path.name} is not a reranker, so pooling='rank' has no meaning for it.", "pooling")
    if chosen := requested or declared:
        return chosen
    choices = "'mean', 'last' or 'cls'" + (" ('rank' if it is a reranker)" if model.is_encoder else "")
    raise RequestError(
        f"{model.path.name} does not say how to pool its tokens into an embedding. "
        f"Use an embedding model, or set pooling to {choices}.",
        "pooling",
    )
