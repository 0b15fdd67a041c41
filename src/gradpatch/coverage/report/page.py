"""The report as HTML: one page with no script and no outside resource."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from typing import NamedTuple

from gradpatch.coverage.causes import ADVICE
from gradpatch.coverage.records import ModelRecord, ParameterRecord, Share
from gradpatch.coverage.report import summary
from gradpatch.coverage.report.folding import Row, fold
from gradpatch.errors import printable

_MOST_ROWS = 150
_MOST_RANK_COLUMNS = 64
_LEGEND = {"never": "never", "q0": "under 25%", "q1": "under 50%", "q2": "under 75%", "q3": "under 100%"}
_LEGEND |= {"always": "always", "frozen": "frozen"}


class _Cell(NamedTuple):
    """One cell of a heat map, with the label of its column."""

    label: str
    share: Share


def render_page(models: Sequence[ModelRecord]) -> str:
    style = resources.files("gradpatch.coverage.report").joinpath("page.css").read_text(encoding="utf-8")
    headline = summary.headline([parameter for model in models for parameter in model.parameters])
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Gradient coverage</title>\n<style>\n{style}</style>\n</head>\n<body>",
        f'<h1>Gradient coverage</h1>\n<p class="headline">{_text(headline)}</p>',
        *(line for model in models for line in _section(model)),
        "</body>\n</html>\n",
    ]
    return "\n".join(lines)


def _section(model: ModelRecord) -> Iterator[str]:
    if model.label:
        yield f"<h2>{_text(model.label)}</h2>\n<p>{_text(summary.headline(model.parameters))}</p>"
    yield f"<p>{_text(summary.scope(model))}</p>"
    table = summary.table(model, _MOST_ROWS)
    if table.cells:
        yield '<h3>Missing gradients</h3>\n<div class="scroll"><table class="rows">'
        kinds = ["words" if heading in summary.WORDY_COLUMNS else "number" for heading in table.headings]
        for tag, cells in [("th", table.headings), *(("td", cells) for cells in table.cells)]:
            yield "".join(["<tr>", *(f'<{tag} class="{k}">{_text(c)}</{tag}>' for k, c in zip(kinds, cells)), "</tr>"])
        yield "</table></div>"
    yield from (f'<p class="aside">{_text(aside)}</p>' for aside in (table.overflow, *summary.asides(model)) if aside)
    for cause in summary.causes_in(table.shown):
        yield f"<p><b>{cause}</b>: {_text(' '.join(ADVICE[cause]))}</p>"
    if model.syncs and not model.explained and (rows := _map_rows(model)):
        yield from _heat_maps(model, rows)


def _heat_maps(model: ModelRecord, rows: list[Row]) -> Iterator[str]:
    if len(rows) > _MOST_ROWS:
        yield f'<p class="aside">The maps show the worst {_MOST_ROWS} of {len(rows):,} rows.</p>'
        worst = sorted(
            range(len(rows)), key=lambda i: _pooled(rows[i], [p.any_rank for p in rows[i].parameters]).fraction
        )
        rows = [rows[index] for index in sorted(worst[:_MOST_ROWS])]
    yield "<h3>Modules against ranks</h3>\n<p>How often each rank gave a gradient.</p>"
    yield from _heat_map(rows, [_rank_cells(model, row) for row in rows], "Rank")
    if model.world_size > 1 and not model.parameters[0].by_rank:
        yield '<p class="aside">For every rank, make the report with gradpatch.report(model, gather=True).</p>'
    if model.parameters[0].trainable_by_bin:
        yield "<h3>Modules against time</h3>"
        column = summary.counted(model.bin_width, "synchronisation")
        yield f"<p>How often any rank gave a gradient. A column is {column}.</p>"
        yield from _heat_map(rows, [_time_cells(model, row) for row in rows], "Synchronisation")


def _heat_map(rows: Sequence[Row], cells: Sequence[Sequence[_Cell]], axis: str) -> Iterator[str]:
    columns = [cell.label for cell in cells[0]]
    span = 1 if len(columns) <= 12 else 4
    ticks = [
        (label if span == 1 else label.partition("-")[0], len(columns[i:][:span])) for i, label in enumerate(columns)
    ]
    yield f'<div class="scroll"><table class="map{" wide" if span == 1 else ""}"><tr><th class="name">{axis}</th>'
    yield "".join(f'<th scope="col" colspan="{width}">{label}</th>' for label, width in ticks[::span]) + "</tr>"
    for row, row_cells in zip(rows, cells):
        yield f'<tr><th scope="row" class="name" title="{_text(row.name)}">{_text(row.name)}</th>'
        for label, share in row_cells:
            shown = _text(str(share)) if share.whole else "frozen"
            yield f'<td class="{_shade(share)}" title="{axis} {label}: {shown}">{shown if span == 1 else ""}</td>'
        yield "</tr>"
    yield "</table></div>"
    keys = (f'<span><i class="{shade}"></i>{meaning}</span>' for shade, meaning in _LEGEND.items())
    yield f'<p class="legend">{"".join(keys)}</p>'


def _map_rows(model: ModelRecord) -> list[Row]:
    """The rows of the heat maps.

    Parameters with one history share a row. If that leaves too many, whole modules do, as deep as fits.
    """
    trainable = [parameter for parameter in model.parameters if not parameter.frozen]
    rows = fold(trainable, lambda p: (p.this_rank, p.by_rank, p.any_rank_by_bin, p.trainable_by_bin))
    if len(rows) <= _MOST_ROWS:
        return rows
    for depth in range(1, 16):
        modules: dict[str, list[ParameterRecord]] = {}
        for parameter in trainable:
            parts = parameter.name.split(".")
            modules.setdefault(".".join(parts[:depth] + ["*"] * (len(parts) > depth)), []).append(parameter)
        if len(modules) > _MOST_ROWS:
            break
        if len(modules) >= 8:  # Fewer would blur more than the worst rows leave out.
            rows = [Row(name, members) for name, members in modules.items()]
    return rows


def _rank_cells(model: ModelRecord, row: Row) -> list[_Cell]:
    cells = [_Cell("any", _pooled(row, [p.any_rank for p in row.parameters]))] if model.world_size > 1 else []
    if not row.parameters[0].by_rank:
        return [*cells, _Cell(str(model.rank), _pooled(row, [p.this_rank for p in row.parameters]))]
    totals = [sum(counts) for counts in zip(*(parameter.by_rank for parameter in row.parameters))]
    step = -(-len(totals) // _MOST_RANK_COLUMNS)
    for first in range(0, len(totals), step):  # A column of several ranks shows its worst, so that none is hidden.
        group = totals[first : first + step]
        cells.append(_Cell(_range(first, first + len(group) - 1), _pooled(row, [min(group)])))
    return cells


def _time_cells(model: ModelRecord, row: Row) -> list[_Cell]:
    given = map(sum, zip(*(parameter.any_rank_by_bin for parameter in row.parameters)))
    possible = map(sum, zip(*(parameter.trainable_by_bin for parameter in row.parameters)))
    return [
        _Cell(_range(first + 1, min(first + model.bin_width, model.syncs)), Share(part, whole))
        for first, part, whole in zip(range(0, model.syncs, model.bin_width), given, possible)
    ]


def _pooled(row: Row, counts: Sequence[int]) -> Share:
    return Share(sum(counts), sum(parameter.trainable for parameter in row.parameters))


def _shade(share: Share) -> str:
    if share.part == share.whole:
        return "always" if share.whole else "frozen"
    return f"q{4 * share.part // share.whole}" if share.part else "never"


def _range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _text(text: str) -> str:
    return escape(printable(text))
