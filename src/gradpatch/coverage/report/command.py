"""The command `gradpatch report FILE`, which prints a saved report."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from fractions import Fraction

from gradpatch.coverage.records import tensor_share
from gradpatch.coverage.report import Report
from gradpatch.coverage.report.files import write_atomically
from gradpatch.errors import GradPatchError, some_of

BELOW_THRESHOLD = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a report from `gradpatch run --report` or Report.save")
    parser.add_argument(
        "--fail-under",
        metavar="N",
        type=_percentage,
        help=f"exit with status {BELOW_THRESHOLD} if under N percent of the trainable tensors got a gradient",
    )
    parser.add_argument(
        "--strict", action="store_true", help=f"exit with status {BELOW_THRESHOLD} if any parameter is not learning"
    )
    parser.add_argument("--html", metavar="OUT", help="also write a page with heat maps to OUT")


def run(arguments: argparse.Namespace) -> int:
    report = Report.load(arguments.file)
    if arguments.html is not None:
        if os.path.exists(arguments.html) and os.path.samefile(arguments.html, arguments.file):
            raise GradPatchError(f"--html {arguments.html!r} would overwrite the report. Name another file.")
        write_atomically(arguments.html, report.to_html())
    _show(report)
    failures = list(_failures(report, arguments.fail_under, arguments.strict))
    for failure in failures:
        print(failure, file=sys.stderr)
    return BELOW_THRESHOLD if failures else 0


def _failures(report: Report, fail_under: Fraction | None, strict: bool) -> Iterator[str]:
    nothing_counted = "" if report.syncs else "The report counts no synchronisation"
    covered = tensor_share(parameter for model in report.models for parameter in model.parameters)
    if fail_under and (nothing_counted or 100 * covered.part < fail_under * covered.whole):
        yield f"{nothing_counted or f'Tensor coverage is {covered}'}, which fails --fail-under {float(fail_under):g}."
    if strict and (nothing_counted or report.not_learning):
        yield f"{nothing_counted or f'Not learning: {some_of(list(report.not_learning))}'}, which fails --strict."


def _show(report: Report) -> None:
    from rich.console import Console

    console = Console()
    text = report.__rich__()
    text.plain = text.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(text, soft_wrap=True)


def _percentage(text: str) -> Fraction:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise argparse.ArgumentTypeError(f"must be a percentage from 0 to 100, not {text!r}")
    return Fraction(str(value))  # Exact, so that 57 of 100 tensors pass 57.
