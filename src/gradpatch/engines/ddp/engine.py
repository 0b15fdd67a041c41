"""The engine of one DDP wrapper. It turns the wrapper's forwards into events of the step."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradpatch._torch import ddp
from gradpatch._torch.autograd import NO_TASK, accumulates_everywhere, current_task, will_execute
from gradpatch._torch.dynamo import uncompiled
from gradpatch._torch.required import require_known_torch
from gradpatch._torch.tensors import base_of, versions_kept
from gradpatch.comm.gloo import recent_work
from gradpatch.comm.stalls.position import Wait
from gradpatch.engines.ddp import refusals
from gradpatch.engines.ddp.anchors import Anchors
from gradpatch.engines.ddp.broadcast import broadcast_gradients
from gradpatch.engines.ddp.buffers import BufferSizes
from gradpatch.engines.ddp.comm_hook import CommHook
from gradpatch.engines.ddp.reducer import Reducer
from gradpatch.engines.ddp.reduction import DDPReduction
from gradpatch.engines.ddp.wrapper import ForwardHook, restore_flags, restore_reducer, retire_flags
from gradpatch.grads.checksums import Checksums
from gradpatch.grads.lean import LeanArrivals
from gradpatch.grads.local import LocalGradients
from gradpatch.grads.table import ParameterTable
from gradpatch.grads.weak import weakly, weakly_within
from gradpatch.hooks import masked_average_hook
from gradpatch.nesting import leaves_in
from gradpatch.options import Options
from gradpatch.step import coordinator, handover, join, sharing
from gradpatch.step.averaging import Divisor
from gradpatch.step.engine import Engine
from gradpatch.step.groups import GroupState, Overlap, distributed_engines, group_state_of


class DDPEngine(Engine):
    """Serves one DDP wrapper, which owns it through the reducer that stands in for DDP's. Making one is a collective.

    It calls `on_outdated` with the wrapper and the options when that needs a new engine.
    """

    group: GroupState

    def __init__(
        self, wrapper: DistributedDataParallel, options: Options, on_outdated: Callable[[Any, Options], None]
    ) -> None:
        refusals.require_supported_modes(wrapper)
        require_known_torch(wrapper)
        refusals.refuse_optimizers_in_backward(wrapper)
        coordinator.abandon_interrupted()
        # DDP's reducer spells a top-level name with a leading dot.
        table = ParameterTable(wrapper.module, {name.removeprefix(".") for name in wrapper.parameters_to_ignore})
        reached, ended = weakly_within(self._backward_reached_parameter), weakly_within(self._backward_ended)
        gradients = LocalGradients(table, hold_nodes=True, on_task=reached, on_backward_end=ended, kind=LeanArrivals)
        group = group_state_of(wrapper.process_group, wrapper.device, DDPReduction)
        super().__init__(gradients, options, group)
        self.buffers = BufferSizes(wrapper, group.control)
        self.reducer = Reducer(wrapper, gradients, group.control, Anchors(weakly(self._backward_reached_anchor)))
        self.wrapper, self._on_outdated = weakref.ref(wrapper), on_outdated
        self._module = wrapper.module  # The table holds it weakly, and the user may give the wrapper another.
        self._unread_hook_name = ""
        self._hook_asks_for_contributors = False
        self._on_output = weakly(self._backward_reached_output)
        self._handles: list[Any] = []
        self._output_handles: list[Any] = []
        self._trainable = [parameter for parameter in table.parameters if parameter.requires_grad]
        # It makes no collective in eval mode, so a first step may not show any.
        self.has_sync_batch_norm = any(isinstance(part, nn.SyncBatchNorm) for part in wrapper.modules())
        equalised = set(map(id, ddp.parameters_at_wrapping(wrapper)))
        newer = [parameter for parameter in table.parameters if id(parameter) not in equalised]
        self._description = {
            "their parameters' shapes, types or strides": self.reducer.layouts.digest(),
            "the values of parameters that were replaced or added after wrapping": Checksums(newer).read().tolist(),
            "bucket_cap_mb": wrapper.bucket_bytes_cap,
            "gradient_as_bucket_view": self.reducer.as_views,
        }
        try:
            self.group.agree(options, self._description)
        except BaseException:
            super().close()
            raise
        self._take_over(wrapper)

    def _take_over(self, wrapper: DistributedDataParallel) -> None:
        if (previous := engine_of(wrapper)) is not None:
            previous.close()
        for other in engines_around(wrapper.module):
            other.state.supersede()
        if siblings := sharing.introduce(self, distributed_engines()):
            for engine in (engine for engine in [self, *siblings] if isinstance(engine, DDPEngine)):
                engine.reducer.as_views = False  # Each must find a shared gradient in `.grad`.
        self.group.add(self, self._first_overlap())
        self.group.control.watch_for_stalls(self, self.options.stall_seconds)
        if self.options.average == "contributors":
            self.gradients.arrivals.hook_nodes()
        ddp.replace_reducer(wrapper, self)
        retire_flags(wrapper)
        self._handles = [
            wrapper.register_forward_pre_hook(ForwardHook(DDPEngine._before_forward)),
            wrapper.register_forward_hook(ForwardHook(DDPEngine._after_forward), always_call=True),
        ]

    def fits(self, wrapper: DistributedDataParallel) -> bool:
        """Whether the wrapper still has the parameters and the process group that this engine was made for."""
        same_group = wrapper.process_group is self.reducer.process_group
        return same_group and self.gradients.table.is_current() and self.reducer.layouts.are_current()

    def serve(self, wrapper: DistributedDataParallel) -> None:
        """Follow this copy of the wrapper. Accelerate runs a shallow one, and `no_sync` changes only that."""
        self.wrapper = weakref.ref(wrapper)

    def patch_again(self, options: Options) -> None:
        """Take these options. It is a collective even if they are the same, since another rank's may not be."""
        self.group.agree(options, self._description, again=self)
        slot, former, self.options = self.group.slot_of(self), self.options, options
        self.group.control.watch_for_stalls(self, options.stall_seconds)
        if options.overlap != former.overlap:
            slot.overlap = self._first_overlap()

    def close(self) -> None:
        super().close()
        self.group.control.watch_for_stalls(self, 0)
        for handle in self._handles + self._output_handles:
            handle.remove()
        if (wrapper := self.wrapper()) is not None:
            restore_flags(wrapper)

    def restore_stock_ddp(self) -> None:
        coordinator.abandon_interrupted()
        self.close()
        if (wrapper := self.wrapper()) is not None:
            restore_reducer(wrapper, self._trainable)

    def _first_overlap(self) -> Overlap:
        return Overlap.ON_TRIAL if self.options.overlap else Overlap.OFF

    # The engine protocol

    @property
    def in_no_sync(self) -> bool:
        return (wrapper := self.wrapper()) is not None and not wrapper.require_backward_grad_sync

    @property
    def forward_communicates(self) -> bool:
        return (wrapper := self.wrapper()) is not None and bool(wrapper.will_sync_module_buffers())

    @property
    def under_join(self) -> bool:
        return ddp.is_under_join(self.wrapper())

    @property
    def divisor(self) -> Divisor:
        if self._hook_asks_for_contributors or self.options.average == "contributors":
            return Divisor.CONTRIBUTORS
        return Divisor.ACTIVE_RANKS if ddp.divides_by_active_ranks(self.wrapper()) else Divisor.WORLD

    @property
    def may_send_fp16(self) -> bool:
        return super().may_send_fp16 or (self.reducer.hook is not None and not self.reducer.hook.keeps_range)

    def prepare_backward(self, skipped_forward: bool = False) -> None:
        if (wrapper := self.wrapper()) is None:
            return
        if skipped_forward:
            # A loss from past the wrapper has saved the buffers, and an older torch's broadcast bumps their versions.
            with torch.enable_grad(), versions_kept(wrapper.buffers()):
                self._before_forward(wrapper)
                self.state.forward_ended(grad=False, no_sync=self.in_no_sync)  # It leaves no gradient.
                ddp.run_empty_forward(wrapper)
            return
        self.reducer.refresh()
        refusals.require_supported_modes(wrapper)
        if self._unread_hook_name:
            hook = CommHook.of(wrapper, self._unread_hook_name)
            # That hook asks for the very average that we can give directly.
            self._hook_asks_for_contributors = hook.function is masked_average_hook
            self.reducer.hook, self._unread_hook_name = None if self._hook_asks_for_contributors else hook, ""
        coordinator.expect_backward(self)

    def backward_reached_mean(self, was_due: bool) -> None:
        if was_due and accumulates_everywhere():
            if self.running_sync is None:
                self.prepare_backward()
            coordinator.backward_reached_output(self)

    def copy_gradients(self, source: int, receive: bool) -> None:
        broadcast_gradients(self.reducer, source, receive)

    # The wrapper's forward

    @property
    def broadcasts_buffers(self) -> bool:
        """Whether the next forward will. DDP leaves the broadcast out after a forward under no_grad or no_sync."""
        return (wrapper := self.wrapper()) is None or bool(wrapper.require_forward_param_sync)

    @broadcasts_buffers.setter
    def broadcasts_buffers(self, value: bool) -> None:
        if (wrapper := self.wrapper()) is not None and value != wrapper.require_forward_param_sync:
            wrapper.require_forward_param_sync = value

    def _before_forward(self, wrapper: DistributedDataParallel) -> None:
        control, progress = self.group.control, self.group.control.stalls.progress
        if not torch.is_grad_enabled() and threading.get_ident() != progress.thread:
            return  # An evaluation beside training is none of our business.
        if current_task() == NO_TASK:  # On a GPU, a checkpoint of the whole wrapper recomputes on autograd's thread.
            progress.thread = threading.get_ident()
        self.serve(wrapper)
        communicates = self.forward_communicates or self.under_join
        progress.forward_began(grad=torch.is_grad_enabled(), communicates=communicates)
        if torch.is_grad_enabled():  # An evaluation needs no sound training step before it.
            control.require_in_step()
            coordinator.require_not_interrupted()
        if communicates and control.failure is None:
            self._end_earlier_step()
        if self.under_join:
            join.before_forward(self.group)
        self.state.forward_began(grad=torch.is_grad_enabled(), no_sync=self.in_no_sync)
        recent_work.clear()
        retire_flags(wrapper)
        self.gradients.note_failed_backward()
        while self._output_handles:
            self._output_handles.pop().remove()
        if communicates and control.failure is None:
            self._broadcast_buffers(wrapper)

    def broadcast_buffers(self) -> None:
        """Make the next forward's broadcast now. It is a collective."""
        if (wrapper := self.wrapper()) is not None and self.forward_communicates:
            self._end_earlier_step()
            self._broadcast_buffers(wrapper)

    def _end_earlier_step(self) -> None:
        coordinator.drop_interrupted()
        handover.settle(self.group, handover.Arrival.MOVED_ON)

    def _broadcast_buffers(self, wrapper: DistributedDataParallel) -> None:
        if ddp.may_broadcast_buffers_early(wrapper):
            what = "the broadcast of the model's buffers, at the start of forward"
            with self.group.control.waiting_for(what, Wait.BUFFERS):
                self.buffers.before_broadcast(wrapper)
                ddp.broadcast_buffers_early(wrapper)

    def _after_forward(self, wrapper: DistributedDataParallel, output: object) -> None:
        try:
            if torch.is_grad_enabled() and self.in_no_sync:
                if not self.reducer.arrivals.is_lean:  # A hook on a node is lost in a cast.
                    self.reducer.refresh()
                coordinator.expect_backward(self)
                if self.weights.in_use:  # A kernel may add to `.grad` before any parameter's hook has run.
                    self._hook_outputs(output, weakly(self._local_backward_reached_output))
            elif torch.is_grad_enabled():
                self._hook_outputs(output, self._on_output)
            if torch.is_grad_enabled() and self.group.sole_overlap in (Overlap.ON_TRIAL, Overlap.PLACED):
                tensors = (leaf for leaf in leaves_in(output) if isinstance(leaf, Tensor))
                roots = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
                self.reducer.anchors.find(roots, self.reducer.layouts.devices[0])
        finally:
            self.state.forward_ended(grad=torch.is_grad_enabled(), no_sync=self.in_no_sync)

    def _hook_outputs(self, output: object, reached: Callable[..., None]) -> None:
        for tensor in leaves_in(output):
            if not isinstance(tensor, Tensor) or not tensor.requires_grad or isinstance(tensor, nn.Parameter):
                continue
            base = base_of(tensor)
            node = base.grad_fn if base is not None and base.grad_fn is not None else tensor.grad_fn
            if node is not None:
                node.register_prehook(reached)
            else:  # A constant loss that the model itself returns. The tensor may outlive this step.
                self._output_handles.append(tensor.register_hook(reached))

    def _backward_reached_output(self) -> None:
        coordinator.backward_reached_output(self)

    def _backward_reached_anchor(self) -> None:
        """Start the synchronisation that a parameter would start later, since the other ranks may wait for this one."""
        if self.state.armed and accumulates_everywhere() and any(will_execute(self.gradients.arrivals.nodes)):
            coordinator.backward_reached_output(self)

    def _local_backward_reached_output(self) -> None:
        if accumulates_everywhere():
            self.weights.pass_began()

    def _backward_reached_parameter(self) -> None:
        coordinator.backward_reached_parameter(self)
        if self.running_sync is None and not self.reducer.ready_order.hidden_arrivals.any():
            self.reducer.arrivals.sleep_through_task()

    def _backward_ended(self) -> None:
        coordinator.backward_ended(self)

    # The calls that DDP makes to its reducer

    def arm(self) -> None:
        self.prepare_backward()
        self.state.arm()
        self.gradients.remember_local_passes()
        if self.under_join:
            join.forward_armed(self.group)

    def shadow_peers(self) -> None:
        self.prepare_backward()
        join.shadow_peers(self.group)

    def active_ranks_counted(self, count: Callable[[], int]) -> None:
        join.iteration_began(self.group, count)

    def comm_hook_registered(self, name: str) -> None:
        self._unread_hook_name = name

    def process_group_updated(self) -> None:
        if (wrapper := self.wrapper()) is not None:
            self._on_outdated(wrapper, self.options)

    def wait_at_synchronisation(self, futures: list[Any]) -> None:
        self.reducer.futures += futures


def engine_of(wrapper: nn.Module) -> DDPEngine | None:
    client = ddp.reducer_client(wrapper)
    return client if isinstance(client, DDPEngine) and not client.state.closed else None


def engines_around(module: nn.Module) -> list[DDPEngine]:
    """The engines of all wrappers of this module, compiled or not."""
    engines = (engine for engine in distributed_engines() if isinstance(engine, DDPEngine))
    return [e for e in engines if (wrapper := e.wrapper()) and uncompiled(wrapper.module) is uncompiled(module)]
