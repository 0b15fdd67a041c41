"""What one model's `.grad` holds on this rank that the other ranks have not seen."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradpatch.grads.accumulation import LocalPasses, Snapshot
from gradpatch.grads.arrivals import CLEARED, SENT, UNUSED, USED, Arrivals
from gradpatch.grads.scope import BackwardScope
from gradpatch.grads.table import ParameterTable
from gradpatch.grads.values import gradients_of, nonzero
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
        hooked: Sequence[Tensor] | None = None,
        kind: Callable[..., Arrivals] = Arrivals,
    ) -> None:
        """`hooked` has the tensors that backward reaches, if those are not the table's parameters."""
        self.table, self.parameters = table, table.parameters
        self.versions = GradientVersions()
        self.arrivals = kind(hooked or self.parameters, hold_nodes=hold_nodes, on_task=weakly(self._task_began))
        self._on_task, self._on_backward_end = on_task, on_backward_end
        self._scope: BackwardScope | None = None
        self._partial = self._lost_a_pass = False
        self.local_passes = LocalPasses(self.parameters, self.arrivals, self.versions)
        self._at_forward: Snapshot | None = None
        self._earlier_results: Snapshot | None = None

    def holds_any(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def replaced(self) -> list[int]:
        """The parameters that have a new tensor as their gradient, which no backward gave them."""
        return [i for i, gradient in self.unmarked().items() if not self.versions.is_same_tensor(i, gradient)]

    def held(self, indices: Iterable[int]) -> dict[int, Tensor]:
        parameters = self.parameters
        if indices == range(len(parameters)) and type(None) not in set(map(type, every := gradients_of(parameters))):
            return dict(enumerate(every))
        return {index: gradient for index in indices if (gradient := parameters[index].grad) is not None}

    def remaining(self, indices: Iterable[int]) -> dict[int, Tensor]:
        """What is left of these gradients on this rank, whether it has been synchronised or not."""
        return self.held(indices)

    def own_part(self, index: int) -> Tensor:
        """As much of the parameter as this rank has."""
        return self.parameters[index]

    def pending(self, indices: Any = slice(None)) -> list[int]:
        """Those of these parameters that hold a gradient from a backward that has not been synchronised."""
        marks = self.arrivals.marks
        return list(self.held(np.arange(len(marks))[indices][marks[indices] != UNUSED].tolist()))

    def unmarked(self, indices: Any = slice(None)) -> dict[int, Tensor]:
        """The gradients of these parameters to which no hook has seen anything added since the last synchronisation."""
        marks = self.arrivals.marks
        return self.held(np.arange(len(marks))[indices][_is_unmarked(marks[indices])].tolist())

    def _unseen(self, indices: Any, in_place: bool) -> list[int]:
        """Those of these parameters that have a new gradient although no hook saw one."""
        unreached = self.unmarked(indices)
        reached = {index: unreached.pop(index) for index in unreached.keys() & self.arrivals.log.undefined}
        return self.versions.written_in_backward(reached) + self.versions.written_by_hand(unreached, in_place)

    def mark_unseen(self, held: Mask) -> None:
        """Count as used what a kernel or the user wrote, and what came through a node that had no hook."""
        marks = self.arrivals.marks
        if UNUSED not in self.arrivals.log.marks and CLEARED not in self.arrivals.log.marks:
            return
        if unmarked := np.flatnonzero(held & _is_unmarked(marks)).tolist():
            marks[self._unseen(unmarked, in_place=self.got_nothing)] = USED
            marks[self.arrivals.attach(index for index in unmarked if self.parameters[index].requires_grad)] = USED

    def mark_nonzero(self, indices: list[int]) -> None:
        self.arrivals.marks[nonzero(self.held(indices))] = USED

    @property
    def got_nothing(self) -> bool:
        """Whether no backward has given any gradient since the last synchronisation."""
        return USED not in self.arrivals.log.marks and SENT not in self.arrivals.log.marks

    @property
    def in_backward(self) -> bool:
        """Whether a backward has reached the parameters and is still running."""
        return self._scope is not None and not (self._scope.ended or self._scope.interrupted)

    def remember_local_passes(self) -> None:
        """Note what the local passes have left, at the forward whose backward is to synchronise it."""
        if (
            self._at_forward is None
            and self.arrivals.log.marks.count(UNUSED) < len(self.parameters)
            and not self.in_backward
        ):
            self._at_forward = Snapshot(self.held(range(len(self.parameters))))

    def were_edited(self, stepped: Collection[int]) -> bool:
        """Whether `.grad` holds anything but zeros and what `remember_local_passes` saw. It waits for the device.

        An earlier result may remain where no step is coming, as a critic's does while its generator trains.
        """
        remains = {i for i, gradient in self.unmarked().items() if self.versions.is_same_tensor(i, gradient)}
        own = set(range(len(self.parameters))) - remains.difference(stepped)
        return not (self._at_forward or Snapshot({})).explains(self.held(own))

    def remember_earlier_results(self) -> None:
        """Note what is left of the last synchronisation's results, before a backward adds to them."""
        kept = {index: g for index, g in self.unmarked().items() if self.versions.is_same_tensor(index, g)}
        if self.got_nothing or self._earlier_results is None:  # They may have been cleared since the last call.
            self._earlier_results = Snapshot(kept) if kept else None

    @property
    def may_hold_earlier_result(self) -> bool:
        return self._earlier_results is not None

    def held_earlier_result(self) -> bool:
        """Whether a gradient has grown from what `remember_earlier_results` saw. It waits for the device."""
        grown = self.held(self._earlier_results.nonzero() if self._earlier_results else ())
        return any(self.versions.is_same_tensor(*entry) for entry in grown.items())

    def remember_values(self, skip: Collection[int]) -> None:
        """Note what `.grad` holds before a backward, so that `mark_unseen` can tell whether a kernel added to it."""
        reached = self.arrivals.log.undefined
        self.versions.remember_values({i: g for i, g in self.unmarked().items() if i not in reached}, skip)

    def note_failed_backward(self) -> None:
        """Bring `is_partial` up to date. Call it before anything can add to `.grad` again."""
        if self._scope is not None and self._scope.interrupted:
            self._scope, self._partial = None, True
        self._partial = self._partial and (self.in_backward or bool(self.pending()))

    def note_failed_loss(self) -> None:
        """Note a backward that failed before it reached the parameters, and so left their gradients incomplete."""
        self._lost_a_pass = True

    def is_partial(self) -> bool:
        """Whether `.grad` still holds what a backward left when it ended in an exception."""
        self.note_failed_backward()
        return self._partial or self._lost_a_pass

    def mark_synchronised(self, indices: list[int] | None = None) -> None:
        """Note that these gradients, by default all, are now the same on every rank."""
        if indices is None:
            self._scope = self._at_forward = self._earlier_results = None
            self._partial = self._lost_a_pass = False
        self.local_passes.forget(indices)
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
            self._scope, self._at_forward = BackwardScope(self._on_backward_end), None
            self.local_passes.review_changed()
        self._scope.follow()
        if self._on_task is not None:
            self._on_task()


def _is_unmarked(marks: NDArray[np.uint8]) -> Mask:
    return np.asarray((marks == UNUSED) | (marks == CLEARED))
