"""The sharded models that gradpatch cannot make exact. Each is refused by name, before any collective."""

import torch
import torch.distributed as dist

from gradpatch._torch.fsdp import OLDEST, ShardedModel, is_new_enough
from gradpatch.errors import GradPatchError
from gradpatch.step.refusals import refusal, refuse_compiled_autograd

_USE_FSDP_ALONE = "Shard every unit over all ranks, with a mesh of one dimension or HSDP's two, or leave gradpatch out."


def require_new_enough_torch() -> None:
    if not is_new_enough():
        raise GradPatchError(
            f"gradpatch serves FSDP2 from torch {OLDEST} on, and this is {torch.__version__}. Upgrade it."
        )


def require_supported(model: ShardedModel) -> None:
    if not model.is_known:
        raise GradPatchError(f"gradpatch does not recognise the FSDP2 of torch {torch.__version__}. Upgrade gradpatch.")
    if any(unit.shard_group is None for unit in model.units):
        raise GradPatchError("gradpatch cannot serve torch's composable replicate(). Use DistributedDataParallel.")
    if not all(parameter.is_plain for parameter in model.parameters):
        raise GradPatchError(f"gradpatch cannot serve FSDP2 with tensor or expert parallelism. {_USE_FSDP_ALONE}")
    shard_groups = {tuple(dist.get_process_group_ranks(group)) for unit in model.units if (group := unit.shard_group)}
    if len(shard_groups) > 1 or any(unit.mesh_size != dist.get_world_size() for unit in model.units):
        raise GradPatchError(
            "gradpatch cannot serve FSDP2 on several meshes, or on one that leaves out some ranks, as under pipeline, "
            f"tensor or expert parallelism. {_USE_FSDP_ALONE}"
        )
    if any(parameter.has_own_gather for parameter in model.parameters):
        raise GradPatchError(
            "gradpatch cannot serve FSDP2 parameters that gather themselves (fsdp_pre_all_gather), as float8 weights "
            "do. Switch that all-gather off."
        )
    require_supported_modes(model)


def require_supported_modes(model: ShardedModel) -> None:
    """Refuse what can show at any time, so every step asks."""
    if model.is_inner:
        raise GradPatchError("This module is a unit of a larger sharded model. Pass that model to gradpatch.patch.")
    if model.is_finalised_by_hand:
        raise refusal("manual backward finalization", "Leave it switched off.")
    refuse_compiled_autograd()
