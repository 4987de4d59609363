"""Formats the gate's result for a terminal and as Markdown."""

from __future__ import annotations

from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.gate.blocks import TYPICAL_OUTPUT_TOKENS
from llamasrv.profiling.gate.verdicts import FORWARD, WALL_ALLOWANCE
from llamasrv.profiling.stats import CONFIDENCE, format_interval
from llamasrv.recording.provenance import describe

EXIT_CODES = {"pass": 0, "regression": 1, "undecided": 3}
COLUMNS = ("phase", "layer", "ms", "over native", "ratio", f"{CONFIDENCE:.0%} interval", "limit", "rounds", "verdict")
LEGEND = (
    "Ratios are time over native's, so lower is faster. Prefill and decode are per token: native's forward pass plus "
    f"the layer's own work. Request is the wait for the first token plus {TYPICAL_OUTPUT_TOKENS} native steps. "
    f"Wall rows are plain elapsed time, and pass within {WALL_ALLOWANCE:.0%} more than their limit unless "
    "proven to exceed it. Forward rows are the time per token inside forward passes, with llamasrv's kernels on."
)


def table(document: Document) -> list[list[object]]:
    """Return the cells of each row, in the order of `COLUMNS`."""
    return [
        [
            row["phase"],
            row["rung"],
            row["ms"],
            "" if row["rung"] == "native" else f"{row['extra_ms']:+.2f}",
            f"{row['ratio']:.3f}",
            "" if row["rung"] == "native" else format_interval(row["low"], row["high"]),
            row["limit"] and f"{row['limit']:.3f}",
            row["rounds"],
            row["verdict"],
        ]
        for row in document["rows"]
    ]


def _describe_row(row: Document) -> str:
    # The kernels can regress while still faster than native, so a bare difference from native would mislead.
    if row["phase"] in FORWARD and row["limit"]:
        return f"{row['rung']} {row['phase']} ({row['ratio']:.3f} of native's time, limit {row['limit']:.3f})"
    return f"{row['rung']} {row['phase']} ({row['ratio'] - 1:+.1%})"


def headline(document: Document) -> str:
    """Return the verdict as a sentence that names the rows that caused it."""
    verdict = document["verdict"]
    named = ", ".join(_describe_row(row) for row in document["rows"] if row["verdict"] == verdict)
    budget = f"{document['budget']:g}% of {'the baseline' if document['baseline'] else 'native'}"
    return {
        "pass": f"Pass: every layer is within {budget}.",
        "regression": f"Regression: not within {budget}: {named}.",
        "undecided": f"Undecided: noise leaves open whether these are within {budget}: {named}. "
        "Raise --time-limit, or use a quieter machine.",
    }[verdict]


def footnotes(document: Document) -> list[str]:
    return [*document["notes"], LEGEND, f"{describe(document['provenance'])}, {document['seconds']:.0f} s."]


def markdown(document: Document) -> str:
    notes = "\n\n".join(map(documents.markdown_text, footnotes(document)))
    rows = documents.markdown_table(COLUMNS, table(document))
    return f"### llamasrv against native llama.cpp\n\n**{headline(document)}**\n\n{rows}\n{notes}\n"


def show(document: Document) -> None:
    documents.print_table(COLUMNS, table(document))
    print("", *footnotes(document), "", headline(document), sep="\n")
