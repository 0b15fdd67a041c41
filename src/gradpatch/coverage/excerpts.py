"""Takes the source around each finding into the report, so that showing a report never opens a file that it names."""

import linecache
from collections.abc import Iterable

from gradpatch.coverage.records import Excerpt, ParameterRecord

_LINES_AROUND = 2
_LONGEST_LINE = 200


def excerpts_for(parameters: Iterable[ParameterRecord]) -> tuple[Excerpt, ...]:
    sites = (p.finding.site for p in parameters if p.finding and p.finding.site)
    excerpts = []
    for file, line in dict.fromkeys((one.file, one.line) for site in sites for one in (site, site.own)):
        if 0 < line <= len(source := linecache.getlines(file)):
            first = max(line - _LINES_AROUND, 1)
            lines = tuple(
                text.rstrip().expandtabs()[:_LONGEST_LINE] for text in source[first - 1 : line + _LINES_AROUND]
            )
            excerpts.append(Excerpt(file, line, first, lines))
    return tuple(excerpts)
