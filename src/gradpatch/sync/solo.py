"""A patched module that no DDP wraps: nothing to synchronise, but its coverage is counted."""

import weakref
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from gradpatch import _torch
from gradpatch.coverage.monitor import Monitor
from gradpatch.options import Options
from gradpatch.sync.watch import NOT_GIVEN, Watcher, thawed, weakly


class Solo:
    """Each backward counts as one synchronisation. It holds the parameters but not the module."""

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
        self._watcher.close()
        self.monitor.close()
        while self._sentinels:
            self._sentinels.pop().remove()

    def _watch(self, module: nn.Module, options: Options) -> None:
        named = list(module.named_parameters())
        distributed = dist.is_available() and dist.is_initialized()  # Only rank 0 warns.
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.monitor = Monitor(module, named, options, rank=rank, world_size=world_size)
        self._identities = _identities(module)
        self._last_given = np.zeros(len(named), bool)
        self._checked_task = _torch.NO_TASK
        self._watcher = Watcher([parameter for _, parameter in named])
        self._watcher.on_end = weakly(self._count)
        # A module is often moved to its device after patching. That renews its nodes, but a tensor's hooks stay.
        hookable = [p for p, node in zip(self._watcher.parameters, self._watcher.nodes) if node is not None]
        follow = weakly(self._follow_moves)
        with thawed(hookable):
            self._sentinels: list[Any] = [parameter.register_hook(follow) for parameter in hookable]

    def _follow_moves(self) -> None:
        if self._checked_task != _torch.current_task():
            self._checked_task = _torch.current_task()
            if self._watcher.any_moved():
                self._watcher.rehook_all()

    def _count(self) -> None:
        watcher = self._watcher
        given = watcher.marks != NOT_GIVEN
        watcher.reset()
        if not given.any():
            return
        self.backwards += 1
        if not np.array_equal(given, self._last_given):  # A replaced parameter would show as such a change.
            self._last_given = given
            self.refresh()
        if watcher is self._watcher:
            self.monitor.record(given, given, np.array([parameter.requires_grad for parameter in watcher.parameters]))


def _identities(module: nn.Module) -> list[tuple[int, bool]]:
    return [(id(parameter), nn.parameter.is_lazy(parameter)) for parameter in module.parameters()]
