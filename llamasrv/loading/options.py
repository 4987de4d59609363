"""The options that a plan reads."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from llamasrv._options import split_commas
from llamasrv.native.context import ComputeOptions
from llamasrv.native.rope import MAX_CONTEXT
from llamasrv.native.weights import ModelOptions


def by_name(given: Any) -> Any:
    """Parse `NAME=FILE` items into a dictionary. A file without a name is named after its stem."""
    if isinstance(given, Mapping):
        return {name: os.fspath(file) if isinstance(file, os.PathLike) else file for name, file in given.items()}
    items = [given] if isinstance(given, os.PathLike) else split_commas(given)
    if not (isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items)):
        return given
    files: dict[str, str] = {}
    for item in map(os.fspath, items):
        if "=" in item:
            name, _, file = item.partition("=")
        else:
            path, _ = split_scale(item)
            name, file = Path(path).stem, item
        if not (name and file) or name in files:
            raise ValueError(f"{item!r} needs a name of its own and a file, as in sql=sql.gguf or sql=sql.gguf:0.5")
        files[name] = file
    return files


def split_scale(given: str) -> tuple[str, float]:
    """Split `FILE:SCALE`. The scale defaults to 1."""
    file, _, scale = given.rpartition(":")
    try:
        return (file, float(scale)) if file else (given, 1.0)
    except ValueError:
        return given, 1.0


class LoadOptions(ModelOptions, ComputeOptions, total=False):
    """The options that decide which files are loaded, where, and with how much memory."""

    n_parallel: Annotated[
        int | None,
        Field(
            default=None,
            ge=1,
            le=256,
            description="Requests batched together. Default: 32; 64 on a large GPU; fewer if each needs much memory.",
        ),
    ]
    max_model_len: Annotated[
        int | None,
        Field(
            default=None,
            ge=2,
            le=MAX_CONTEXT,
            description="The most tokens in one request. Default: n_ctx if given, or the trained context if it fits.",
        ),
    ]
    draft: Annotated[
        str,
        Field(
            default="auto",
            description="Speculative decoding: auto, ngram, recycle, mtp, a drafter or layers:N, with commas; or none.",
        ),
    ]
    max_rollback: Annotated[
        int | None,
        Field(
            default=None,
            ge=0,
            le=31,
            description="Draft tokens that a hybrid model can take back, each a copy of its state. Default: by memory.",
        ),
    ]
    diffusion_block_size: Annotated[
        int | None,
        Field(default=None, ge=1, le=256, description="Tokens that a diffusion model fills in together. Default: 32."),
    ]
    diffusion_steps: Annotated[
        int | None,
        Field(default=None, ge=1, le=256, description="The most forward passes for a block. Default: one a token."),
    ]
    diffusion_threshold: Annotated[
        float | None,
        Field(default=None, gt=0, le=1, description="Also unmask each token with this probability. Default: none."),
    ]
    cache_ram: Annotated[
        int | None,
        Field(
            default=None,
            ge=0,
            description="MiB of RAM for prompts evicted from the KV cache. Default: an eighth of memory, up to 4096.",
        ),
    ]
    cache_disk: Annotated[
        int | None,
        Field(
            default=None,
            ge=0,
            description="MiB of disk for prompts that outlive the process. Default: 16384 in a server, and else none.",
        ),
    ]
    bf16_copies: Annotated[
        int | None,
        Field(
            default=None,
            ge=0,
            description="MiB of GPU memory for BF16 copies of weights, for wide batches. Default: what is left over.",
        ),
    ]
    lora: Annotated[
        dict[str, str],
        BeforeValidator(by_name),
        Field(default={}, description="LoRA adapters for requests to choose from, as NAME=FILE[:SCALE] and commas."),
    ]
    mmproj: Annotated[
        str | Path | None,
        Field(default=None, description="The vision projector, or none. Default: the one in the model's Hub repo."),
    ]
