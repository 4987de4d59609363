"""One HTML file that shows whichever results a folder holds."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from llamasrv.errors import RequestError
from llamasrv.profiling import documents, schemas
from llamasrv.profiling.documents import Document
from llamasrv.profiling.flamegraph import stacks
from llamasrv.profiling.report import charts
from llamasrv.profiling.sections import Section
from llamasrv.recording.provenance import describe

SHAPES = {"trace": schemas.Trace, "compare": schemas.Comparison, "flame": schemas.Flame, "quality": schemas.Quality}
# The module that has each kind's `section`. Those modules import this one, so they are imported on use.
_SECTIONS = {
    "compare": "gate.summary",
    "quality": "accuracy.summary",
    "flame": "flamegraph.viewer",
    **{kind: f"bench.{kind}" for kind in ("ops", "step", "sweep", "speculative")},
}


def section_of(document: Document) -> Section:
    """Return what there is to say about any result but a trace."""
    module = import_module(f"llamasrv.profiling.{_SECTIONS[document['format'].removeprefix('llamasrv.')]}")
    found: Section = module.section(document)
    return found


def save(document: Document, out: str | os.PathLike[str] | None) -> Document:
    """Write a result into the folder `out`, if there is one, as JSON, as Markdown and into the report. Return it."""
    if out is not None:
        path = documents.write(Path(out, f"{document['format'].removeprefix('llamasrv.')}.json"), document)
        if path.stem in _SECTIONS:
            documents.write_text(path.with_suffix(".md"), section_of(document).markdown())
        write_report(out)
    return document


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Make report.html of the folder's results. It has no script and loads nothing."""
    paths = {kind: Path(folder, f"{kind}.json") for kind in ("trace", *_SECTIONS)}
    found = {kind: documents.read(path, kind, SHAPES.get(kind)) for kind, path in paths.items() if path.exists()}
    if not found:
        raise RequestError(f"{folder} has no trace.json, or other result. Give it to a profile as --out.")
    sections = {}
    for kind in filter(found.get, _SECTIONS):
        try:
            sections[kind] = section_of(found[kind])
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise RequestError(f"{paths[kind]} is damaged ({error!r}). Record it again.") from None
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(described=describe, cell=documents.cell_text)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    origins = [document["provenance"] for document in found.values() if document.get("provenance")]
    helpers = {"charts": charts, "stacks": stacks, "has_viewer": Path(folder, "flame.html").exists()}
    page = template.render(found=found, trace=found.get("trace"), sections=sections, origins=origins, **helpers)
    return documents.write_text(Path(folder, "report.html"), page)
