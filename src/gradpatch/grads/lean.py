"""Arrival hooks that can sleep through a backward whose course is known, so that no Python runs for each tensor.

A hook on an autograd node costs host time for good, even once it is removed. One on the tensor does not. But that
cannot tell whether its gradient was defined, and the user's own may follow it. Where either matters, nodes are hooked.
"""

import functools
import operator
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradpatch._torch.autograd import after_current_task, current_node, use_quick_hook_table, will_execute
from gradpatch._torch.dynamo import skip_when_compiling
from gradpatch.grads.arrivals import UNUSED, USED, Arrivals
from gradpatch.grads.weak import weakly


class Sleepers:
    """The hooks of some parameters, which sleep and wake together."""

    def __init__(self, indices: Sequence[int], hooks: "dict[int, tuple[Any, int, Callable[..., None]]]") -> None:
        self.indices = np.array(indices, np.intp)
        self.tables = [hooks[index][0] for index in indices]
        self.keys = [hooks[index][1] for index in indices]
        self.hooks = [hooks[index][2] for index in indices]


class LeanArrivals(Arrivals):
    """Like `Arrivals` with `hold_nodes`. While it `is_lean`, a `.grad` that backward reaches counts as given."""

    def __init__(self, parameters: Sequence[Tensor], *, hold_nodes: bool, on_task: Callable[[], None]) -> None:
        self.is_lean = tensor_hooks_suffice()
        self._on_task, self._wake_weakly = on_task, weakly(self._wake_all)
        self._hooks: dict[int, tuple[Any, int, Callable[..., None]]] = {}
        self._deferred: tuple[Callable[[], None], Any] | None = None
        self._run_deferred_weakly = weakly(self._run_deferred)
        self._tables: list[Any] = []
        self._asleep: dict[Hashable, Sleepers] = {}
        self._local: tuple[list[bool] | None, Sleepers] | None = None  # For the parameters that the last one reached.
        super().__init__(parameters, hold_nodes=hold_nodes, on_task=weakly(self._task_began))

    def hook_nodes(self) -> None:
        if self.is_lean:
            self.is_lean, self.log.skips_read, self._asleep = False, True, {}
            self.nodes[:] = [None] * len(held := list(self.nodes))
            self.attach()
            del held  # They had to stay alive until they were hooked.

    def after_running_node(self, callback: Callable[[], None]) -> None:
        """In a parameter's hook: call back once the user's hooks on its node have run too."""
        if not self.is_lean:
            return callback()
        self._remove_deferred()  # An exception may have kept it from running.
        self._deferred = callback, current_node().register_hook(self._run_deferred_weakly)

    def sleepers(self, indices: Sequence[int]) -> Sleepers:
        return Sleepers(indices, self._hooks)

    def sleep(self, groups: dict[Hashable, Sleepers]) -> None:
        """Mark these as used, and take their hooks off until `wake` or the end of the running task."""
        if self.is_lean and not self._asleep:
            self._asleep = dict(groups)
            for group in groups.values():
                self.marks[group.indices] = USED
                deque(map(operator.delitem, group.tables, group.keys), 0)
            after_current_task(_Alarm(self._wake_weakly))

    def sleep_through_task(self) -> None:
        """Mark all that the running task will reach. Call it for a backward whose gradients stay where they are."""
        if self.is_lean:
            ahead = will_execute(self.nodes) if UNUSED in self.log.marks else self._local and self._local[0]
            if self._local is None or self._local[0] != ahead:
                self._local = ahead, self.sleepers([index for index in self._hooks if not ahead or ahead[index]])
            self.sleep({None: self._local[1]})

    def wake(self, key: Hashable) -> None:
        if (group := self._asleep.pop(key, None)) is not None and self.close.alive:
            deque(map(operator.setitem, group.tables, group.keys, group.hooks), 0)

    def _run_deferred(self) -> None:
        if (deferred := self._deferred) is not None:
            self._remove_deferred()
            deferred[0]()

    def _remove_deferred(self) -> None:
        if self._deferred is not None:
            self._deferred[1].remove()
            self._deferred = None

    def _wake_all(self) -> None:
        for key in list(self._asleep):
            self.wake(key)

    def _task_began(self) -> None:
        if self.is_lean and not self._asleep and sum(map(len, self._tables)) != len(self._tables):
            self.hook_nodes()
        self._on_task()

    def _hook_node(self, index: int, parameter: Tensor) -> bool:
        if not self.is_lean:
            return super()._hook_node(index, parameter)
        if index not in self._handles:
            skip_when_compiling(hook := self.log.accumulated_hook(index))
            use_quick_hook_table(parameter)
            handle = parameter.register_post_accumulate_grad_hook(hook)
            self._handles[index], self._hooks[index] = [handle], (handle.hooks_dict_ref(), handle.id, hook)
            self._tables.append(self._hooks[index][0])
            self._local = None
        former, self.nodes[index] = self.nodes[index], get_gradient_edge(parameter).node
        return self.nodes[index] is not former


class _Alarm:
    """A callback for the end of a task. Autograd drops those after an exception, and then it rings as well."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring: Callable[[], None] | None = ring

    def __call__(self) -> None:
        ring, self._ring = self._ring, None
        if ring is not None:
            ring()

    __del__ = __call__


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        return None


@functools.cache
def tensor_hooks_suffice() -> bool:
    """Whether they run for an undefined gradient, as after a fused kernel, and can add a hook to the running node."""
    heard: list[object] = []

    def hook_node(_: Tensor) -> None:
        current_node().register_hook(lambda *called: heard.append(called))

    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_post_accumulate_grad_hook(hook_node)
        _NoGradient.apply(leaf).backward()
    return bool(heard)
