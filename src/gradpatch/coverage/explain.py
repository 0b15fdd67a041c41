"""`explain`: watch one step, and say why each missing gradient is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from gradpatch.coverage.causes import FROZEN, UNKNOWN, Finding
from gradpatch.coverage.records import ModelRecord, ParameterRecord
from gradpatch.coverage.report import Report


@contextmanager
def explain(model: nn.Module) -> Iterator[Report]:
    found = Report()
    yield found
    records = []
    for name, p in model.named_parameters():
        given = int(p.grad is not None)
        finding = None if given else Finding(UNKNOWN if p.requires_grad else FROZEN)
        records.append(ParameterRecord(name, p.numel(), 1, given, given, not p.requires_grad, finding=finding))
    found.models = [ModelRecord(tuple(records), 1, explained=True)]
