"""Loads a model and starts its engine, with defaults that fit the machine."""

from __future__ import annotations

import json
import os
import re
import threading
from pathlib import Path
from typing import cast

from llamasrv import native
from llamasrv._options import only
from llamasrv.api import diffusion
from llamasrv.api.fitting import fit_context, fit_weights
from llamasrv.api.options import LLMOptions
from llamasrv.api.speculation import load_speculation, wants_mtp
from llamasrv.chat import ChatFormat
from llamasrv.chat.prompt.template import Template
from llamasrv.engine.core import Engine
from llamasrv.engine.step import Stepper
from llamasrv.errors import LlamasrvError, ModelError, RequestError
from llamasrv.models import memory, resolve
from llamasrv.models.projectors import find_projector
from llamasrv.native.context import ComputeOptions
from llamasrv.native.devices import machine
from llamasrv.native.model import model_options
from llamasrv.native.projector import Projector
from llamasrv.native.speculative.contexts import TargetContext
from llamasrv.native.speculative.heads import ModelWithMtp, is_head

# The engine times its first forward passes, so it waits up to this long for the chat template's warm-up to finish.
MAX_WARM_UP_SECONDS = 0.3


class EmbeddingModelError(ModelError):
    """The model makes embeddings. The server then falls back on `Embedder`, without reading the file beforehand."""


def load_model(name: str | os.PathLike[str], options: LLMOptions, usable: float = 1) -> native.Model:
    """Find or download a model and load it. Fills in `n_threads` in `options`, and what `fit_weights` does."""
    native.raw.library.load()  # A broken library should not come to light only after a long download.
    options["n_threads"] = options["n_threads"] or machine.default_threads()
    path = resolve(name)
    fit_weights(path, options, usable)
    model = (ModelWithMtp if wants_mtp(options) else native.Model)(path, **model_options(options))
    described = f"{name} ({model.architecture})"
    try:
        if is_head(model):
            raise ModelError(f"{described} is a draft head. Give it as draft, beside the model that it was made for.")
        if makes_embeddings(model):
            raise EmbeddingModelError(
                f"{described} makes embeddings or ranks texts, and generates none. Use Embedder for it."
            )
        if not model.is_diffusion:
            diffusion.check_unused(options, described)
    except LlamasrvError:
        model.close()
        raise
    return model


def makes_embeddings(model: native.Model) -> bool:
    """Return whether `model` makes embeddings or ranks texts, and so generates none."""
    has_pooling = model.metadata.get(f"{model.architecture}.pooling_type", "0") != "0"
    return (model.is_encoder or has_pooling) and not model.is_diffusion


def chat_format_for(model: native.Model, template: str | None, tool_format: str | None = None) -> ChatFormat:
    """Return the model's chat format, with the Jinja text `template` if there is one, or else with its own."""
    tool_template = None if template else model.metadata.get("tokenizer.chat_template.tool_use")
    return ChatFormat(model.vocab, template or model.chat_template, tool_template, tool_format)


def load_projector(name: str | os.PathLike[str], model: native.Model, options: LLMOptions) -> Projector | None:
    """Load the model's multimodal projector, if it has one for images."""
    if not (path := find_projector(name, model.path, options["mmproj"])):
        if options["image_hosts"]:
            raise RequestError(f"image_hosts is given, but {name} has no projector for images.", "image_hosts")
        return None
    projector = Projector(model, path, n_threads=cast(int, options["n_threads"]), flash_attn=options["flash_attn"])
    if projector.supports_vision:
        return projector
    projector.close()
    if options["mmproj"]:
        raise ModelError(f"{path} is a projector for sound, and llamasrv takes only images. Leave it out.")
    return None


def start_engine(
    model: native.Model, options: LLMOptions, chat_format: ChatFormat, usable: float, warm_up: threading.Thread
) -> Engine:
    """Fit the context to the memory that is left, create it and start the engine. Starts `warm_up` on the way."""
    if model.is_diffusion:
        warm_up.start()
        engine = diffusion.start_engine(model, options)
    else:
        fit_context(model, options, usable)
        # It overlaps the allocation of the KV cache. Before that, each line that llama.cpp logs would wait for the GIL.
        warm_up.start()
        engine = _start_causal_engine(model, options, chat_format, warm_up)
    model.on_worker_loss = engine.abandon
    return engine


def _start_causal_engine(
    model: native.Model, options: LLMOptions, chat_format: ChatFormat, warm_up: threading.Thread
) -> Engine:
    n_seq, cache_ram = cast(int, options["n_parallel"]), cast(int, options["cache_ram"])
    compute = only(ComputeOptions, options)
    context = TargetContext(model, options["max_rollback"] or 0, **compute, n_seq=n_seq, n_outputs=max(64, 2 * n_seq))
    speculation, interval = load_speculation(context, options), options["stream_interval"] / 1000
    stepper = Stepper(context, speculation, cache_bytes=cache_ram * memory.MIB, interval=interval)
    options["max_rollback"] = stepper.scheduler.kv_cache.max_rollback
    warm_up.join(MAX_WARM_UP_SECONDS)
    return Engine(stepper, options["max_model_len"] or context.n_ctx)


def read_template(given: str | None) -> str | None:
    """Return the `chat_template` option as Jinja text, reading its file if it is a path. Refuses a useless one."""
    if given is None:
        return None
    try:
        text = given if "{" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise RequestError(f"chat_template is neither Jinja nor a UTF-8 file of it: {error}", "chat_template") from None
    source = _template_in_json(text)
    if not source.strip() or Template(source, "", "").drops_user_message:
        raise RequestError(
            "chat_template leaves the user's message out of the prompt. It must be Jinja that renders `messages`, "
            "such as a model's chat_template.jinja or chat_template.json: a field like {prompt} is not filled in.",
            "chat_template",
        )
    return source


def _template_in_json(text: str) -> str:
    """Return the default template of a chat_template.json or tokenizer_config.json, or `text` if it is no such file."""
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.match(r'\s*\{\s*["\']', text) and re.search(r"""["']chat_template["']\s*:""", text):
            raise RequestError(f"chat_template is not valid JSON: {error}", "chat_template") from None
        return text
    if not isinstance(settings, dict):
        return text
    found = settings.get("chat_template")
    for template in found if isinstance(found, list) else [{"name": "default", "template": found}]:
        match template:
            case {"name": "default", "template": str(source)}:
                return source
    raise RequestError(
        'chat_template is JSON with no default template under "chat_template". Give the model\'s chat_template.jinja.',
        "chat_template",
    )
