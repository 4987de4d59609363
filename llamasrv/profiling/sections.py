"""What a tool has to say about its result. A terminal, Markdown and the report all show it from this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llamasrv.profiling import documents

Table = tuple[Sequence[str], Sequence[Sequence[object]]]


class Bar(NamedTuple):
    """One row of a chart. `tone` is a key of `charts.TONES`."""

    label: str
    value: float
    text: str
    tone: str | None = "native"
    low: float | None = None
    high: float | None = None
    limit: float | None = None


class Section(NamedTuple):
    title: str
    conclusion: str
    tables: Sequence[Table]
    notes: Sequence[str]
    bars: Sequence[Bar] = ()
    axis: str = ""
    """What the bars measure."""
    reference: float | None = None
    """The value at which the chart has a line."""

    def show(self) -> None:
        for table in self.tables:
            documents.print_table(*table)
            print()
        print(*map(documents.cell_text, [*self.notes, "", self.conclusion]), sep="\n")

    def markdown(self) -> str:
        tables = "\n".join(documents.markdown_table(*table) for table in self.tables)
        notes = "\n\n".join(map(documents.markdown_text, self.notes))
        return f"### {self.title}\n\n**{documents.markdown_text(self.conclusion)}**\n\n{tables}\n{notes}\n"
