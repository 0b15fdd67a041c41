"""The modes of DDP that gradpatch cannot serve. Each is refused by name, before any weight moves."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradpatch._torch.autograd import steps_in_backward
from gradpatch._torch.ddp import delays_all_reduce, python_comm_hook, uses_python_reducer
from gradpatch.step.refusals import optimizer_in_backward, refusal, refuse_compiled_autograd

# getattr is slow to miss it on a module. Where it is a property, it is unset until the constructor has run.
_MANUAL = "require_manual_backward_finalization"
_STEPPING_HOOKS = {
    "optimizer_overlap_hooks": "an optimizer fused into DDP's comm hook",
    "ddp_zero_hook": "ZeroRedundancyOptimizer with overlap_with_ddp=True",
}


def require_supported_modes(wrapper: DistributedDataParallel) -> None:
    """Refuse the modes that are cheap to see. Some can be switched on at any time, so every step asks."""
    if delays_all_reduce(wrapper):
        raise refusal("delay_all_reduce_named_params", "Leave it out: gradpatch learns the order of the gradients.")
    if uses_python_reducer(wrapper):
        raise refusal("optimize_ddp='python_reducer'", "Leave dynamo's optimize_ddp setting at its default.")
    if vars(wrapper).get("mixed_precision") is not None:
        raise refusal("DDP's mixed_precision= argument", "Use torch.autocast instead.")
    if (hasattr(type(wrapper), _MANUAL) or _MANUAL in vars(wrapper)) and getattr(wrapper, _MANUAL, False):
        raise refusal("manual backward finalization", "Set require_manual_backward_finalization to False.")
    refuse_compiled_autograd()


def refuse_optimizers_in_backward(wrapper: DistributedDataParallel) -> None:
    if any(map(steps_in_backward, wrapper.parameters())):
        raise optimizer_in_backward()
    if registered := python_comm_hook(wrapper):
        refuse_stepping_hook(registered[0])


def refuse_stepping_hook(hook: Callable[..., Any]) -> None:
    if mode := _STEPPING_HOOKS.get(str(getattr(hook, "__module__", "")).rpartition(".")[2]):
        raise refusal(mode, "Use an optimizer that steps after backward.")
