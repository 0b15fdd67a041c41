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
        }

    def print_summary(self) -> None:
        if self:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(str(self.report()).encode(encoding, "backslashreplace").decode(encoding), flush=True)
