"""Finds the sharded models of a script. `fully_shard` calls no hook, so each is found at its first forward."""

import os
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from gradpatch import refusals
from gradpatch._torch.dynamo import GLOBAL_HOOKS_WARNING, never_compiled
from gradpatch._torch.fsdp import is_sharded


class ShardedModelSearch:
    """Looks into each module that a distributed script calls, up to its first optimizer step or its first DDP model.

    The hook on all forwards costs time, so it goes as soon as it can. `on_found` gets each model that is sharded, or is
    in a wrapper that gradpatch refuses.
    """

    def __init__(self, on_found: Callable[[nn.Module], None]) -> None:
        self._on_found = on_found
        self._seen: WeakSet[nn.Module] = WeakSet()
        self._forward_hook: RemovableHandle | None = None
        self._handles: list[RemovableHandle] = [register_module_module_registration_hook(self._start_if_distributed)]
        self._start_if_distributed()

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _start_if_distributed(self, *ignored: object) -> None:
        is_distributed = os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_available() and dist.is_initialized())
        if is_distributed and self._forward_hook is None:
            warnings.filterwarnings("ignore", GLOBAL_HOOKS_WARNING)
            self._forward_hook = register_module_forward_pre_hook(self._called)
            self._handles += [self._forward_hook, register_optimizer_step_post_hook(self._stepped)]

    def _called(self, module: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and module not in self._seen:
            self._look_into(module)

    @never_compiled
    def _look_into(self, module: nn.Module) -> None:
        parts = [part for part in module.modules() if part not in self._seen]
        self._seen.update(parts)
        if any(is_sharded(part) or refusals.foreign_wrapper(type(part)) for part in parts):
            self._on_found(module)

    def _stepped(self, *ignored: object) -> None:
        if self._forward_hook is not None:  # torch is looping over the step's hooks, so this one has to stay.
            self._forward_hook.remove()
