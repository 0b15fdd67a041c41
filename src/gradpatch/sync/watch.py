"""Record which parameters get a gradient on this rank."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradpatch import _torch
from gradpatch.sync.span import Span

NOT_GIVEN, GIVEN, SENT = 0, 1, 2
NEVER = 1 << 29


class Watcher:
    """Hooks each parameter's AccumulateGrad node, the one place that tells an undefined gradient on every torch.

    Frozen parameters are hooked too. Holding a node keeps it the parameter's own, so thawing needs no notice.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self.nodes: list[Any] = [None] * len(parameters)
        self.tally = Tally(len(parameters), weakly(self._enter_task), weakly(self._wake))
        self.marks = np.frombuffer(self.tally.marks, np.uint8)
        self.on_task: Callable[[], None] | None = None
        self.listener: Callable[[bool], None] | None = None  # Takes the arrivals out of the tally.
        self._span: Span | None = None
        self._partial = False
        self._addresses: list[int] = []
        self._handles: dict[int, Any] = {}
        self.close = weakref.finalize(self, _remove_hooks, self._handles)
        _torch.skip_when_compiling(self.tally.hook_for(0, self.parameters[0]))
        self.rehook_all()

    def any_moved(self) -> bool:
        """A cast there and back gives a parameter a new node, and as a rule new memory, which is cheaper to see."""
        return _addresses(self.parameters) != self._addresses

    def rehook_all(self) -> list[int]:
        self._addresses = _addresses(self.parameters)
        return self.rehook(range(len(self.parameters)))

    def rehook(self, indices: Iterable[int]) -> list[int]:
        """Hook those of these parameters whose node is new, and return them."""
        renewed = []
        with torch.inference_mode(False), torch.enable_grad():
            for index in indices:
                node = _accumulator(self.parameters[index])
                if node is not None and node is not self.nodes[index]:
                    if index in self._handles:
                        self._handles[index].remove()
                    self.nodes[index] = node
                    self._handles[index] = node.register_hook(self.tally.hook_for(index, self.parameters[index]))
                    renewed.append(index)
        return renewed

    def pending(self, indices: Any = slice(None)) -> list[int]:
        """Which of these parameters hold a gradient that has not been synchronised."""
        marked = np.arange(len(self.marks))[indices][self.marks[indices] != NOT_GIVEN]
        return [index for index in marked.tolist() if self.parameters[index].grad is not None]

    def holds_partial_gradients(self) -> bool:
        """Whether `.grad` still holds what a backward left when it ended in an exception."""
        if self._span is not None and self._span.interrupted:
            self._span, self._partial = None, True
        self._partial = self._partial and bool(self.pending())
        return self._partial

    def reset(self) -> None:
        self.marks.fill(NOT_GIVEN)
        self.tally.passed.clear()
        self._span, self._partial = None, False

    def listen(self, listener: Callable[[bool], None] | None) -> None:
        self.listener, self.tally.wake_at = listener, NEVER
        self.tally.arrivals.clear()

    def _wake(self, in_hook: bool = True) -> None:
        """`in_hook` says that the last arrival's own hook is running."""
        if self.listener is not None:
            self.listener(in_hook)
        self.tally.arrivals.clear()

    def _enter_task(self) -> None:
        self._wake(in_hook=False)  # What has arrived belongs to the task before this one.
        self.tally.task = _torch.current_task()
        self.holds_partial_gradients()
        if self._span is None or self._span.ended:
            self._span = Span()
        self._span.follow()
        if self.on_task is not None:
            self.on_task()


class Tally:
    """All that the hooks touch. They run between large operations, on cold caches, so they do as little as can be.

    The nodes are C++ objects that the garbage collector cannot see through, so this must not hold them.
    """

    __slots__ = ("arrivals", "marks", "on_task", "on_wake", "passed", "task", "wake_at")

    def __init__(self, count: int, on_task: Callable[[], None], on_wake: Callable[[], None]) -> None:
        self.marks = bytearray(count)
        self.passed: set[int] = set()  # Backward came by with no gradient. A fused kernel may have written `.grad`.
        self.task, self.on_task = _torch.NO_TASK, on_task
        self.arrivals: list[int] = []
        self.wake_at = NEVER  # `on_wake` is called once there are this many arrivals.
        self.on_wake = on_wake

    def hook_for(self, index: int, parameter: Tensor) -> Callable[[Any, tuple[Tensor | None, ...]], None]:
        current_task, marks, arrivals = _torch.current_task, self.marks, self.arrivals

        def delivered(_: Any, gradients: tuple[Tensor | None, ...]) -> None:
            if current_task() != self.task:
                self.on_task()
            if gradients[0] is None:
                self.passed.add(index)
            elif parameter.requires_grad:  # It may have been frozen since the forward.
                marks[index] = GIVEN
            arrivals.append(index)
            if len(arrivals) >= self.wake_at:
                self.on_wake()

        return delivered


def weakly(method: Callable[..., None], arguments: int = 0) -> Callable[..., None]:
    """A callback that does not keep its owner alive, so that dropping a model frees it at once.

    It passes on only its first `arguments` arguments.
    """
    return functools.partial(_call_if_alive, weakref.WeakMethod(method), arguments)


@_torch.never_compiled
def _call_if_alive(reference: "weakref.WeakMethod[Callable[..., None]]", arguments: int, *given: object) -> None:
    if (method := reference()) is not None:
        method(*given[:arguments])


def can_thaw(parameter: Tensor) -> bool:
    """Quantised weights and the like may not bear it. If they learn after all, the census finds them unhooked."""
    return type(parameter) is torch.nn.Parameter and parameter.is_floating_point() and not parameter.is_inference()


@contextlib.contextmanager
def thawed(parameters: Iterable[Tensor]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _accumulator(parameter: Tensor) -> Any:
    if not (parameter.requires_grad or can_thaw(parameter)):
        return None
    with thawed([parameter]):
        return get_gradient_edge(parameter).node


def _addresses(parameters: list[Tensor]) -> list[int]:
    try:
        return list(map(Tensor.data_ptr, parameters))
    except (RuntimeError, ValueError):  # Sparse and wrapper tensors have none.
        return [p.data_ptr() if type(p) is torch.nn.Parameter and p.layout == torch.strided else 0 for p in parameters]


def _remove_hooks(handles: dict[int, Any]) -> None:
    while handles:
        handles.popitem()[1].remove()
