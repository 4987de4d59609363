"""The model behind the routes."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from fastapi import Request

from llamasrv.api.embedder import Embedder
from llamasrv.api.llm import LLM
from llamasrv.api.loading import EmbeddingModelError
from llamasrv.api.options import LLMOptions
from llamasrv.engine.worker import Engine
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.native._options import only
from llamasrv.server.settings import ServerOptions


def _load(options: ServerOptions) -> LLM | Embedder:
    if not options["pooling"]:
        try:
            return LLM(options["model"], **only(LLMOptions, options))
        except EmbeddingModelError:
            pass
    return Embedder(
        options["model"],
        pooling=options["pooling"],
        n_ctx=options["n_ctx"],
        n_threads=options["n_threads"],
        n_gpu_layers=options["n_gpu_layers"],
    )


class Served:
    """One model, which answers to any name. Routes ask for it by name and by what they need it to do."""

    def __init__(self, options: ServerOptions, model: LLM | Embedder | None = None) -> None:
        self.model = model or _load(options)
        # Clients have no business knowing the server's folders.
        name = Path(options["model"])
        self.id = options["alias"] or (name.name if name.exists() or name.is_absolute() else options["model"])
        self.created = int(time.time())

    @property
    def engine(self) -> Engine | None:
        """An embedding model has none."""
        return self.model._engine if isinstance(self.model, LLM) else None

    @property
    def failure(self) -> LlamasrvError | None:
        """Why the server can no longer serve and should be restarted, once that is so."""
        return self.engine.failure if self.engine else None

    async def llm(self, name: str | None) -> tuple[str, LLM]:
        """The id to report, and the model."""
        if not isinstance(self.model, LLM):
            raise RequestError(f"{self.id} makes embeddings or ranks texts, and cannot generate text.", "model")
        return self.id, self.model

    async def embedder(self, name: str | None) -> tuple[str, Embedder]:
        if not isinstance(self.model, Embedder):
            advice = "Serve an embedding or reranking model, or this one with --pooling."
            raise RequestError(f"{self.id} generates text, and cannot embed or rerank. {advice}", "model")
        return self.id, self.model

    def card(self) -> dict[str, Any]:
        facts = {"created": self.created, "owned_by": "llamasrv", "max_model_len": self.model.n_ctx}
        return {"id": self.id, "object": "model", **facts}

    def close(self) -> None:
        self.model.close()


def served(request: Request) -> Served:
    found: Served = request.app.state.served
    return found
