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
    nodes: dict[tuple[int, str], dict[str, Any]] = {}
    for stack in samples:
        parent, path = root, [stack["thread"], *stack["frames"]][:MAX_DEPTH]
        for depth, name in enumerate(path):
            if not (node := nodes.get(key := (id(parent), name))):
                colour = KIND_COLOURS[stacks.kind(path[1 : depth + 1])] if depth else root["colour"]
                node = nodes[key] = {"name": name, "value": 0, "colour": colour, "children": []}
                parent["children"].append(node)
            node["value"] += stack["samples"]
            parent = node
    return root
