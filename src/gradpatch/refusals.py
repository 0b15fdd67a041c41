"""The wrappers that gradpatch has no engine for. Each is refused by name, before any weight moves."""

from torch import nn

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
