"""The internals of FSDP2: a sharded model's states, with its forward and the end of its backward.

FSDP has no hook at the places where a rank must wait for its turn. So gradpatch wraps a few methods of the model's own
state objects, and takes them off again. No class or function of torch's changes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from gradpatch._torch.fsdp_units import Unit, attributes_set, wrap_method

OLDEST = "2.8"
_STATE_NEEDS = ("_lazy_init", "_root_pre_forward", "_register_pre_backward_hook", "_root_post_backward_final_callback")


def is_new_enough() -> bool:
    return TorchVersion(".".join(torch.__version__.split(".")[:2])) >= OLDEST


def is_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to it. Asking imports nothing."""
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)


class ShardedModel:
    """An outermost module that `fully_shard` was applied to, with the units in it."""

    def __init__(self, module: nn.Module) -> None:
        parts: list[Any] = [part for part in module.modules() if is_sharded(part)]
        self._states = list(dict.fromkeys(part._get_fsdp_state() for part in parts))
        self._root = self._states[0]
        self.units = [Unit(group) for state in self._states for group in _groups_of(state)]
        self.parameters = [parameter for unit in self.units for parameter in unit.parameters]

    @property
    def is_known(self) -> bool:
        return all(hasattr(self._root, name) for name in _STATE_NEEDS) and all(unit.is_known for unit in self.units)

    @property
    def is_inner(self) -> bool:
        """Whether a forward has shown it to be a part of a larger sharded model."""
        return self._root._is_root is False

    @property
    def is_finalised_by_hand(self) -> bool:
        return bool(getattr(self._root._state_ctx, "manual_backward_finalization", False))

    def initialise(self) -> None:
        """Do what FSDP leaves for the first forward, which a rank may skip. It does not communicate."""
        self._root._lazy_init()

    def intercept(
        self, on_forward: Callable[[], None], on_output: Callable[[Any, bool], None], undo: ExitStack
    ) -> None:
        """Call back around each outermost forward, of the root or of a unit. `on_output` is told which it was."""

        def root_pre_forward(state: Any, stock: Callable[..., Any], *args: Any) -> Any:
            inputs = stock(*args)
            if state is self._root or state._state_ctx.iter_forward_root is state:
                on_forward()
            return inputs

        def register_pre_backward_hook(state: Any, stock: Callable[..., Any], output: Any) -> Any:
            output = stock(output)
            if state is self._root or state._state_ctx.iter_forward_root is state:
                on_output(output, state is self._root)
            return output

        for state in self._states:
            wrap_method(state, "_root_pre_forward", partial(root_pre_forward, state), undo)
            wrap_method(state, "_register_pre_backward_hook", partial(register_pre_backward_hook, state), undo)

    def end_backward(self) -> None:
        """Reshard and wait as FSDP does after a backward, which this rank may not have run. It can be repeated."""
        context = self._root._state_ctx
        # A newer torch sets this as it queues its own call, which may still be to come, and each call clears it.
        with attributes_set(context, manual_backward_finalization_active=False):
            self._root._root_post_backward_final_callback()
        context.iter_forward_root = None  # A forward that ended in an exception has left it set.


def _groups_of(state: Any) -> list[Any]:
    return (
        state._fsdp_param_groups
        if hasattr(state, "_fsdp_param_groups")
        else [g for g in [state._fsdp_param_group] if g]
    )


def as_computed(model: nn.Module) -> dict[int, nn.Parameter]:
    """By the id of each sharded parameter in the model, the whole one that takes its place in forward and backward."""
    found: dict[int, nn.Parameter] = {}
    if not is_sharded(model):
        for child in model.children():
            found.update(as_computed(child))
        return found
    (sharded := ShardedModel(model)).initialise()
    for parameter in sharded.parameters:
        if parameter.is_plain and not parameter.has_own_gather:
            parameter.whole.requires_grad_(parameter.sharded.requires_grad)
            found[id(parameter.sharded)] = parameter.whole
    return found


def shard_of(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, with the same memory."""
    return getattr(tensor, "_local_tensor", tensor)
