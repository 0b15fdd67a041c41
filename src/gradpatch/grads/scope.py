"""Finds the end of the outermost backward, from anywhere inside it."""

import weakref
from collections.abc import Callable
from typing import Any

from gradpatch._torch.autograd import after_current_task, current_node
from gradpatch._torch.dynamo import never_compiled


class BackwardScope:
    """One call of `backward()`, with the inner ones that its reentrant checkpoints make."""

    def __init__(self, on_end: Callable[[], object] | None = None) -> None:
        self.ended = False
        self._on_end = on_end
        self._queued: weakref.ref[Callable[[], None]] | None = None
        self._handles: list[Any] = []

    @property
    def interrupted(self) -> bool:
        """Whether it ended in an exception. The autograd engine then drops its callbacks without calling them."""
        return self._queued is not None and self._queued() is None

    def follow(self) -> None:
        """Ask to hear of the running backward's end. Call it inside that backward, as often as you like."""
        if self._queued is None and not self.ended:
            callback = self._task_ended  # A new bound method, which only the engine keeps alive.
            self._queued = weakref.ref(callback)
            after_current_task(callback)

    @never_compiled
    def _resume(self, *ignored: object) -> None:
        self.follow()

    @never_compiled
    def _task_ended(self) -> None:
        self._queued = None
        while self._handles:
            self._handles.pop().remove()
        checkpoint = current_node()
        onward = [] if checkpoint is None else [node for node, _ in checkpoint.next_functions if node is not None]
        if onward:  # Only an inner backward has ended. The outer one goes on at these nodes.
            self._handles = [node.register_prehook(self._resume) for node in onward]
            return
        self.ended = True
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end()
