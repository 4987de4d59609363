"""`llamasrv show`: describes a model on this machine, and the plan for loading it."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from llamasrv import native
from llamasrv._options import checked
from llamasrv.api.capabilities import capabilities
from llamasrv.errors import LlamasrvError
from llamasrv.loading.files import find, model_header
from llamasrv.loading.memory import Machine
from llamasrv.loading.options import LoadOptions
from llamasrv.loading.plan import LoadPlan, plan
from llamasrv.models import resolve
from llamasrv.models.downloaded import versions_of
from llamasrv.models.names import local_path, split_choice
from llamasrv.models.projectors import find_projector, projector_beside
from llamasrv.models.stores import stored_model
from llamasrv.native.header import ModelKind, read_header
from llamasrv.native.quantizer import file_type_name
from llamasrv.native.runtime.gguf_header import file_bytes
from llamasrv.native.sampling.options import recommended_sampling
from llamasrv.profiling.documents import cell_text, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A file, a folder, or a name that `llamasrv list` prints.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with all metadata and the chat template.")


def run(arguments: argparse.Namespace) -> None:
    name = arguments.model
    is_local = stored_model(name) or local_path(split_choice(name)[0]).exists()
    path = resolve(name) if is_local else versions_of(name)[-1].path
    if stored_model(name):
        model_header(name)  # This explains a file that only Ollama can run.
    try:
        chosen, problem = default_plan(name, path), None
    except LlamasrvError as error:
        chosen, problem = None, str(error)
    with native.Model(path, vocab_only=True) as model:
        facts, metadata = (
            _facts(model, chosen, can_see=bool(_projector(name, path) or projector_beside(path))),
            model.metadata,
        )
    facts["problem"] = problem
    if arguments.json:
        print(json.dumps(facts | {"plan": chosen.document() if chosen else None, "metadata": metadata}, indent=1))
        return
    facts["size"] = decimal(facts["size"])
    facts["parameters"] = f"{facts['parameters'] / 1e6:,.0f} million"
    facts["capabilities"] = ", ".join(facts["capabilities"])
    facts["sampling"] = ", ".join(f"{key}={value}" for key, value in facts["sampling"].items())
    for label, value in facts.items():
        if value:
            print(f"{label.replace('_', ' '):18} {cell_text(value)}")
    if chosen:
        print_plan(chosen.document())


def default_plan(name: str, path: Path) -> LoadPlan:
    """Return the plan for a model with no options. Nothing is downloaded, so a projector counts only if it is there."""
    options = checked(LoadOptions, {"mmproj": _projector(name, path) or "none"})
    files = find(path, options)
    return plan(files, {**options, "mmproj": None}, Machine.detect(options))


def print_plan(document: Mapping[str, Any]) -> None:
    """Print what goes where, and why."""
    print()
    print_table(("option", "value", "why"), (row.values() for row in document["options"]), 3)
    print()
    sizes = ((row["what"], row["place"], math.ceil(row["bytes"] / 2**20)) for row in document["memory"])
    print_table(("memory", "where", "MiB"), sizes, 2)


def _projector(name: str, model: Path) -> Path | None:
    """Return the projector that loads with the model `name`, if it is on this machine."""
    if stored_model(name) or local_path(split_choice(name)[0]).exists():
        return find_projector(name, model, None)
    return projector_beside(model)


def _facts(model: native.Model, chosen: LoadPlan | None, *, can_see: bool) -> dict[str, Any]:
    header = read_header(path := model.path)
    generates = header.kind in (ModelKind.GENERATOR, ModelKind.DIFFUSION)
    others = ["drafting"] if header.kind is ModelKind.HEAD else ["embedding"]
    return {
        "path": str(path),
        "architecture": model.architecture,
        "parameters": model.n_params,
        "quantization": file_type_name(model.metadata),
        "size": file_bytes(path),
        "fits": chosen.fits if chosen else "no",
        "trained_context": header.n_ctx_train,
        "context_that_fits": chosen.max_model_len if chosen and header.kind is ModelKind.GENERATOR else None,
        "capabilities": capabilities(model, model.chat_template or "", can_see) if generates else others,
        "sampling": recommended_sampling(model.metadata),
        "licence": model.metadata.get("general.license"),
    }
