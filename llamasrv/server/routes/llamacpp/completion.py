"""`/completion` and `/infill`."""

from __future__ import annotations

from functools import partial

from fastapi import APIRouter, Request, Response

from llamasrv._options import only
from llamasrv.api.options import CompletionOptions
from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import output_constraint, renamed_error_params
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.llamacpp.request import (
    CompletionFields,
    LlamaCompletionBody,
    LlamaInfillBody,
    excess_files,
    read_prompts,
)
from llamasrv.server.routes.llamacpp.response import CompletionReply

router = APIRouter(route_class=AnyContentTypeRoute)


@router.post("/completion", openapi_extra=documented(LlamaCompletionBody))
@router.post("/completions", include_in_schema=False)
async def llama_completion(request: Request) -> Response:
    """llama-server's text completion. Several prompts or choices give a list."""
    body = await read_body(request, LlamaCompletionBody)
    model, llm, overrides = await dependencies.llm_for(request, body)
    if isinstance(given := body["prompt"], str):
        prompts, texts = read_prompts(llm, given)
    else:
        prompts, texts = await dependencies.in_thread(request, partial(read_prompts, llm, given))
    stream = llm.aio.stream_complete(prompts, output=output_constraint(body), **_options(body, overrides))
    return await CompletionReply(model, llm, body, texts).send(request, stream)


@router.post("/infill", openapi_extra=documented(LlamaInfillBody))
async def llama_infill(request: Request) -> Response:
    """Fill-in-the-middle, as llama.vim and llama.vscode ask for it."""
    body = await read_body(request, LlamaInfillBody)
    model, llm, overrides = await dependencies.llm_for(request, body)
    prefix, files, dropped = body["input_prefix"] + body.get("prompt", ""), body.get("input_extra", []), 0
    if files:
        dropped = await dependencies.in_thread(request, partial(excess_files, llm, prefix, body))
        note_ignored(request, *(f"input_extra[{index}]" for index in range(dropped)))
    options = _options(body, overrides) | {"suffix": body["input_suffix"], "infill_context": files[dropped:]}
    stream = llm.aio.stream_complete(prefix, output=output_constraint(body), **options)
    with renamed_error_params({"prompt": "input_prefix", "suffix": "input_suffix", "infill_context": "input_extra"}):
        return await CompletionReply(model, llm, body, [prefix]).send(request, stream)


def _options(body: CompletionFields, overrides: dependencies.Overrides) -> CompletionOptions:
    return only(CompletionOptions, {**body, **overrides, "logprobs": body.get("n_probs") or None})
