"""Starts an engine with defaults that fit the machine."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import cast

from llamasrv import native
from llamasrv.api.drafters import load_speculation
from llamasrv.api.options import LLMOptions
from llamasrv.engine.stepper import Stepper
from llamasrv.engine.worker import Engine
from llamasrv.errors import ModelError, RequestError
from llamasrv.models import memory, resolve
from llamasrv.models.projectors import find_projector
from llamasrv.native import machine
from llamasrv.native._options import only
from llamasrv.native._projector import Projector
from llamasrv.native.context import ComputeOptions
from llamasrv.native.model import ModelOptions

MIB = 2**20


class EmbeddingModelError(ModelError):
    """Lets the server fall back on `Embedder` without reading the file twice beforehand."""


def load_model(name: str | os.PathLike[str], options: LLMOptions) -> native.Model:
    """Fills in `n_threads` and `n_gpu_layers`."""
    native.raw.library.load()  # A broken library should not come to light only after a long download.
    options["n_threads"] = options["n_threads"] or machine.default_threads()
    path = resolve(name)
    if options["n_gpu_layers"] is None:
        options["n_gpu_layers"] = memory.layers_that_fit(path, options["n_ctx"], options)
    model = native.Model(path, **only(ModelOptions, options))
    if refusal := _refusal(model, f"{name} ({model.architecture})"):
        model.close()
        raise refusal
    return model


def _refusal(model: native.Model, name: str) -> ModelError | None:
    if native.raw.llama_model_is_diffusion(model._handle):
        return ModelError(f"{name} is a diffusion model, which llamasrv cannot run.")
    if model._is_encoder or model.metadata.get(f"{model.architecture}.pooling_type", "0") != "0":
        return EmbeddingModelError(f"{name} makes embeddings or ranks texts, and generates none. Use Embedder for it.")
    return None


def load_projector(name: str | os.PathLike[str], model: native.Model, options: LLMOptions) -> Projector | None:
    if not (path := find_projector(name, model.path, options["mmproj"])):
        if options["image_hosts"]:
            raise RequestError(f"image_hosts is given, but {name} has no projector for images.", "image_hosts")
        return None
    projector = Projector(model, path, n_threads=cast(int, options["n_threads"]), flash_attn=options["flash_attn"])
    if projector.sees:
        return projector
    projector.close()
    if options["mmproj"]:
        raise ModelError(f"{path} is a projector for sound, and llamasrv takes only images. Leave it out.")
    return None


def start_engine(model: native.Model, options: LLMOptions, before_running: Callable[[], None]) -> Engine:
    """Fills in every other option that depends on the machine or the model."""
    types = options["type_k"], options["type_v"]
    n_ctx = options["n_ctx"] = memory.fitted_context(model, options["n_ctx"], *types, options["n_gpu_layers"] or 0)
    # Each sequence of these kinds has memory of its own, however short it is.
    usual = 4 if model.is_recurrent or model.n_swa else 32
    n_seq = options["n_parallel"] = min(options["n_parallel"] or usual, options["n_batch"], n_ctx)
    if (cache_ram := options["cache_ram"]) is None:
        cache_ram = options["cache_ram"] = min(4096, machine.available_memory() // 8 // MIB)
    context = model.context(**only(ComputeOptions, options), n_seq=n_seq, n_outputs=max(64, 2 * n_seq))
    on_gpu = bool(model._gpus)
    speculation, interval = load_speculation(context, options), options["stream_interval"] / 1000
    stepper = Stepper(context, speculation, cache_bytes=cache_ram * MIB, interval=interval, on_gpu=on_gpu)
    before_running()
    engine = Engine(stepper, model.vocab)
    model._on_loss = engine.abandon
    return engine


def read_template(given: str | None) -> str | None:
    if given is None or "{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RequestError(f"chat_template is neither Jinja nor a UTF-8 file of it: {error}", "chat_template") from None
