"""Says what is hottest in a flame graph, and writes it as one page that zooms and searches offline."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from llamasrv.profiling.documents import Document
from llamasrv.profiling.flamegraph import stacks
from llamasrv.profiling.report.charts import CHANGE_COLOURS, KIND_COLOURS, box_colour
from llamasrv.profiling.schemas import Stack
from llamasrv.profiling.sections import Section
from llamasrv.recording.provenance import describe

# Deeper frames count for their caller. The page's data is nested, and JSON encoders recurse.
MAX_DEPTH = 300
MAX_FUNCTIONS, MAX_NAME = 12, 70


def section(document: Document) -> Section:
    kept = stacks.without_idle_threads(document["stacks"])
    kinds, hottest = stacks.shares(kept), list(stacks.self_shares(kept).items())[:MAX_FUNCTIONS]
    functions = ("innermost function", "share"), [(name[:MAX_NAME], f"{share:.1%}") for name, share in hottest]
    conclusion = f"The time went to {', '.join(f'{kind} ({share:.0%})' for kind, share in kinds.items())}."
    conclusion += f" The hottest function is {hottest[0][0][:MAX_NAME]}, with {hottest[0][1]:.0%}."
    notes = [f"{stacks.total(kept)} samples, at {document['rate']} a second."]
    notes += [f"{describe(document['provenance'])}."] if document["provenance"] else []
    if not (difference := document.get("difference")):
        return Section("Flamegraph", conclusion, [functions], notes)
    rows = [
        (row["name"][:MAX_NAME], f"{row['before']:.1%}", f"{row['after']:.1%}", f"{row['change']:+.1%}")
        for row in difference["functions"] + difference["shares"]
    ]
    conclusion = f"The largest change is in {rows[0][0]}, from {rows[0][1]} to {rows[0][2]}. {conclusion}"
    return Section("Flamegraph", conclusion, [(("share of", "before", "after", "change"), rows)], notes)


def viewer_page(document: Document) -> str:
    """Return the page. With a difference, frames are coloured by the change in their share."""
    template = files(__package__).joinpath("viewer.html").read_text(encoding="utf-8")
    before = (document.get("difference") or {}).get("stacks")
    root = _tree(stacks.without_idle_threads(document["stacks"]), before)
    page = Environment(autoescape=True).from_string(template)
    return page.render(root=root, colours=CHANGE_COLOURS if before else KIND_COLOURS, section=section(document))


def _tree(samples: Sequence[Stack], before: Sequence[Stack] | None) -> dict[str, Any]:
    """Merge stacks into nested frames, each with the samples of itself and of its callees."""
    root: dict[str, Any] = {"name": "all", "value": stacks.total(samples), "colour": "#eef1f5", "children": []}
    nodes: dict[tuple[str, ...], dict[str, Any]] = {(): root}
    earlier, earlier_total = stacks.prefix_counts(before or (), MAX_DEPTH), stacks.total(before or ())
    for path, count in stacks.prefix_counts(samples, MAX_DEPTH).items():
        colour, opacity = box_colour(path, count / root["value"] - earlier[path] / earlier_total if before else None)
        nodes[path] = {"name": path[-1], "value": count, "colour": f"{colour}{int(255 * opacity):02x}", "children": []}
        nodes[path[:-1]]["children"].append(nodes[path])
    return root
