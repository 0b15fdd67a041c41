"""The counts and the alarm of one patched model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn

from gradpatch.coverage.causes import FROZEN, Finding
from gradpatch.coverage.counting.alarm import alarm_message
from gradpatch.coverage.counting.counts import Counts
from gradpatch.coverage.names import match_globs, plain_name, spellings
from gradpatch.coverage.records import ModelRecord, ParameterRecord
from gradpatch.coverage.report import Report
from gradpatch.coverage.tracing.step_tracing import StepTracer
from gradpatch.errors import GradPatchError, warn
from gradpatch.options import Options, as_globs
from gradpatch.step.engine import SyncResult


class Monitor:
    """Counts an engine's results and sounds the alarm.

    It never communicates, and keeps neither module nor parameters alive.
    """

    def __init__(
        self,
        module: nn.Module,
        named_parameters: Sequence[tuple[str, nn.Parameter]],
        options: Options,
        *,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._rank, self._world_size = rank, world_size
        self._names = [plain_name(name) for name, _ in named_parameters]
        self._spellings = spellings(module, named_parameters)
        self._elements = [0 if nn.parameter.is_lazy(p) else p.numel() for _, p in named_parameters]
        self._trainable_at_start = [parameter.requires_grad for _, parameter in named_parameters]
        self._counts = Counts(len(self._names))
        self._warned = np.zeros(len(self._names), bool)
        # Each cause, with the number of gradients that the parameter had got by then.
        self._findings: dict[int, tuple[Finding, int]] = {}
        self._tracer = StepTracer(module, self._names)
        self._notes: list[str] = []
        self.options = options

    @property
    def options(self) -> Options:
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        self._options = options
        earlier_notes = self._notes
        self._expected, self._notes = match_globs(as_globs(options.expect_missing), self._spellings)
        self._watched = ~np.array(self._expected, bool)
        if options.on_missing == "warn":
            self._watched &= ~self._warned
        self._speaks = options.on_missing == "raise" or (options.on_missing == "warn" and self._rank == 0)
        if self._rank == 0 and options.on_missing != "ignore":
            for note in self._notes:
                if note not in earlier_notes:
                    warn(note)
        if not self._speaks:
            self._tracer.stop()
        elif options.patience == 1 and not self._counts.syncs:
            self._tracer.start(0)

    def record(self, result: SyncResult) -> None:
        """Count one synchronisation, and warn or raise if a parameter has run out of patience."""
        counts, patience = self._counts, self._options.patience
        counts.add(*result)
        if not self._speaks:
            return
        missed = counts.missed_in_a_row * self._watched
        if missed.max(initial=0) < patience - 1 and not self._tracer.running:
            return
        overdue = (missed >= patience) & result.trainable
        if self._tracer.running and (found := self._tracer.finish(np.flatnonzero(overdue).tolist())):
            gradients = counts.any_rank().tolist()
            self._findings.update((index, (finding, gradients[index])) for index, finding in found.items())
        if patience > 1 and (missed == patience - 1).any():
            self._tracer.start(counts.syncs)
        if overdue.any():
            self._sound_alarm(overdue)

    def close(self) -> None:
        """Remove any hook. The counts stay readable."""
        self._tracer.stop()

    def report(self, gather: Callable[[Any], list[Any]] | None = None) -> Report:
        """The counts so far. `gather`, if given, takes a JSON value and returns every rank's."""
        model = ModelRecord(
            tuple(self._records()),
            self._counts.syncs,
            rank=self._rank,
            world_size=self._world_size,
            bin_width=self._counts.bin_width,
            notes=tuple(self._notes),
        )
        return Report([model if gather is None else model.with_ranks(gather(model.counts_here))])

    def _sound_alarm(self, overdue: np.ndarray) -> None:
        names = {self._names[index] for index in np.flatnonzero(overdue)}
        message = alarm_message(self._records(), names, self._options.patience, self._tracer.saw_compiled_code)
        if self._options.on_missing == "raise":
            raise GradPatchError(message)
        self._warned |= overdue
        self._watched &= ~overdue
        warn(message)

    def _records(self) -> list[ParameterRecord]:
        counts = self._counts
        records = []
        for index, (any_rank, trainable) in enumerate(zip(*counts.by_bin())):
            frozen = not any(trainable) if counts.syncs else not self._trainable_at_start[index]
            records.append(
                ParameterRecord(
                    self._names[index],
                    self._elements[index],
                    trainable=sum(trainable),
                    any_rank=sum(any_rank),
                    this_rank=int(counts.this_rank[index]),
                    frozen=frozen,
                    expected=self._expected[index],
                    finding=Finding(FROZEN) if frozen else self._finding(index, sum(any_rank)),
                    any_rank_by_bin=tuple(any_rank),
                    trainable_by_bin=tuple(trainable),
                )
            )
        return records

    def _finding(self, index: int, gradients: int) -> Finding | None:
        """The cause that was traced for it, which holds until its next gradient."""
        finding, gradients_then = self._findings.get(index, (None, 0))
        return finding if gradients == gradients_then else None
