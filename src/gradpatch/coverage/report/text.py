"""The report as text. Rows are never wrapped or cut, so that a name or a file:line can be searched for and clicked."""

import html
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gradpatch.coverage.causes import ADVICE
from gradpatch.coverage.records import ModelRecord
from gradpatch.coverage.report import summary
from gradpatch.errors import printable

if TYPE_CHECKING:
    from rich.text import Text

_WIDEST_COLUMN = 80

_Line = tuple[str, str]  # The text and its style.


def render(models: Sequence[ModelRecord]) -> "Text":
    from rich.text import Text

    return Text("\n").join(Text(line, style=style) for line, style in _lines(models))


def as_html(text: "Text") -> str:
    """An HTML fragment for notebooks, which leaves the page's own colours and styles alone."""
    return f'<pre style="white-space:pre;overflow-x:auto;line-height:1.35">{html.escape(text.plain)}</pre>'


def advice_lines(cause: str) -> list[str]:
    meaning, cure = ADVICE[cause]
    return [f"{cause}: {meaning}", f"  {cure}"]


def _lines(models: Sequence[ModelRecord]) -> Iterator[_Line]:
    yield f"Gradient coverage: {summary.headline([p for model in models for p in model.parameters])}", "bold"
    causes: list[str] = []
    for model in models:
        if len(models) > 1:
            yield "", ""
            yield f"{printable(model.label)}: {summary.headline(model.parameters)}", "bold"
        if not model.explained:
            yield summary.scope(model), ""
        table = summary.table(model)
        asides = summary.asides(model)
        if table.cells:
            yield "", ""
            yield from _table_lines(table)
            if asides:
                yield "", ""
        yield from ((aside, "dim") for aside in asides)
        causes += summary.causes_in(table.shown)
    if causes:
        yield "", ""
    for cause in dict.fromkeys(causes):
        yield from ((line, "") for line in advice_lines(cause))


def _table_lines(table: summary.Table) -> Iterator[_Line]:
    from rich.cells import cell_len

    widths = [min(_WIDEST_COLUMN, max(map(cell_len, column))) for column in zip(table.headings, *table.cells)]

    def aligned(cells: Sequence[str]) -> str:
        padded = []
        for heading, cell, width in zip(table.headings, cells, widths):
            padding = " " * (width - cell_len(cell))
            padded.append(cell + padding if heading in summary.WORDY_COLUMNS else padding + cell)
        return "  ".join(padded).rstrip()

    yield aligned(table.headings), "bold"
    for row, cells in zip(table.shown, table.cells):
        yield aligned(cells), "red" if row.parameters[0].reason else "yellow"
    if table.overflow:
        yield table.overflow, "dim"
