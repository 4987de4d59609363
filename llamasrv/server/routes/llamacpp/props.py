"""`/props`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from llamasrv import LLM, __version__
from llamasrv._options import INT32_MAX, as_text, checked, only
from llamasrv.api.options import SharedOptions
from llamasrv.native import raw
from llamasrv.native.sampling.options import SamplingOptions, recommended_sampling
from llamasrv.server.http.encoding import LazyList
from llamasrv.server.http.responses import Json, lazy_json_response
from llamasrv.server.registry.model_registry import registry
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.model_info import model_info

router = APIRouter()


@router.get("/props")
async def props(request: Request, model: str = "") -> Response:
    """A model's context length, chat template and default samplers. It is loaded if need be."""
    vocab = await dependencies.vocabulary(request, {"model": model})
    name, entry = await registry(request).find(model)
    instance, info = entry.instance, await model_info(entry)
    assert instance
    llm = instance if isinstance(instance, LLM) else None
    bos, eos = ("" if token is None else vocab.text(token) for token in (vocab.bos, vocab.eos))
    document = {
        "default_generation_settings": {"params": generation_settings(llm, {}) if llm else {}, "n_ctx": instance.n_ctx},
        "total_slots": entry.slots,
        "model_alias": name,
        # Clients should not see the server's directories.
        "model_path": as_text(instance.model.path.name),
        "modalities": {"vision": bool(info and "vision" in info.capabilities), "video": False, "audio": False},
        "endpoint_slots": False,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "chat_template": info.template if info else "",
        "bos_token": bos,
        "eos_token": eos,
        "build_info": f"llamasrv {__version__}",
        "is_sleeping": False,
    }
    return lazy_json_response(request, document)


def generation_settings(llm: LLM, body: Mapping[str, Any]) -> Json:
    """Return the samplers and limits that apply to `body`, in llama-server's spelling."""
    given = {**recommended_sampling(llm.model.metadata), **llm.options["defaults"], **body}
    options = checked(SharedOptions, only(SharedOptions, given))
    limit, stop = options["max_tokens"], options["stop"]
    limit = -1 if limit in (None, INT32_MAX) else limit
    return {
        **only(SamplingOptions, options),
        "seed": raw.LLAMA_DEFAULT_SEED if options["seed"] is None else options["seed"],
        "logit_bias": LazyList(lambda item: {"token": item[0], "bias": item[1]}, options["logit_bias"].items(), 1024),
        "max_tokens": limit,
        "n_predict": limit,
        "stop": [stop] if isinstance(stop, str) else stop,
        "ignore_eos": options["ignore_eos"],
        "stream": body.get("stream", False),
        "n_probs": body.get("n_probs", 0),
    }
