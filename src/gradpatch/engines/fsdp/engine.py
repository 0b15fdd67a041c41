"""The engine of one sharded model. It turns FSDP's forwards, gathers and reductions into events and requests."""

import hashlib
import itertools
import threading
from contextlib import ExitStack
from functools import partial
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradpatch._torch.autograd import NO_TASK, accumulates_everywhere, current_task, steps_in_backward
from gradpatch._torch.fsdp import ShardedModel
from gradpatch.comm.messages import Message
from gradpatch.engines.fsdp import refusals
from gradpatch.engines.fsdp.gradients import ShardedGradients
from gradpatch.engines.fsdp.reduction import FSDPReduction
from gradpatch.engines.fsdp.turns import Need, message_words, turns_of
from gradpatch.errors import GradPatchError
from gradpatch.grads.local import Mask
from gradpatch.grads.versions import GradientVersions
from gradpatch.grads.weak import weakly
from gradpatch.nesting import leaves_in
from gradpatch.options import Options
from gradpatch.step import coordinator, handover, sharing
from gradpatch.step.engine import Engine
from gradpatch.step.groups import GroupState, Overlap, distributed_engines, group_state_of
from gradpatch.step.refusals import optimizer_in_backward


class FSDPEngine(Engine):
    """Serves one outermost sharded module, which owns it through FSDP's state. Making one is a collective."""

    group: GroupState
    gradients: ShardedGradients

    def __init__(self, module: nn.Module, options: Options) -> None:
        refusals.require_new_enough_torch()
        refusals.require_supported(model := ShardedModel(module))
        if any(map(steps_in_backward, module.parameters())):
            raise optimizer_in_backward()
        coordinator.abandon_interrupted()
        gradients = ShardedGradients(module, model, weakly(self._backward_reached_parameter))
        device = model.units[0].device if model.units else torch.device("cpu")
        super().__init__(
            gradients, options, group_state_of(cast(dist.ProcessGroup, dist.group.WORLD), device, FSDPReduction)
        )
        self.model, self._turns, self._undo = model, turns_of(self.group), ExitStack()
        ends = list(itertools.accumulate(len(unit.parameters) for unit in model.units))
        self.indices_of = [range(end - len(unit.parameters), end) for unit, end in zip(model.units, ends)]
        self.given = np.zeros(len(model.parameters), bool)  # This rank's gradient has gone into a reduction.
        self._was_trainable = np.zeros(len(model.parameters), bool)  # In a local pass since the last reduction.
        self._results = GradientVersions()
        self._in_backward = False  # A backward is meant for it. Another model's must leave its forward as it is.
        self._has_open_forward = False
        self._requests_before_forward = 0
        if model.units and (shard_group := model.units[0].shard_group) is not None:
            self.shard, self._shard_ranks = (
                (shard_group.rank(), shard_group.size()),
                dist.get_process_group_ranks(shard_group),
            )
        shapes = [[(tuple(p.sharded.shape), p.sharded.dtype) for p in unit.parameters] for unit in model.units]
        self._description = {
            "their units, or their parameters' shapes": hashlib.sha256(repr(shapes).encode()).hexdigest()
        }
        self.group.agree(options, self._description)
        self._take_over()

    def _take_over(self) -> None:
        control = self.group.control
        sharing.introduce(self, distributed_engines())
        self.group.add(self, Overlap.OFF)
        control.reserve(message_words(control.size, len(self.group.slots)))
        control.watch_for_stalls(self, self.options.stall_seconds)
        self.model.intercept(self._before_forward, self._after_forward, self._undo)
        for number, unit in enumerate(self.model.units):
            on_gather, ends = partial(self._before_gather, number), partial(self._backward_left_unit, number)
            unit.intercept(on_gather, self._backward_reached_output, ends, self._undo)

    def patch_again(self, options: Options) -> None:
        self.group.agree(options, self._description, again=self)
        self.options = options
        self.group.control.watch_for_stalls(self, options.stall_seconds)

    def close(self) -> None:
        super().close()
        self.group.control.watch_for_stalls(self, 0)
        self._undo.close()

    def refresh(self) -> None:
        """Get ready for a pass. The parameters may have been on the meta device until now."""
        self.model.initialise()
        refusals.require_supported_modes(self.model)
        self.gradients.refresh()

    def get_ready(self) -> None:
        """Get ready to serve, even if this rank has never run the model. One that none can run yet stays as it is."""
        if not self.gradients.is_hooked and not any(parameter.sharded.is_meta for parameter in self.model.parameters):
            self.refresh()

    # The engine protocol

    @property
    def in_no_sync(self) -> bool:
        return not any(unit.reduces for unit in self.model.units)

    @property
    def forward_communicates(self) -> bool:
        """False, since a rank that has skipped a forward serves it wherever it next takes a turn."""
        return False

    def prepare_backward(self, skipped_forward: bool) -> None:
        self.refresh()
        self._in_backward = True
        self._follow_sync_setting()
        self._turns.expect_backward()

    def await_forwards(self) -> None:
        self._turns.take(Need.END_OF_ALL_FORWARDS)

    def backward_reached_mean(self, was_due: bool) -> None:
        self._backward_reached_output()

    def before_step(self) -> None:
        if self._has_open_forward:  # No backward came for it, and the step would leave its whole parameters stale.
            self.reshard()

    def pass_missed(self) -> None:
        super().pass_missed()
        self._turns.end_local_backward()

    def copy_gradients(self, source: int, receive: bool) -> None:
        """Copy nothing, since a late rank has its shard. Raise if the other ranks have changed theirs since."""
        gradients = enumerate(parameter.grad for parameter in self.gradients.parameters)
        changed = any(
            gradient is not None and not self._results.is_unchanged(index, gradient) for index, gradient in gradients
        )
        self.group.control.sum(Message.HANDOVER, edited := np.array([changed], np.int64))
        if edited[0]:
            raise GradPatchError(
                "Some ranks reached optimizer.step() without a backward, and the others have scaled or clipped their "
                "shards of the gradients. A rank without a loss must call gradpatch.backward(model, None), and then go "
                "on like the others."
            )

    # Forward

    def _before_forward(self) -> None:
        self.refresh()
        grad, progress = torch.is_grad_enabled(), self.group.control.stalls.progress
        if current_task() == NO_TASK:
            progress.thread = threading.get_ident()
            if grad:
                coordinator.require_not_interrupted()
            coordinator.drop_interrupted()
            handover.settle(self.group, handover.Arrival.MOVED_ON)
        progress.forward_began(grad=grad, communicates=False)
        self.state.forward_began(grad=grad, no_sync=self.in_no_sync)
        self.gradients.note_failed_backward()
        self._has_open_forward, self._requests_before_forward = True, self._turns.requests

    def _after_forward(self, output: object, is_root: bool) -> None:
        if grad := torch.is_grad_enabled():
            self._follow_sync_setting()
            for tensor in leaves_in(output):
                if isinstance(tensor, Tensor) and tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                    tensor.register_hook(weakly(self._backward_reached_output))
        elif is_root:
            for unit in self.model.units:
                unit.drop_prefetch()
        self.state.forward_ended(grad=grad, no_sync=self.in_no_sync)
        # A unit that is called by itself, and needs no gather, may well be called on this rank alone.
        if current_task() == NO_TASK and (is_root or self._turns.requests > self._requests_before_forward):
            self._turns.take(Need.END_OF_FORWARD)

    def _before_gather(self, unit: int) -> None:
        self._turns.take(Need.GATHER_FOR_FORWARD if current_task() == NO_TASK else Need.GATHER_FOR_BACKWARD, self, unit)

    def serve_gather(self, unit: int, asking: list[int]) -> None:
        if not set(asking).isdisjoint(self._shard_ranks):  # Under HSDP, another copy's ranks need nothing of this one.
            self.get_ready()
            with self.group.control.waiting_for("the other ranks' shards of a unit"):
                self.model.units[unit].serve_gather()

    # Backward

    def _follow_sync_setting(self) -> None:
        """FSDP asks `set_requires_gradient_sync` in backward, so it may change after the forward."""
        if self.in_no_sync:
            self.state.disarm()
        elif (
            not self.state.armed
            and self.running_sync is None
            and any(p.requires_grad for p in self.gradients.parameters)
        ):
            self.state.arm()

    def _backward_reached_output(self) -> None:
        self._in_backward = True
        if self.running_sync is None and accumulates_everywhere():
            self._follow_sync_setting()
            self.weights.pass_began()
            if self.state.armed:
                coordinator.backward_reached_output(self)
        self._turns.follow_backward()

    def _backward_reached_parameter(self) -> None:
        self._in_backward = True
        self._follow_sync_setting()
        coordinator.backward_reached_parameter(self)
        self._turns.follow_backward()

    def _backward_left_unit(self, unit: int) -> bool:
        if will_reduce := self._turns.synchronising is not None and self.is_due(unit):
            self._turns.take(Need.REDUCTION, self, unit, ends_unit=True)
        return will_reduce

    def end_backward(self) -> None:
        if self._in_backward:
            self.reshard()
        if self._turns.synchronising is None:
            self._was_trainable |= [parameter.requires_grad for parameter in self.gradients.parameters]

    def reshard(self) -> None:
        """End the pass as FSDP does after a backward, whether or not this rank has run one."""
        self._in_backward = self._has_open_forward = False
        self.model.end_backward()

    # Reductions

    def to_reduce(self, unit: int) -> list[int]:
        """The parameters that a reduction of this unit carries. They are the same on all ranks."""
        parameters = self.gradients.parameters
        return [
            index for index in self.indices_of[unit] if parameters[index].requires_grad or self._was_trainable[index]
        ]

    def is_due(self, unit: int) -> bool:
        """Whether this rank has gradients for it that are to be reduced now."""
        return self.model.units[unit].reduces and self.model.units[unit].has_local_gradients

    def completed(self) -> Mask:
        """The parameters whose gradient from this rank has reached `.grad`."""
        done = self.given.copy()
        for unit, indices in zip(self.model.units, self.indices_of):
            if unit.awaits_all_reduce:
                done[indices.start : indices.stop] = False
        return done

    def reductions_ended(self, watch_edits: bool) -> None:
        self.given &= ~self.completed()
        for unit, indices in zip(self.model.units, self.indices_of):
            if unit.reduces and not unit.awaits_all_reduce:
                self._was_trainable[indices.start : indices.stop] = False
        if watch_edits:
            self._results.record({i: g for i, p in enumerate(self.gradients.parameters) if (g := p.grad) is not None})
