"""Sharding for the tests, and random programs under FSDP2."""

import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

import gradpatch
from support.collectives import record_collectives
from support.programs import Program, from_numpy, programs

needs_fsdp2 = pytest.mark.skipif(torch.__version__ < (2, 8), reason="on this torch, FSDP2 cannot average over gloo")


def shard(module, units=None, replicas=1, **options):
    """Make each of `units` a unit, by default each child, and then the root."""
    from torch.distributed.fsdp import fully_shard

    shape = (
        {"replicate": replicas, "shard": dist.get_world_size() // replicas}
        if replicas > 1
        else {"shard": dist.get_world_size()}
    )
    mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    for unit in [*(module.children() if units is None else units), module]:
        fully_shard(unit, mesh=mesh, **options)
    for part in module.modules() if torch.__version__ < (2, 9) else ():  # Its gloo sums where it is asked to average.
        getattr(part, "set_force_sum_reduction_for_comms", bool)(True)
    return module


def sharded(**sharding):
    """A `wrap` for `Training`."""
    return lambda module, options: gradpatch.patch(shard(module, **sharding), **options)


@dataclasses.dataclass
class ShardedProgram(Program):
    units: frozenset[str]  # The other layers belong to the root.
    reshard_after_forward: bool
    hybrid: bool
    prefetch: bool
    steady_steps: int  # In these first ones all ranks do the same, so that there is a schedule to stray from.

    @property
    def replicas(self):
        return 2 if self.hybrid and self.ranks == 4 else 1

    def _module(self):
        module = super()._module()
        module.table.sparse = False
        return module

    def _step(self, turn):
        if turn.step < self.steady_steps:
            turn.random.seed(self.seed)
        super()._step(turn)

    def _wrap(self, module, options, group):
        units = [layer for name, layer in module.named_children() if name in self.units]
        shard(module, units, self.replicas, reshard_after_forward=self.reshard_after_forward)
        for unit, following in itertools.pairwise(units) if self.prefetch else ():
            unit.set_modules_to_forward_prefetch([following])
            following.set_modules_to_backward_prefetch([unit])
        return gradpatch.patch(module, **options)


def train_sharded(program, expected, rank):
    """Run one rank's part against the expected gradients, and return its collectives."""
    log = record_collectives()
    program.training().train(rank, program.average, [list(map(from_numpy, row)) for row in expected])
    return log


@st.composite
def sharded_programs(draw):
    program, steady_steps = draw(programs), draw(st.sampled_from([0, 2]))
    names = ["stem", "layer0", "layer1", "layer2", "layer3", "main", "spare", "table"]
    return ShardedProgram(
        **{**vars(program), "models_share_blocks": False, "steps": steady_steps + 2},
        steady_steps=steady_steps,
        units=frozenset(names) - draw(st.frozensets(st.sampled_from(names))),
        reshard_after_forward=draw(st.booleans()),
        hybrid=draw(st.booleans()),
        prefetch=draw(st.booleans()),
    )
