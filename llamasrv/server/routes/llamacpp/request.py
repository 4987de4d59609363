"""The bodies of `/completion` and `/infill`, and the prompts that they ask for."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Required, cast

from pydantic import Field

from llamasrv import LLM
from llamasrv.api.input import prompt_length
from llamasrv.api.input.choices import check_prompt_tokens
from llamasrv.api.options import (
    MAX_CHOICES,
    MAX_INFILL_FILES,
    MAX_TOP_LOGPROBS,
    InfillFile,
    ReturnProgress,
    SharedOptions,
)
from llamasrv.errors import RequestError
from llamasrv.server.protocol.fields import CommonFields
from llamasrv.server.routes.llamacpp.tokens import Mixed, encode_mixed

# The markers and fixed words of a fill-in-the-middle prompt, and those around each other file.
_FRAME_TOKENS, _FILE_FRAME_TOKENS = 32, 24
# What is kept free for a reply that has no limit.
_REPLY_TOKENS = 256
# No code has more characters per token than this, so a very long text is known not to fit without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32


class CompletionFields(CommonFields, SharedOptions, total=False):
    """`read_body` translates `n_predict`, `n_cmpl` and `json_schema` into fields of these."""

    n_probs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS, description="The likeliest tokens to list for each.")]
    return_tokens: bool
    return_progress: ReturnProgress
    response_fields: Annotated[
        list[Annotated[str, Field(max_length=256)]],
        Field(max_length=64, description="Reply with only these, such as `timings/prompt_n`."),
    ]
    n_indent: Annotated[int, Field(ge=0, le=2**16, description="End at a line with less indentation than this.")]
    t_max_predict_ms: Annotated[
        float, Field(description="End at the first line break this long after the first token; 0 or -1 never.")
    ]


class LlamaCompletionBody(CompletionFields, total=False):
    prompt: Required[Annotated[str | Mixed | list[str | Mixed], Field(examples=["Once upon a time"])]]


class LlamaInfillBody(CompletionFields, total=False):
    input_prefix: Required[str]
    input_suffix: Required[str]
    prompt: Annotated[str, Field(description="Follows `input_prefix`.")]
    input_extra: Annotated[
        list[InfillFile],
        Field(max_length=MAX_INFILL_FILES, description="Other files. The first are dropped if they do not all fit."),
    ]


def read_prompts(llm: LLM, given: str | Mixed | list[str | Mixed]) -> tuple[list[str | list[int]], list[str]]:
    """Return each prompt as text or tokens, and as text. A list is one prompt if it has a token id, or else several."""
    is_single = isinstance(given, str) or any(isinstance(item, int) for item in given)
    listed = cast(list[str | Mixed], [given] if is_single else given)
    if len(listed) > MAX_CHOICES:
        raise RequestError(f"One request may have {MAX_CHOICES} choices in all; split it.", "prompt")
    vocab, n_tokens = llm.model.vocab, 0
    prompts: list[str | list[int]] = []
    for prompt in listed:
        if isinstance(prompt, str):
            prompts.append(prompt)
            continue
        text = "".join(part for part in prompt if isinstance(part, str))
        prompt_length.check_length(text, partial(vocab.encode, parse_special=True), n_ctx=llm.n_ctx, param="prompt")
        prompts.append(encode_mixed(vocab, prompt))
        check_prompt_tokens(n_tokens := n_tokens + len(prompts[-1]), 1)
    return prompts, [prompt if isinstance(prompt, str) else vocab.decode(prompt, special=True) for prompt in prompts]


def excess_files(llm: LLM, prefix: str, body: LlamaInfillBody) -> int:
    """Return how many of `input_extra` must go for the rest to fit. Editors send them oldest first, in any amount."""
    files, own = body.get("input_extra", []), [prefix, body["input_suffix"]]
    reply = min(body.get("max_tokens") or _REPLY_TOKENS, llm.n_ctx // 4)
    room = llm.n_ctx - reply - _FRAME_TOKENS
    texts = [*own, *(file.get("filename", "") + file["text"] for file in files)]
    # A token has at least one byte, so most requests need no tokenizing here.
    if not files or sum(len(text.encode()) + _FILE_FRAME_TOKENS for text in texts) <= room:
        return 0
    for place, text in enumerate([*own, *reversed(texts[len(own) :])]):
        if len(text) <= room * _MAX_CHARACTERS_PER_TOKEN:
            room -= len(llm.model.vocab.encode(text, add_special=False)) + _FILE_FRAME_TOKENS
            if room >= 0:
                continue
        return min(len(files), len(texts) - place)
    return 0
