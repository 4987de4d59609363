"""The race's figures as a table and a chart. Every ratio is turned so that more than 1 is better."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document

LOWER_IS_BETTER = ("ms", "s", "MiB")
# Beyond this ratio between two servers' token counts, their times are not those of the same work.
MAX_WORK_RATIO = 1.25
COLOURS = {
    "control": "#b8bcc4",
    "ik_llama.cpp": "#58a070",
    "llama-server ngram": "#e0a040",
    "llamasrv kernels off": "#8fb4e8",
    "llamasrv": "#2468c8",
}


def ratios(race: Document, event: str, name: str) -> list[float]:
    """Against the first server, for each round in which both finished."""
    row = race["figures"][event]
    pairs = [(own, base) for own, base in zip(row.get(name, ()), row[race["baseline"]], strict=False) if own and base]
    return [base / own if race["units"][event] in LOWER_IS_BETTER else own / base for own, base in pairs]


def _cell(race: Document, event: str, name: str) -> str:
    figures, found = race["figures"][event].get(name, []), ratios(race, event, name)
    failed = f", {figures.count(None)} failed" if None in figures else ""
    if not found:
        return failed.removeprefix(", ")
    if name == race["baseline"] or race["units"][event] == "%":
        return f"{statistics.median(filter(None, figures)):.4g} {race['units'][event]}{failed}"
    return f"{statistics.median(found):.2f}× ({min(found):.2f} to {max(found):.2f}){failed}"


def table(race: Document) -> str:
    names = list(race["servers"])
    rows = [[event, *(_cell(race, event, name) for name in names)] for event in race["figures"]]
    return documents.markdown_table(["", *names], rows)


def agent_table(race: Document) -> str:
    """The median counts of each server's agent sessions, with a warning if they differ much. Empty if none ran."""
    medians = {
        name: {count: statistics.median(one[count] for one in rounds) for count in rounds[0]}
        for name, rounds in race.get("agent_counts", {}).items()
        if rounds
    }
    if not medians:
        return ""
    rows = {count: [own[count] for own in medians.values()] for count in next(iter(medians.values()))}
    cells = [[count, *(f"{value:.0f}" for value in values)] for count, values in rows.items()]
    text = documents.markdown_table(["agent", *medians], cells)
    for count in ("last prompt", "generated tokens"):
        if max(rows[count]) > MAX_WORK_RATIO * min(rows[count]):
            text += f"\nThe servers differ in {count}, so their agent times are not for the same work.\n"
    return text


def chart(race: Document, path: Path) -> None:
    events, names = list(race["figures"]), [name for name in race["servers"] if name != race["baseline"]]
    with rc_context({"svg.hashsalt": "race", "text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(7.5, 1.3 + len(events) * (0.15 + 0.17 * len(names))), layout="constrained")
        axes, height = figure.subplots(), 0.8 / max(1, len(names))
        for index, name in enumerate(names):
            found = {row: values for row, event in enumerate(events) if (values := ratios(race, event, name))}
            middles = [statistics.median(values) for values in found.values()]
            spans = [(middle - min(v), max(v) - middle) for middle, v in zip(middles, found.values(), strict=True)]
            places = [row - 0.4 + (index + 0.5) * height for row in found]
            if found:
                whiskers: dict[str, Any] = {"xerr": list(zip(*spans, strict=True)), "error_kw": {"linewidth": 0.8}}
                bars = axes.barh(places, middles, height * 0.9, label=name, color=COLOURS.get(name), **whiskers)
                axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=1, linestyle="--")
        axes.set_yticks(range(len(events)), events)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel(f"Times as good as {race['baseline']}: median and range of {race['rounds']} rounds")
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})
