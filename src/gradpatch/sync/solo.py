"""A patched module that no DDP wraps: nothing to synchronise, but its coverage is counted."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from gradpatch.coverage.monitor import Monitor
from gradpatch.options import Options
from gradpatch.sync.span import Span
from gradpatch.sync.watch import can_thaw, thawed, weakly


class Solo:
    """Each backward counts as one synchronisation. It holds the parameters but not the module.

    It hooks tensors and not their nodes. Such a module is often moved after patching, which renews the nodes, and
    a node that is held keeps its stream, which would break the capture of a CUDA graph.
    """

    def __init__(self, module: nn.Module, options: Options) -> None:
        self.backwards = 0
        self._module = weakref.ref(module)
        self._watch(module, options)

    def refresh(self) -> None:
        """Start again if the module's parameters are no longer those being watched."""
        module = self._module()
        if module is not None and _identities(module) != self._identities:
            self.close()
            self._watch(module, self.monitor.options)

    def close(self) -> None:
        self.monitor.close()
        while self._handles:
            self._handles.pop().remove()

    def _watch(self, module: nn.Module, options: Options) -> None:
        named = list(module.named_parameters())
        distributed = dist.is_available() and dist.is_initialized()  # Only rank 0 warns.
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.monitor = Monitor(module, named, options, rank=rank, world_size=world_size)
        self._identities = _identities(module)
        self._parameters = [parameter for _, parameter in named]
        self._defined, self._given, self._last_given = np.zeros((3, len(named)), bool)
        self._span: Span | None = None
        self._handles: list[Any] = []
        computed, accumulated = weakly(self._computed, arguments=2), weakly(self._accumulated, arguments=1)
        for index, parameter in enumerate(self._parameters):
            if not nn.parameter.is_lazy(parameter) and (parameter.requires_grad or can_thaw(parameter)):
                self._hook(parameter, functools.partial(computed, index), functools.partial(accumulated, index))

    def _hook(self, parameter: Tensor, computed: Callable[..., None], accumulated: Callable[..., None]) -> None:
        # The first also runs under `autograd.grad`, and the second, on some torches, for an undefined gradient.
        with thawed([parameter]):
            self._handles.append(parameter.register_hook(computed))
            self._handles.append(parameter.register_post_accumulate_grad_hook(accumulated))

    def _computed(self, index: int, gradient: Tensor | None) -> None:
        self._defined[index] = gradient is not None

    def _accumulated(self, index: int) -> None:
        if self._span is None or self._span.interrupted:
            self._span = Span(weakly(self._count))
        self._span.follow()
        self._given[index] |= self._defined[index]

    def _count(self) -> None:
        given, monitor, self._span = self._given.copy(), self.monitor, None
        self._given.fill(False)
        if not given.any():
            return
        self.backwards += 1
        if not np.array_equal(given, self._last_given):  # A replaced parameter would show as such a change.
            self._last_given = given
            self.refresh()
        if monitor is self.monitor:
            monitor.record(given, given, np.array([parameter.requires_grad for parameter in self._parameters]))


def _identities(module: nn.Module) -> list[tuple[int, bool]]:
    return [(id(parameter), nn.parameter.is_lazy(parameter)) for parameter in module.parameters()]
