"""`llamasrv show`: describes a model on this machine, without loading its weights."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from llamasrv import native
from llamasrv._options import checked
from llamasrv.api.capabilities import capabilities
from llamasrv.api.loading import makes_embeddings
from llamasrv.api.options import LLMOptions
from llamasrv.models import memory, resolve
from llamasrv.models.downloaded import versions_of
from llamasrv.models.names import local_path, split_choice
from llamasrv.native.dry_run import ModelFile
from llamasrv.native.quantizer import file_type_name
from llamasrv.native.runtime.gguf_header import file_bytes
from llamasrv.native.sampling.options import recommended_sampling
from llamasrv.profiling.documents import cell_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A file, a folder, or a name that `llamasrv list` prints.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with all metadata and the chat template.")


def run(arguments: argparse.Namespace) -> None:
    is_local = local_path(split_choice(arguments.model)[0]).exists()
    path = resolve(arguments.model) if is_local else versions_of(arguments.model)[-1].path
    with native.Model(path, vocab_only=True) as model:
        facts, metadata = _facts(model, path), model.metadata
    if arguments.json:
        print(json.dumps(facts | {"metadata": metadata}, indent=1))
        return
    facts["size"] = decimal(facts["size"])
    facts["parameters"] = f"{facts['parameters'] / 1e6:,.0f} million"
    facts["capabilities"] = ", ".join(facts["capabilities"])
    facts["sampling"] = ", ".join(f"{name}={value}" for name, value in facts["sampling"].items())
    for name, value in facts.items():
        if value:
            print(f"{name.replace('_', ' '):18} {cell_text(value)}")


def _facts(model: native.Model, path: Path) -> dict[str, Any]:
    embeds, free = makes_embeddings(model), memory.free_memory()
    header = memory.Header(ModelFile.of(model), model.metadata, embeds, model.is_diffusion)
    facts = {
        "path": str(path),
        "architecture": model.architecture,
        "parameters": model.n_params,
        "quantization": file_type_name(model.metadata),
        "size": file_bytes(path),
        "fits": memory.where_it_fits(file_bytes(path), free),
        "trained_context": header.n_ctx_train,
        "context_that_fits": None,
        "capabilities": ["embedding"],
        "sampling": recommended_sampling(model.metadata),
        "licence": model.metadata.get("general.license"),
    }
    if not embeds:
        has_projector = any(path.parent.glob("*mmproj*.gguf"))
        facts["capabilities"] = capabilities(model, model.chat_template or "", has_projector)
    if not (embeds or header.is_diffusion):
        estimate = memory.ModelEstimate(header, [path], checked(LLMOptions, {}), free.gpu)
        facts["context_that_fits"] = estimate.context_within(free)
    return facts
