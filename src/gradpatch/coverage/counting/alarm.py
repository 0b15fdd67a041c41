"""The message of the alarm for parameters that get no gradient."""

from collections.abc import Collection, Sequence

from gradpatch.coverage.causes import ADVICE
from gradpatch.coverage.records import ParameterRecord
from gradpatch.coverage.report import summary
from gradpatch.coverage.report.folding import fold
from gradpatch.errors import printable

_MOST_ROWS = 10


def alarm_message(
    parameters: Sequence[ParameterRecord], overdue: Collection[str], patience: int, compiled: bool
) -> str:
    trainable = [parameter for parameter in parameters if not parameter.frozen]
    rows = fold(trainable, lambda p: (p.finding,) if p.name in overdue else None)
    shown = rows[:_MOST_ROWS]
    lines = [
        f"{summary.counted(len(overdue), 'trainable parameter')} got no gradient on any rank "
        f"for {summary.counted(patience, 'synchronisation')} in a row:"
    ]
    for row in shown:
        line = row.name
        if 1 < len(row.parameters) <= 2:
            line += f" ({', '.join(parameter.name for parameter in row.parameters)})"
        if finding := row.parameters[0].finding:
            line += f": {finding.cause}, {finding.where}" if finding.where else f": {finding.cause}"
        lines.append(f"  {printable(line)}")
    if len(rows) > len(shown):
        lines.append(f"  ... and {len(rows) - len(shown):,} more; gradpatch.report(model) lists them.")
    lines += [f"{cause}: {' '.join(ADVICE[cause])}" for cause in summary.causes_in(shown)]
    if not all(row.parameters[0].finding for row in shown):
        reason = "Steps are not traced under torch.compile. " if compiled else ""
        lines.append(f"{reason}For the cause, run one step inside `with gradpatch.explain(model) as found:`.")
    lines.append("If this is intended, list the parameters in patch(model, expect_missing=[...]), or raise patience.")
    return "\n".join(lines)
