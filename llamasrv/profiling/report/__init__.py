"""One HTML file that shows whichever of a trace, a comparison, a flamegraph and answer scores a folder holds."""

from __future__ import annotations

import os
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from llamasrv.errors import RequestError
from llamasrv.profiling import documents, schemas
from llamasrv.profiling.accuracy import summary as scores
from llamasrv.profiling.flamegraph import stacks
from llamasrv.profiling.report import charts
from llamasrv.recording.provenance import describe

SHAPES = {"trace": schemas.Trace, "compare": schemas.Comparison, "flame": schemas.Flame, "quality": schemas.Quality}


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Make report.html of the folder's results that `SHAPES` names. It has no script and loads nothing."""
    # The gate calls this function, so importing it at the top would be a circular import.
    from llamasrv.profiling.gate.summary import headline

    folder = Path(folder)
    paths = {kind: folder / f"{kind}.json" for kind in SHAPES}
    found = {kind: documents.read(path, kind, SHAPES[kind]) if path.exists() else None for kind, path in paths.items()}
    if not any(found.values()):
        names = " or ".join(path.name for path in paths.values())
        raise RequestError(f"{folder} has no {names}. Give it to a profile as --out.")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(described=describe, percent=lambda share, digits=1: f"{share:.{digits}%}")
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    helpers = {"charts": charts, "stacks": stacks, "headline": headline, "scores": scores}
    origins = [document["provenance"] for document in found.values() if document and document["provenance"]]
    page = template.render(**found, **helpers, origins=origins, has_viewer=(folder / "flame.html").exists())
    return documents.write_text(folder / "report.html", page)
