"""A run's coverage in the forms that a framework shows: figures for its logger, and a table for the terminal."""

import sys

from gradpatch import RunCoverage


class LoggedCoverage(RunCoverage):
    """A `RunCoverage` that also gives figures for a logger and prints a summary."""

    def metrics(self) -> dict[str, float]:
        """The figures for a framework's logger. They are the same on all ranks."""
        if not (report := self.report()).syncs:
            return {}
        return {
            "gradpatch/tensor_coverage": report.tensor_coverage,
            "gradpatch/element_coverage": report.element_coverage,
            "gradpatch/not_learning": float(len(report.not_learning)),
        }

    def print_summary(self) -> None:
        """Print the report, or only its first line if every parameter learns."""
        if self:
            text = str(report := self.report())
            text = text if report.not_learning or not report.syncs else text.partition("\n")[0]
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
