"""The wrappers and DDP modes that gradpatch cannot serve. Each is refused by name, before any weight moves."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradpatch import _torch
from gradpatch.errors import GradPatchError

_USE_DDP = "Wrap the model in DistributedDataParallel instead, or leave gradpatch out."
# Known by class name, so that checking imports nothing.
_FOREIGN_WRAPPERS = {
    "FullyShardedDataParallel": "FSDP, which shards and reduces gradients itself",
    "FSDPModule": "FSDP (fully_shard), which shards and reduces gradients itself",
    "DeepSpeedEngine": "DeepSpeed, which reduces gradients itself",
    "DataParallel": "torch.nn.DataParallel, which has no ranks to synchronise",
    "DDP": "torch's composable replicate(), which hides its DDP wrapper",
}
_STEPPING_HOOKS = {
    "optimizer_overlap_hooks": "an optimizer fused into DDP's comm hook",
    "ddp_zero_hook": "ZeroRedundancyOptimizer with overlap_with_ddp=True",
}


def require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise GradPatchError(
            f"gradpatch needs a torch.nn.Module, not {type(model).__name__}. "
            "Pass the DDP model, or the module that DDP wraps."
        )
    return model


def require_supported_model(candidate: object) -> nn.Module:
    model = require_module(candidate)
    for kind in {type(part) for part in model.modules()}:
        if (refusal := foreign_wrapper(kind)) is not None:
            raise refusal
    if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()):
        raise GradPatchError(f"gradpatch cannot serve DTensor parameters (FSDP or tensor parallelism). {_USE_DDP}")
    return model


def foreign_wrapper(kind: type) -> GradPatchError | None:
    for base in kind.__mro__:
        namesake = base.__name__ in ("DDP", "DataParallel") and not base.__module__.startswith("torch.")
        if base.__name__ in _FOREIGN_WRAPPERS and not namesake:
            return GradPatchError(f"gradpatch cannot serve {_FOREIGN_WRAPPERS[base.__name__]}. {_USE_DDP}")
    return None


def require_supported_modes(wrapper: DistributedDataParallel) -> None:
    """Cheap enough for every step, since some modes can be switched on at any time."""
    if _torch.delays_all_reduce(wrapper):
        raise _refusal("delay_all_reduce_named_params", "Leave it out: gradpatch learns the order of the gradients.")
    if _torch.uses_python_reducer(wrapper):
        raise _refusal("optimize_ddp='python_reducer'", "Leave dynamo's optimize_ddp setting at its default.")
    if getattr(wrapper, "mixed_precision", None) is not None:
        raise _refusal("DDP's mixed_precision= argument", "Use torch.autocast instead.")
    if getattr(wrapper, "require_manual_backward_finalization", False):
        raise _refusal("manual backward finalization", "Set require_manual_backward_finalization to False.")
    refuse_compiled_autograd()


def refuse_compiled_autograd() -> None:
    if _torch.compiled_autograd_is_on():
        raise _refusal("compiled autograd", "Switch it off; torch.compile works without it.")


def refuse_optimizers_in_backward(parameters: Iterable[Tensor]) -> None:
    if any(map(_torch.steps_in_backward, parameters)):
        raise optimizer_in_backward()


def optimizer_in_backward() -> GradPatchError:
    return _refusal("an optimizer that steps in backward", "Call optimizer.step() after backward.")


def refuse_stepping_hook(hook: Callable[..., Any]) -> None:
    if mode := _STEPPING_HOOKS.get(str(getattr(hook, "__module__", "")).rpartition(".")[2]):
        raise _refusal(mode, "Use an optimizer that steps after backward.")


def refuse_graph_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise _refusal(
            "the capture of a synchronised backward in a CUDA graph",
            "Capture the inner module alone, with make_graphed_callables, before wrapping it.",
        )


def _refusal(mode: str, cure: str) -> GradPatchError:
    return GradPatchError(
        f"gradpatch cannot serve {mode}, which steps or reduces gradients where it cannot see. {cure}"
    )
