"""`/api/tags`, `/api/ps`, `/api/show`, `/api/pull` and `/api/version`."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from llamasrv import LLM, Embedder
from llamasrv._options import StrictDict
from llamasrv.native.header import metadata_number
from llamasrv.native.quantizer import file_type_name
from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.http.responses import Json, json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import Ignored
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.registry.entry import ModelEntry
from llamasrv.server.registry.model_registry import UnknownModelError, registry
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.model_info import ModelInfo, model_info
from llamasrv.server.routes.ollama.protocol import ModelName, tagged, timestamp

router = APIRouter(route_class=AnyContentTypeRoute)

# The release of Ollama whose API this follows. Apps refuse a server whose version is too low.
API_VERSION = "0.32.0"
# Ollama too gives a model that stays loaded a date centuries away.
_NEVER_SECONDS = 200 * 365 * 86400
_UNKNOWN = ModelInfo({}, 0, 0, 0, "", ())
# Continue sends a suffix only if the template has this variable of Ollama's.
_SUFFIX_COMMENT = "{# Fill-in-the-middle takes {{ .Suffix }}. #}"


class _Named(StrictDict, total=False):
    model: ModelName
    name: Annotated[ModelName, Field(description="The older spelling of `model`.")]


class OllamaPullBody(_Named, total=False):
    stream: bool
    insecure: Ignored


class OllamaShowBody(_Named, total=False):
    verbose: Annotated[bool, Field(description="Ignored: the vocabulary is never listed.")]


@router.get("/api/version")
@router.head("/api/version", include_in_schema=False)
async def ollama_version() -> Response:
    """The version of Ollama whose API this server follows."""
    return json_response({"version": API_VERSION})


@router.get("/api/tags")
@router.head("/api/tags", include_in_schema=False)
async def ollama_tags(request: Request) -> Response:
    """Every model and LoRA adapter. Listing them loads none."""
    listed, models = [], registry(request)
    await models.refresh()
    for name, model in list(models.names.items()):
        info = await model_info(model) or _UNKNOWN
        fields = {"modified_at": timestamp(info.modified), "capabilities": info.capabilities}
        listed.append(_summary(name, model, info) | fields)
    return json_response({"models": listed})


@router.get("/api/ps")
async def ollama_ps(request: Request) -> Response:
    """The models that are in memory."""
    listed = []
    for model in list(registry(request).models):
        info = await model_info(model) if model.instance else None
        if instance := model.instance:
            idle = 0 if model.ref_count else time.monotonic() - model.last_used
            left = min(model.idle_seconds, _NEVER_SECONDS) - idle
            summary = _summary(model.name, model, info or _UNKNOWN)
            on_gpus = round(summary["size"] * _gpu_fraction(instance))
            fields = {"expires_at": timestamp(time.time() + left), "size_vram": on_gpus, "context_length": model.n_ctx}
            listed.append(summary | fields)
    return json_response({"models": listed})


@router.post("/api/pull", openapi_extra=documented(OllamaPullBody))
async def ollama_pull(request: Request) -> Response:
    """Succeeds for a model that the server has, as apps pull before they chat. Nothing is downloaded."""
    body = await read_body(request, OllamaPullBody)
    try:
        await registry(request).find(body.get("model") or body.get("name"))
    except UnknownModelError as error:
        raise UnknownModelError(f"{error} It downloads no others: add one with --model or --models-dir.") from None
    kind = "application/x-ndjson" if body.get("stream", True) else "application/json"
    return Response(b'{"status":"success"}\n', media_type=kind)


@router.post("/api/show", openapi_extra=documented(OllamaShowBody))
async def ollama_show(request: Request) -> Response:
    """A model's capabilities, context length and metadata. It is loaded only if nothing else would find its file."""
    body = await read_body(request, OllamaShowBody)
    note_ignored(request, *filter(body.get, ["verbose"]))
    selector = {"model": body.get("model") or body.get("name")}
    name, model = await registry(request).find(selector["model"])
    if not (info := await model_info(model)):
        await dependencies.vocabulary(request, selector)
        if not (info := await model_info(model)):
            raise HTTPException(503, f"The file of {name} has been moved or changed since it was loaded.")
    metadata = _typed(info.metadata) | {"general.parameter_count": info.n_params}
    if n_ctx := model.max_length:
        # Apps fill the context up to this number, so it is the server's and not the model's.
        metadata[f"{info.metadata.get('general.architecture')}.context_length"] = n_ctx
    document = {
        "modelfile": f"FROM {tagged(name)}\n" + (f"PARAMETER num_ctx {n_ctx}\n" if n_ctx else ""),
        "parameters": f"num_ctx {n_ctx}" if n_ctx else "",
        "template": info.template + (_SUFFIX_COMMENT if "insert" in info.capabilities else ""),
        "license": info.metadata.get("general.license", ""),
        "details": _details(name, model, info),
        "model_info": metadata,
        "capabilities": info.capabilities,
        "modified_at": timestamp(info.modified),
    }
    return json_response(document)


def _summary(name: str, model: ModelEntry, info: ModelInfo) -> Json:
    details = _details(name, model, info)
    return {
        "name": tagged(name),
        "model": tagged(name),
        "size": info.size,
        "digest": info.digest(name),
        "details": details,
    }


def _details(name: str, model: ModelEntry, info: ModelInfo) -> Json:
    family = info.metadata.get("general.architecture", "")
    count = info.n_params
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return {
        "parent_model": "" if name == model.name else tagged(model.name),
        "format": "gguf",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": size if count else "",
        "quantization_level": file_type_name(info.metadata),
        "context_length": model.max_length or metadata_number(info.metadata, "context_length"),
        "embedding_length": metadata_number(info.metadata, "embedding_length"),
    }


def _gpu_fraction(instance: LLM | Embedder) -> float:
    """Return the part of the layers that is on GPUs. The output counts as one."""
    if not instance.model.gpus:
        return 0
    layers = (instance.runtime if isinstance(instance, LLM) else instance).plan.layout.n_gpu_layers
    return 1 if layers < 0 else min(1, layers / (instance.model.n_layer + 1))


def _typed(metadata: Mapping[str, str]) -> Json:
    """Return metadata with its numbers and booleans restored, as llama.cpp gives all of it as text."""

    def value(key: str, text: str) -> Any:
        # A model's name or version may be all digits.
        if key.startswith("general.") and not key.endswith(("file_type", "quantization_version")):
            return text
        if re.fullmatch(r"-?[0-9]{1,40}(\.[0-9]+)?", text):
            return float(text) if "." in text else int(text)
        return {"true": True, "false": False}.get(text, text)

    return {key: value(key, text) for key, text in metadata.items() if not key.startswith("tokenizer.chat_template")}
