"""Draws the report's charts as SVG. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree
from zlib import crc32

import numpy as np

from llamasrv.profiling.documents import cell_text
from llamasrv.profiling.flamegraph import stacks
from llamasrv.profiling.schemas import Phase, Stack
from llamasrv.profiling.sections import Bar
from llamasrv.profiling.tracing.timeline import NATIVE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY, INK, GREEN, RED = "#3b76c4", "#e8833a", "#a9b1bd", "#273142", "#2e9467", "#d1453b"
KIND_COLOURS = {"llama.cpp": "#8db6ea", "Python": "#f6b57f", "waiting": "#d3d8df"}
CHANGE_COLOURS = {"a larger share": RED, "a smaller share": BLUE}
TONES = {
    "native": BLUE,
    "python": ORANGE,
    "pass": GREEN,
    "undecided": ORANGE,
    "regression": RED,
    "worse": RED,
    None: GREY,
}
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Segoe UI", "Helvetica", "Arial"],
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "grid.color": "#e9ecf0",
}
SVG = "http://www.w3.org/2000/svg"
HALF_WIDTH_SIZE = (6.4, 3.5)
FULL_INCHES, ROW_INCHES, LABEL_POINTS = 13.0, 0.2, 8
MIN_BOX_WIDTH, MAX_ROWS = 0.003, 100


@contextmanager
def _figure(name: str, size: tuple[float, float], layout: Any = "constrained") -> Iterator[Figure]:
    from matplotlib import style
    from matplotlib.figure import Figure

    # The salt keeps the ids of several pictures on one page apart.
    with style.context(["default", STYLE, {"svg.hashsalt": name}]):
        yield Figure(size, layout=layout)


def _svg(figure: Figure, titles: Mapping[str, str] | None = None) -> str:
    """Return the figure as SVG that can be inlined in HTML. `titles` are tooltips, by the gid of their artist."""
    drawn = io.StringIO()
    figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    root = ElementTree.fromstring(drawn.getvalue())
    for element in list(root.iter()):
        # HTML knows no namespace prefixes.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if element.tag == "style":
            element.text = "svg text {pointer-events: none} svg path {stroke-linejoin: round}"
        elif element.tag == "g" and (title := (titles or {}).get(element.attrib.pop("id", ""))):
            ElementTree.SubElement(element, "title").text = title
    root.set("xmlns", SVG)
    return ElementTree.tostring(root, encoding="unicode")


def latency(points: Sequence[Sequence[float]], ranges: Sequence[Mapping[str, Any]]) -> str:
    """Plot the time per token by position, in two panels: on llama.cpp's scale, Python's share would be invisible."""
    table, middles = np.array(points), [(span["first"] + span["last"]) / 2 for span in ranges]
    with _figure("latency", HALF_WIDTH_SIZE) as figure:
        panels = figure.subplots(2, sharex=True, height_ratios=[3, 2])
        sides = ("llama.cpp", "native_ms", BLUE), ("Python", "python_ms", ORANGE)
        for axes, costs, (name, key, colour) in zip(panels, table.T[1:], sides, strict=False):
            means = [span[key] for span in ranges]
            top = 1.35 * max(float(np.percentile(costs, 98)), *means, 1e-3)
            axes.plot(table[:, 0], np.minimum(costs, top), ".", color=colour, alpha=0.3, markersize=4, mew=0)
            axes.plot(middles, means, "-o", color=colour, markersize=4, linewidth=1.6)
            axes.set(ylabel=f"{name}, ms", ylim=(0, 1.02 * top))
            axes.grid(axis="y")
        panels[1].set_xlabel("position in the context")
        figure.align_ylabels()
        return _svg(figure)


def phases(rows: Sequence[Phase]) -> str:
    """Plot a bar for the time in each phase."""
    tones = dict.fromkeys(NATIVE, "native") | dict.fromkeys(("remainder", "your program", "other models"))
    shown = [
        Bar(row["phase"], row["ms"], f"{row['share']:.2%}  ({row['ms']:,.1f} ms)", tones.get(row["phase"], "python"))
        for row in rows
        if row["ms"] > 0
    ]
    return bars(shown, "milliseconds")


def bars(rows: Sequence[Bar], axis: str, reference: float | None = None) -> str:
    """Plot a bar for each row, with its text. An interval is a black line, and a limit a red mark."""
    with _figure(axis, (HALF_WIDTH_SIZE[0], 0.8 + 0.25 * len(rows))) as figure:
        axes = figure.subplots()
        axes.barh(range(len(rows)), [row.value for row in rows], 0.7, color=[TONES[row.tone] for row in rows])
        # An interval of few rounds can be so wide that it would shrink all else, so it is cut at the edge.
        edge = 1.5 * max(reference or 0, *(max(row.value, row.limit or 0) for row in rows), 1e-9)
        for y, row in enumerate(rows):
            if row.low and row.high:
                axes.plot([row.low, min(row.high, 0.8 * edge)], [y, y], color=INK, linewidth=1.2)
            if row.limit:
                axes.plot([row.limit] * 2, [y - 0.45, y + 0.45], color=RED, linewidth=1.6)
            end = min(max(row.value, row.high or 0, row.limit or 0, reference or 0), 0.8 * edge)
            axes.annotate(row.text, (end, y), (5, 0), textcoords="offset points", va="center", fontsize=9)
        if reference:
            axes.axvline(reference, color=INK, linewidth=0.6, linestyle=":")
        axes.set_yticks(range(len(rows)), [cell_text(row.label)[-48:] for row in rows])
        axes.set(xlabel=cell_text(axis), xlim=(0, edge), ylim=(len(rows) - 0.4, -0.6))
        axes.tick_params(left=False)
        return _svg(figure)


def _boxes(samples: Sequence[Stack]) -> Iterator[tuple[tuple[str, ...], float, float]]:
    """Yield each frame's path, left edge and width. Sorted paths put a frame just before all that it calls."""
    total = stacks.total(samples)
    edges: dict[tuple[str, ...], float] = {(): 0.0}
    for path, count in sorted(stacks.prefix_counts(samples, MAX_ROWS).items()):
        left = edges[path] = edges[path[:-1]]
        edges[path[:-1]] += count / total
        if count / total >= MIN_BOX_WIDTH:
            yield path, left, count / total


def box_colour(path: tuple[str, ...], change: float | None) -> tuple[str, float]:
    """Return a frame's colour and opacity, by its kind or else by the change in its share."""
    if change is None:
        return KIND_COLOURS[stacks.kind(path[1:])], 0.7 + crc32(path[-1].encode(errors="replace")) % 30 / 100
    return (RED if change > 0 else BLUE, min(0.75, 0.1 + 3 * abs(change))) if abs(change) > 1e-9 else (GREY, 0.2)


def flamegraph(samples: Sequence[Stack], before: Sequence[Stack] | None = None) -> str:
    """Draw a flame graph, coloured by kind of time.

    Given `before`, it is red where a frame's share grew and blue where it shrank.
    """
    from matplotlib.patches import Rectangle

    boxes = list(_boxes(samples))
    titles: dict[str, str] = {}
    earlier, earlier_total = stacks.prefix_counts(before or (), MAX_ROWS), stacks.total(before or ())
    rows = max((len(path) for path, _, _ in boxes), default=1)
    # A monospace letter is 0.6 em wide.
    letters = FULL_INCHES * 72 / (0.61 * LABEL_POINTS)
    with _figure("flame", (FULL_INCHES, ROW_INCHES * rows), None) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(0, rows))
        axes.set_axis_off()
        for path, left, width in boxes:
            name, gid = cell_text(path[-1]), f"frame-{len(titles)}"
            change = width - earlier[path] / earlier_total if before else None
            titles[gid] = f"{name}: {width:.1%}" + ("" if change is None else f" ({change:+.1%})")
            box_style: Any = {
                "facecolor": box_colour(path, change),
                "edgecolor": "white",
                "linewidth": 0.6,
                "gid": gid,
            }
            axes.add_artist(Rectangle((left, len(path) - 1), width, 1, **box_style))
            if (max_letters := int(width * letters) - 1) >= 4:
                # Letters outside the font would only make matplotlib warn. The tooltip has them.
                label = name.encode("ascii", "replace").decode()
                label = label if len(label) <= max_letters else label[: max_letters - 1] + "…"
                font: Any = {"family": "monospace", "fontsize": LABEL_POINTS, "va": "center"}
                axes.text(left + 0.5 / letters, len(path) - 0.54, label, **font)
        return _svg(figure, titles)
