"""Puts the gate's result into words, a table and bars."""

from __future__ import annotations

from llamasrv.profiling.documents import Document
from llamasrv.profiling.gate.blocks import TYPICAL_OUTPUT_TOKENS
from llamasrv.profiling.gate.verdicts import FORWARD
from llamasrv.profiling.sections import Bar, Section
from llamasrv.profiling.stats import CONFIDENCE, format_interval
from llamasrv.recording.provenance import describe

EXIT_CODES = {"pass": 0, "regression": 1, "undecided": 3}
_LEGEND = (
    "Ratios are time over {}, so lower is faster. The control is that against itself. In a chart, a black line is the "
    f"{CONFIDENCE:.0%} interval and a red mark the limit. Green passes, red fails, and orange is undecided."
)
_PHASES = (
    "Prefill and decode are per token: native's forward pass plus the layer's own work. Request is the wait for the "
    f"first token plus {TYPICAL_OUTPUT_TOKENS} native steps. Wall rows are plain elapsed time. Forward rows are the "
    "time per token inside forward passes, with llamasrv's kernels on."
)


def _describe_row(row: Document) -> str:
    # The kernels can regress while still faster than native, so a bare difference from native would mislead.
    if row["phase"] in FORWARD and row["limit"]:
        return f"{row['rung']} {row['phase']} ({row['ratio']:.3f} of native's time, limit {row['limit']:.3f})"
    return f"{row['rung']} {row['phase']} ({row['ratio'] - 1:+.1%})"


def _is_excused(row: Document) -> bool:
    return bool(row["verdict"] == "pass" and row["ratio"] > row["limit"])


def headline(document: Document) -> str:
    """Return the verdict as a sentence that names the rows that caused it."""
    verdict, reference = document["verdict"], document.get("revision") or (document["baseline"] and "the baseline")
    named = ", ".join(_describe_row(row) for row in document["rows"] if row["verdict"] == verdict)
    excused = ", ".join(map(_describe_row, filter(_is_excused, document["rows"])))
    limits = f"its limit against {reference or 'native'}, with a budget of {document['budget']:g}%"
    return {
        "pass": f"Pass: no row is shown to be over {limits}."
        + (f" These lie above it, but within what noise is allowed: {excused}." if excused else ""),
        "regression": f"Regression: each of these is over {limits}: {named}.",
        "undecided": f"Undecided: noise leaves open whether each of these is within {limits}: {named}. "
        "Raise --time-limit, or use a quieter machine.",
    }[verdict]


def section(document: Document) -> Section:
    revision, table, bars = document.get("revision"), [], []
    for row in document["rows"]:
        interval = "" if row["low"] == row["high"] == 1 else format_interval(row["low"], row["high"])
        ratio, limit = (value and f"{value:.3f}" for value in (row["ratio"], row["limit"]))
        table.append([row["phase"], row["rung"], row["ms"], ratio, interval, limit, row["rounds"], row["verdict"]])
        if interval and (revision or row["rung"] != "control"):
            label, tone = f"{row['phase']}: {row['rung']}", None if _is_excused(row) else row["verdict"]
            bars.append(
                Bar(label, row["ratio"], f"{row['ratio'] - 1:+.1%}", tone, row["low"], row["high"], row["limit"])
            )
    columns = "phase", "layer", "ms", "ratio", f"{CONFIDENCE:.0%} interval", "limit", "rounds", "verdict"
    reference = f"that of {revision}" if revision else "native's"
    notes = [*document.get("notes", ()), _LEGEND.format(reference), *[_PHASES] * (not revision)]
    notes.append(f"{describe(document['provenance'])}, {document.get('seconds', 0):.0f} s.")
    title = f"Against {revision or 'native llama.cpp'}"
    return Section(title, headline(document), [(columns, table)], notes, bars, f"time over {reference}", 1)
