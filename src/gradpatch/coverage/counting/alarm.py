"""The message of the alarm for parameters that are not learning."""

from collections.abc import Collection, Iterator, Sequence

from gradpatch.coverage.causes import ADVICE
from gradpatch.coverage.records import ParameterRecord
from gradpatch.coverage.report import summary
from gradpatch.coverage.report.folding import Row, fold
from gradpatch.errors import printable
from gradpatch.learning import flaws

_MOST_ROWS = 10
EXPLAIN = "run one step inside `with gradpatch.explain(model) as found:`."


def alarm_message(
    parameters: Sequence[ParameterRecord], overdue: Collection[str], patience: int, compiled: bool
) -> str:
    trainable = [parameter for parameter in parameters if not parameter.frozen]
    rows = fold(trainable, lambda p: summary.verdict(p) if p.name in overdue else None)
    missing, flawed = ([row for row in rows if row.parameters[0].flawed is kind] for kind in (False, True))
    long_enough = summary.counted(patience, "synchronisation")
    lines = [
        *_section(missing, f"{_count(missing)} got no gradient on any rank for {long_enough} in a row:"),
        *_section(flawed, f"{_count(flawed)} got gradients in {long_enough} and did not learn:"),
    ]
    shown = missing[:_MOST_ROWS] + flawed[:_MOST_ROWS]
    lines += [f"{cause}: {' '.join(ADVICE[cause])}" for cause in summary.causes_in(shown)]
    if not all(row.parameters[0].finding for row in shown):
        lines.append(f"{'Steps are not traced under torch.compile. ' if compiled else ''}For the cause, {EXPLAIN}")
    elif {flaws.ZERO_GRADIENT, flaws.NON_FINITE}.intersection(summary.causes_in(flawed)):
        lines.append(f"To see where a gradient turns to zeros or NaN, {EXPLAIN}")
    lines.append("If this is intended, list the parameters in patch(model, expect_missing=[...]), or raise patience.")
    return "\n".join(lines)


def _count(rows: Sequence[Row]) -> str:
    return summary.counted(sum(len(row.parameters) for row in rows), "trainable parameter")


def _section(rows: Sequence[Row], heading: str) -> Iterator[str]:
    if rows:
        yield heading
    for row in rows[:_MOST_ROWS]:
        line = summary.name_of(row)
        if 1 < len(row.parameters) <= 2:
            line += f" ({', '.join(parameter.name for parameter in row.parameters)})"
        finding = row.parameters[0].finding
        if said := ", ".join(filter(None, [finding.cause if finding else "", summary.where_of(row)])):
            line += f": {said}"
        yield f"  {printable(line)}"
    if len(rows) > _MOST_ROWS:
        yield f"  ... and {len(rows) - _MOST_ROWS:,} more; gradpatch.report(model) lists them."
