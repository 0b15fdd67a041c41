"""The wrappers that gradpatch has no engine for. Each is refused by name, before any weight moves."""

from collections.abc import Iterable

from torch import nn

from gradpatch.errors import GradPatchError

_USE_DDP = "Use DistributedDataParallel or fully_shard instead, or leave gradpatch out."
# Known by class name, so that checking imports nothing.
_FOREIGN_WRAPPERS = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel), only FSDP2 (fully_shard)",
    "DeepSpeedEngine": "DeepSpeed, which reduces gradients itself",
    "DataParallel": "torch.nn.DataParallel, which has no ranks to synchronise",
    "DDP": "torch's composable replicate(), which hides its DDP wrapper",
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
    return model


def require_whole_parameters(parameters: Iterable[nn.Parameter]) -> None:
    """Refuse the DTensors among parameters that no sharded model answers for."""
    if any(type(parameter).__name__ == "DTensor" for parameter in parameters):
        raise GradPatchError(
            "gradpatch cannot serve DTensor parameters here, as tensor parallelism makes them. If they come from "
            "fully_shard, call gradpatch.patch on the outermost sharded module, after sharding it and without DDP."
        )


def foreign_wrapper(kind: type) -> GradPatchError | None:
    for base in kind.__mro__:
        namesake = base.__name__ in ("DDP", "DataParallel") and not base.__module__.startswith("torch.")
        if base.__name__ in _FOREIGN_WRAPPERS and not namesake:
            return GradPatchError(f"gradpatch cannot serve {_FOREIGN_WRAPPERS[base.__name__]}. {_USE_DDP}")
    return None
