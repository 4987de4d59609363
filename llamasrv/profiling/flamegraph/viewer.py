"""Writes a flame graph as one page that zooms and searches offline."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from llamasrv.profiling.flamegraph import stacks
from llamasrv.profiling.report.charts import KIND_COLOURS
from llamasrv.profiling.schemas import Stack

# Deeper frames count for their caller. The page's data is nested, and JSON encoders recurse.
MAX_DEPTH = 300


def viewer_page(samples: Sequence[Stack]) -> str:
    """Return the page."""
    template = files(__package__).joinpath("viewer.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True).from_string(template)
    return page.render(root=_tree(samples), colours=KIND_COLOURS)


def _tree(samples: Sequence[Stack]) -> dict[str, Any]:
    """Merge stacks into nested frames, each with the samples of itself and of its callees."""
    root: dict[str, Any] = {"name": "all", "value": stacks.total(samples), "colour": "#eef1f5", "children": []}
    nodes: dict[tuple[str, ...], dict[str, Any]] = {(): root}
    for path, count in stacks.prefix_counts(samples, MAX_DEPTH).items():
        colour = KIND_COLOURS[stacks.kind(path[1:])] if path[1:] else root["colour"]
        nodes[path] = {"name": path[-1], "value": count, "colour": colour, "children": []}
        nodes[path[:-1]]["children"].append(nodes[path])
    return root
