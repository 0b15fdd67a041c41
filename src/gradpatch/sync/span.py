"""Find the end of the outermost backward, from anywhere inside it."""

import weakref
from collections.abc import Callable
from typing import Any

from gradpatch import _torch


class Span:
    """One call of `backward()`, with the inner ones that its reentrant checkpoints make."""

    def __init__(self, on_end: Callable[[], object] | None = None) -> None:
        self.ended = False
        self._on_end = on_end
        self._queued: weakref.ref[Callable[[], None]] | None = None
        self._handles: list[Any] = []

    @property
    def interrupted(self) -> bool:
        """After an exception the engine drops its callbacks without calling them."""
        return self._queued is not None and self._queued() is None

    @_torch.never_compiled
    def follow(self, *ignored: object) -> None:
        """Call inside backward, as often as you like."""
        if self._queued is None and not self.ended:
            callback = self._task_ended  # A new bound method, which only the engine keeps alive.
            self._queued = weakref.ref(callback)
            _torch.after_current_task(callback)

    @_torch.never_compiled
    def _task_ended(self) -> None:
        self._queued = None
        while self._handles:
            self._handles.pop().remove()
        checkpoint = _torch.current_node()
        onward = [] if checkpoint is None else [node for node, _ in checkpoint.next_functions if node is not None]
        if onward:  # Only an inner backward has ended. The outer one goes on at these nodes.
            self._handles = [node.register_prehook(self.follow) for node in onward]
            return
        self.ended = True
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end()
