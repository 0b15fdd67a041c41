"""What one model's `.grad` holds on this rank that the other ranks have not seen."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradpatch.grads.arrivals import UNUSED, USED, Arrivals
from gradpatch.grads.scope import BackwardScope
from gradpatch.grads.table import ParameterTable
from gradpatch.grads.versions import GradientVersions
from gradpatch.grads.weak import weakly

Mask = NDArray[np.bool_]


class LocalGradients:
    """A model's parameters with their hooks. Its indices, like those of every mask, are the table's."""

    def __init__(
        self,
        table: ParameterTable,
        *,
        hold_nodes: bool,
        on_task: Callable[[], None] | None = None,
        on_backward_end: Callable[[], None] | None = None,
    ) -> None:
        self.table, self.parameters = table, table.parameters
        self.versions = GradientVersions()
        self.arrivals = Arrivals(self.parameters, hold_nodes=hold_nodes, on_task=weakly(self._task_began))
        self._on_task, self._on_backward_end = on_task, on_backward_end
        self._scope: BackwardScope | None = None
        self._partial = False

    def held(self, indices: Iterable[int]) -> dict[int, Tensor]:
        parameters = self.parameters
        return {index: gradient for index in indices if (gradient := parameters[index].grad) is not None}

    def pending(self, indices: Any = slice(None)) -> list[int]:
        """Those of these parameters that hold a gradient from a backward that has not been synchronised."""
        marks = self.arrivals.marks
        return list(self.held(np.arange(len(marks))[indices][marks[indices] != UNUSED].tolist()))

    def unmarked(self, indices: Any = slice(None)) -> dict[int, Tensor]:
        """The gradients of these parameters to which no hook has seen anything added since the last synchronisation."""
        marks = self.arrivals.marks
        return self.held(np.arange(len(marks))[indices][marks[indices] == UNUSED].tolist())

    def unseen(self, indices: Any, in_place: bool = False) -> list[int]:
        """Those of these parameters that have a new gradient although no hook saw one."""
        versions, reached = self.versions, self.arrivals.log.undefined
        return [
            index
            for index, gradient in self.unmarked(indices).items()
            if (
                versions.was_written_in_backward(index, gradient)
                if index in reached
                else versions.was_written_by_hand(index, gradient, in_place)
            )
        ]

    def mark_unseen(self, held: Mask) -> None:
        """Count as used what a kernel or the user wrote, and what came through a node that had no hook."""
        marks = self.arrivals.marks
        if unmarked := np.flatnonzero(held & (marks == UNUSED)).tolist():
            marks[self.unseen(unmarked, in_place=not marks.any())] = USED
            marks[self.arrivals.attach(index for index in unmarked if self.parameters[index].requires_grad)] = USED

    def remember_values(self, skip: Collection[int]) -> None:
        """Note what `.grad` holds before a backward, so that `unseen` can tell whether a kernel added to it."""
        reached = self.arrivals.log.undefined
        self.versions.remember_values({i: g for i, g in self.unmarked().items() if i not in reached}, skip)

    def note_failed_backward(self) -> None:
        """Bring `is_partial` up to date. Call it before anything can add to `.grad` again."""
        if self._scope is not None and self._scope.interrupted:
            self._scope, self._partial = None, True
        self._partial = self._partial and bool(self.pending())

    def is_partial(self) -> bool:
        """Whether `.grad` still holds what a backward left when it ended in an exception."""
        self.note_failed_backward()
        return self._partial

    def mark_synchronised(self, indices: list[int] | None = None) -> None:
        """Note that these gradients, by default all, are now the same on every rank."""
        if indices is None:
            self._scope, self._partial = None, False
        self.arrivals.clear(slice(None) if indices is None else indices)
        self.versions.record(self.held(range(len(self.parameters)) if indices is None else indices))

    def swap(self, gradients: Iterable[Tensor | None] | None) -> list[Tensor | None]:
        """Put these gradients in place, or none at all, and return the former ones."""
        former = [parameter.grad for parameter in self.parameters]
        for parameter, gradient in zip(self.parameters, gradients or [None] * len(former)):
            parameter.grad = gradient
        return former

    def _task_began(self) -> None:
        self.note_failed_backward()
        if self._scope is None or self._scope.ended:
            self._scope = BackwardScope(self._on_backward_end)
        self._scope.follow()
        if self._on_task is not None:
            self._on_task()
