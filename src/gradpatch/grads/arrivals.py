"""The gradient-arrival hooks. Both engines, `explain` and the comm hook learn from these what backward delivered."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradpatch._torch.autograd import NO_TASK, current_task
from gradpatch._torch.dynamo import skip_when_compiling
from gradpatch.grads.weak import weakly

# A parameter's mark. The engine turns USED into SENT as the gradient leaves, and a further arrival turns it back.
# CLEARED is a gradient that was zeroed in place since. It still travels, but its rank does not count.
UNUSED, USED, SENT, CLEARED = 0, 1, 2, 3
NEVER = 1 << 16  # As `read_at`. It is finite so that the log cannot grow for ever.

NodeHook = Callable[[Any, tuple[Any, ...]], None]


class Arrivals:
    """Marks each parameter that backward gives a gradient. Frozen ones are hooked too, so unfreezing needs no notice.

    With `hold_nodes` it hooks the AccumulateGrad nodes, which is cheapest. But a cast renews a node, and a node that
    is held keeps its stream, which breaks the capture of a CUDA graph. So it otherwise hooks the tensors.

    `on_task` is called at the first arrival of each backward, and of each reentrant checkpoint in it: after `.grad`
    has changed, and before the mark. Without it, only torch's public API is used.
    """

    def __init__(
        self, parameters: Sequence[Tensor], *, hold_nodes: bool = False, on_task: Callable[[], None] | None = None
    ) -> None:
        self.parameters = parameters
        self.nodes: list[Any] = [None] * len(parameters)
        self.log = ArrivalLog(len(parameters), on_task, weakly(self._read, arguments=1))
        self.reader: Callable[[bool], None] | None = None
        self.marks = np.frombuffer(self.log.marks, np.uint8)
        self._holds_nodes = hold_nodes
        self._handles: dict[int, list[Any]] = {}
        self.close = weakref.finalize(self, _remove_hooks, self._handles)
        self.attach()

    def attach(self, indices: Iterable[int] | None = None) -> list[int]:
        """Hook those of these parameters that have been materialised or given a new node, and return them."""
        hook, hooked = self._hook_node if self._holds_nodes else self._hook_tensor, []
        with torch.inference_mode(False), torch.enable_grad():
            for index in range(len(self.parameters)) if indices is None else indices:
                if can_learn(parameter := self.parameters[index]):
                    with unfrozen([parameter]):
                        if hook(index, parameter):
                            hooked.append(index)
        return hooked

    def hook_nodes(self) -> None:
        """Tell from now on exactly which gradients were defined. These hooks always do."""

    def clear(self, indices: Any = slice(None)) -> None:
        self.marks[indices] = UNUSED
        if self.log.undefined:
            self.log.undefined.difference_update(np.arange(len(self.marks))[indices].tolist())

    def read_by(self, reader: Callable[[bool], None] | None) -> None:
        """Show `log.order` to `reader` once it is `log.read_at` long, and when the task changes.

        The reader's argument says whether the last arrival's own hook is still running.
        """
        self.reader, self.log.read_at = reader, NEVER
        self.log.order.clear()

    def _read(self, in_hook: bool) -> None:
        if self.reader is not None:
            self.reader(in_hook)
        self.log.order.clear()

    def _hook_node(self, index: int, parameter: Tensor) -> bool:
        if (node := get_gradient_edge(parameter).node) is self.nodes[index]:
            return False
        for handle in self._handles.get(index, ()):
            handle.remove()
        self.nodes[index], self._handles[index] = node, [node.register_hook(self.log.node_hook(index, parameter))]
        return True

    def _hook_tensor(self, index: int, parameter: Tensor) -> bool:
        if index in self._handles:
            return False
        before, after = self.log.tensor_hooks(index, parameter)
        self._handles[index] = [parameter.register_hook(before), parameter.register_post_accumulate_grad_hook(after)]
        return True


class ArrivalLog:
    """All that the hooks touch. They run between large operations, on cold caches, so they do as little as can be.

    The nodes are C++ objects that the garbage collector cannot see through, so this must not hold them.
    """

    __slots__ = ("_on_task", "_read", "marks", "order", "reached", "read_at", "skips_read", "task", "undefined")

    def __init__(self, count: int, on_task: Callable[[], None] | None, read: Callable[[bool], None]) -> None:
        self.marks = bytearray(count)
        self.reached = bytearray(count)  # Like `marks`, for one pass. Whoever asks about that pass clears it.
        self.undefined: set[int] = set()  # Backward came with no gradient. A fused kernel may have written `.grad`.
        self.order: list[int] = []  # The arrivals since the last read.
        self.read_at, self._read = NEVER, read
        self.skips_read = False  # The running hook is the last on a tensor, and the user's may still come.
        self.task, self._on_task = NO_TASK, on_task

    def flush(self) -> None:
        if self.order:
            self._read(False)

    def node_hook(self, index: int, parameter: Tensor) -> NodeHook:
        marks, reached, order, on_task = self.marks, self.reached, self.order, self._on_task

        def arrived(_: Any, gradients: tuple[Any, ...]) -> None:
            if on_task is not None and current_task() != self.task:
                self.flush()  # What has arrived belongs to the task before this one.
                self.task = current_task()
                on_task()
            if not gradients:  # This hook was added while its node ran.
                return
            if gradients[0] is None:
                self.undefined.add(index)
            elif parameter.requires_grad:  # It may have been frozen since the forward.
                marks[index] = reached[index] = USED
            order.append(index)
            if len(order) >= self.read_at:
                self._read(True)

        return self._uncompiled(arrived)

    def accumulated_hook(self, index: int) -> Callable[[Tensor], None]:
        """A hook for the tensor, after `.grad` has changed. It takes any `.grad` for a gradient that was defined."""
        marks, order, on_task = self.marks, self.order, self._on_task
        assert on_task is not None

        def arrived(parameter: Tensor) -> None:
            if current_task() != self.task:
                self.flush()
                self.task = current_task()
                on_task()
            if parameter.grad is None:
                self.undefined.add(index)
            else:
                marks[index] = USED
            order.append(index)
            if len(order) >= self.read_at and not self.skips_read:
                self._read(True)

        return arrived

    def tensor_hooks(self, index: int, parameter: Tensor) -> tuple[Callable[..., None], Callable[..., None]]:
        """Two hooks that do the node hook's work. Only the first sees the gradient, but it also runs under `grad()`."""
        arrived, is_defined = self.node_hook(index, parameter), False

        def before(gradient: Tensor | None) -> None:
            nonlocal is_defined
            # An empty sparse gradient is safety_loss's stand-in for none.
            is_defined = gradient is not None and not (gradient.is_sparse and gradient._values().numel() == 0)

        def after(_: Tensor) -> None:
            arrived(None, (is_defined or None,))

        return self._uncompiled(before), self._uncompiled(after)

    def _uncompiled(self, hook: Callable[..., None]) -> Callable[..., None]:
        if self._on_task is not None:
            skip_when_compiling(hook)
        return hook


@contextlib.contextmanager
def unfrozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def can_learn(parameter: Tensor) -> bool:
    """Whether it can be hooked. Quantised weights and the like may not bear being unfrozen for that."""
    if nn.parameter.is_lazy(parameter) or parameter.is_inference():
        return False
    return parameter.requires_grad or (type(parameter) is nn.Parameter and parameter.is_floating_point())


def _remove_hooks(handles: dict[int, list[Any]]) -> None:
    while handles:
        for handle in handles.popitem()[1]:
            handle.remove()
