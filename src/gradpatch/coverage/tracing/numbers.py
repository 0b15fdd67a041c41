"""Follows a value that has left torch, as through `.item()`, to the later calls into torch that use it."""

from collections.abc import Iterable, Mapping
from types import CodeType, FrameType

from torch import Tensor

from gradpatch.coverage.tracing.flow import Flow
from gradpatch.coverage.tracing.reach import WHOLE, Reach, reach_of

_Frame = tuple[int, CodeType]  # Holding the frame itself would keep its activations alive.


class Numbers:
    """The values of one step that have become Python's."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        # By the frames that it passes through, innermost first: its value in the flow, and its reach in each.
        self._escapes: dict[tuple[tuple[_Frame, int], ...], tuple[int, dict[_Frame, Reach]]] = {}

    def follow(self, value: int, frames: Iterable[FrameType]) -> bool:
        """Follow a value that the first of these frames has converted. Return False if its source cannot be read."""
        reaches: dict[_Frame, Reach] = {}
        places, callee, keys = [], "", WHOLE
        for frame in frames:
            if (reach := reach_of(frame.f_code, frame.f_lineno or 0, callee, keys)) is None:
                return False
            reaches[id(frame), frame.f_code] = reach
            places.append(((id(frame), frame.f_code), frame.f_lineno))
            callee = frame.f_code.co_name
            if not (keys := reach.returned):
                break
        if (earlier := self._escapes.get(tuple(places))) is not None:  # A loop must not make each later call slower.
            value = self._flow.add([(earlier[0], None), (value, None)])
        self._escapes[tuple(places)] = value, reaches
        return True

    def used_in(self, stack: Mapping[_Frame, FrameType]) -> list[int]:
        """The values with which the running call into torch is computed."""
        used = []
        for value, reaches in self._escapes.values():
            key = next((key for key in reaches if key in stack), None)  # The others have yet to be returned to.
            names = reaches[key].names_by_line.get(stack[key].f_lineno, ()) if key else ()
            if key and any(not _is_differentiable(stack[key].f_locals.get(name)) for name in names):
                used.append(value)
        return used


def _is_differentiable(value: object) -> bool:
    """Whether a name holds something else after all, as the first of `loss, accuracy = model(batch)` does."""
    return isinstance(value, Tensor) and value.requires_grad
