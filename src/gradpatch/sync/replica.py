"""Ties a synchronised model to its DDP wrapper: what a forward means for the backward that follows."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradpatch import _torch, refusals
from gradpatch.coverage.monitor import Monitor
from gradpatch.errors import GradPatchError
from gradpatch.hooks import masked_average_hook
from gradpatch.nesting import leaves_in
from gradpatch.options import Options
from gradpatch.sync import coordinator
from gradpatch.sync.census import RankFact
from gradpatch.sync.channel import latest_on_cpu
from gradpatch.sync.comm_hook import CommHook
from gradpatch.sync.inventory import Inventory, fingerprint
from gradpatch.sync.member import Member, Seat, roster_of, rosters
from gradpatch.sync.model import SyncedModel
from gradpatch.sync.watch import thawed, weakly

_RETIRED_FLAGS = ("find_unused_parameters", "static_graph")  # Each makes DDP put a node behind the outputs.


class _Retired:
    """A flag that the user has set. It reads as false here, and comes out as true in a copy, which is stock DDP."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return bool, (True,)


class Replica(Member):
    """Making one is a collective. The wrapper's parked reducer owns it."""

    def __init__(self, wrapper: DistributedDataParallel, options: Options) -> None:
        refusals.require_supported_modes(wrapper)
        _torch.require_known_torch(wrapper)
        refusals.refuse_optimizers_in_backward(wrapper.parameters())
        if registered := _torch.python_comm_hook(wrapper):
            refusals.refuse_stepping_hook(registered[0])
        coordinator.abandon_interrupted()
        module, group = wrapper.module, wrapper.process_group
        inventory = Inventory(module, wrapper.parameters_to_ignore)
        model = SyncedModel(module, inventory, wrapper.bucket_bytes_cap, options)
        roster = roster_of(group, wrapper.device)
        equalised = set(map(id, _torch.parameters_at_wrapping(wrapper)))
        newer = [parameter for parameter in inventory.parameters if id(parameter) not in equalised]
        self._description = {
            "their parameters' shapes, types or strides": inventory.digest(),
            "the values of parameters that were replaced or added after wrapping": fingerprint(newer),
            "bucket_cap_mb": wrapper.bucket_bytes_cap,
        }
        roster.agree(options, self._description)
        monitor = Monitor(module, inventory.named, options, rank=group.rank(), world_size=group.size())
        super().__init__(wrapper, model, roster, monitor)

        self.forwarded = False  # This step's forward has made its collectives.
        self.forwards = 0
        self._in_forward = False
        self.dormant = False  # A newer wrapper has taken over the module.
        self.shadowed_gradients: list[Tensor | None] | None = None
        self._hook_name = ""
        self._tagged_task = _torch.NO_TASK
        self._leaf_handles: list[Any] = []
        self._trainable = [parameter for parameter in inventory.parameters if parameter.requires_grad]
        self._training_thread = threading.get_ident()
        self._has_sync_batch_norm = any(isinstance(part, nn.SyncBatchNorm) for part in module.modules())
        self._take_over(wrapper)

    def _take_over(self, wrapper: DistributedDataParallel) -> None:
        if (previous := replica_of(wrapper)) is not None:
            previous.close()
        for other in replicas():
            self.meet(other)
            if (theirs := other.wrapper()) is not None and theirs.module is wrapper.module:
                other.dormant, other.armed = True, False
        overlap = self.model.options.overlap and not self._has_sync_batch_norm
        self.roster.seats.append(Seat(len(self.model.parameters), weakref.ref(self), overlap))
        self.model.watcher.on_task = weakly(self._backward_reached_parameter)
        _torch.park_reducer(wrapper, self)
        self._retire_flags(wrapper)
        self._handles = [
            wrapper.register_forward_pre_hook(_before_forward),
            wrapper.register_forward_hook(_after_forward, always_call=True),
        ]

    def serve(self, wrapper: DistributedDataParallel) -> None:
        """Accelerate runs a shallow copy of the wrapper that it built, and `no_sync` changes only that copy."""
        self.wrapper = weakref.ref(wrapper)

    def change_options(self, options: Options) -> None:
        self.roster.agree(options, self._description)
        seat = self.roster.seat_of(self)
        if options.overlap != self.model.options.overlap:
            seat.may_overlap, seat.proven = options.overlap and not self._has_sync_batch_norm, False
        self.model.options = self.monitor.options = options

    def close(self) -> None:
        self.closed = True
        self.model.watcher.close()
        self.monitor.close()
        for handle in self._handles + self._leaf_handles:
            handle.remove()
        if (wrapper := self.wrapper()) is not None:
            for flag in _RETIRED_FLAGS:
                if isinstance(getattr(wrapper, flag), _Retired):
                    setattr(wrapper, flag, True)

    def restore_stock_ddp(self) -> None:
        coordinator.abandon_interrupted()
        self.close()
        if (wrapper := self.wrapper()) is not None:
            # Stock DDP serves what was trainable at wrapping, also while that is toggled off.
            static_graph, wrapper.static_graph = wrapper.static_graph, False
            with thawed(() if any(p.requires_grad for p in self.model.parameters) else self._trainable):
                _torch.restore_reducer(wrapper, static_graph)

    @property
    def in_no_sync(self) -> bool:
        return (wrapper := self.wrapper()) is not None and not wrapper.require_backward_grad_sync

    # Forward

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        if torch.is_grad_enabled():
            self._training_thread = threading.get_ident()
            self.forwarded = True
        elif threading.get_ident() != self._training_thread:  # An evaluation beside training is none of our business.
            return
        self.serve(wrapper)
        self.roster.channel.require_in_step()
        coordinator.require_not_interrupted()
        latest_on_cpu.clear()
        self.forwards += 1
        self._in_forward = True
        self.dormant, self.shadowed_gradients = False, None
        if self.passed_over and self.in_no_sync:  # A new accumulation begins, and must stay local.
            self.armed = False
        self._retire_flags(wrapper)
        self.model.watcher.holds_partial_gradients()
        while self._leaf_handles:
            self._leaf_handles.pop().remove()
        with self.roster.channel.waiting_for("the broadcast of the model's buffers, at the start of forward"):
            _torch.broadcast_buffers_early(wrapper)

    def after_forward(self, output: object) -> None:
        self._in_forward = False
        if not torch.is_grad_enabled():
            return
        if self.in_no_sync:
            self.local_by_choice = True
            self.model.refresh()
            return
        reached = weakly(self._backward_reached_output)
        for tensor in leaves_in(output):
            if not isinstance(tensor, Tensor) or not tensor.requires_grad or isinstance(tensor, nn.Parameter):
                continue
            base = _torch.base_of(tensor)
            node = base.grad_fn if base is not None and base.grad_fn is not None else tensor.grad_fn
            if node is not None:
                node.register_prehook(reached)
            else:  # A constant loss that the model itself returns. The tensor may outlive this step.
                self._leaf_handles.append(tensor.register_hook(reached))

    def make_up_for_forward(self) -> None:
        """A rank that skipped the forward must still match the collectives in it."""
        if self.forwarded or self._in_forward or (wrapper := self.wrapper()) is None:
            self.prepare()
        else:
            with torch.enable_grad():
                self.before_forward(wrapper)
                self._in_forward = False
                _torch.run_empty_forward(wrapper)

    def prepare(self) -> None:
        self.model.refresh()
        if (wrapper := self.wrapper()) is None:
            return
        refusals.require_supported_modes(wrapper)
        self.divides_by_active_ranks = _torch.divides_by_active_ranks(wrapper)
        if self._hook_name:
            hook = CommHook.of(wrapper, self._hook_name)
            # That hook asks for the very average that we can give directly.
            self.model.averages_contributors_by_hook = hook.function is masked_average_hook
            self.model.hook = None if self.model.averages_contributors_by_hook else hook
            self._hook_name = ""

    def _retire_flags(self, wrapper: DistributedDataParallel) -> None:
        for flag in _RETIRED_FLAGS:
            if getattr(wrapper, flag):
                setattr(wrapper, flag, _Retired())

    # Backward

    def _backward_reached_parameter(self) -> None:
        # A sibling's local pass may reach a shared parameter on some ranks only, so it must not start anything.
        beside_local_pass = self.synchronisation is None and any(
            s.local_by_choice and not s.armed for s in self.siblings
        )
        if (self.armed and not beside_local_pass) or self._tagged_task == _torch.current_task():
            self._synchronise()
        elif self.in_no_sync or self.armed:
            self.local_by_choice = True

    def _backward_reached_output(self) -> None:
        task = self._tagged_task = _torch.current_task()
        self.model.watcher.holds_partial_gradients()
        # Start here, since this rank may reach no parameter. But `autograd.grad` and a frozen model stay local.
        accumulates = _torch.accumulates_everywhere() or self.model.watcher.tally.task == task
        if accumulates and not self.closed and any(parameter.requires_grad for parameter in self.model.parameters):
            self._synchronise()

    def _synchronise(self) -> None:
        if self.peers_have_joined and not self.armed and self.synchronisation is None:
            raise GradPatchError(
                "Under join(), a rank that has finished matches one backward for each forward, and this is a second "
                "one. Add the losses up and call backward once."
            )
        coordinator.backward_reached(self)

    def settle(self, still_armed: bool = False) -> None:
        super().settle(still_armed)
        self.forwarded &= still_armed

    # The parked reducer's duties

    def arm(self) -> None:
        self.prepare()
        self.armed, self.forwarded, self.passed_over = True, True, False

    def shadow_peers(self) -> None:
        """Take part with no gradients. This rank's own are stale, and must come through unchanged."""
        self.prepare()
        members = self.roster.members
        stale = [member.model.swap_gradients([None] * len(member.model.parameters)) for member in members]
        try:
            for member in members:
                member.steps.excuse()
            coordinator.begin([self], wanted=False).finish(RankFact.JOINED)
        finally:
            self.shadowed_gradients = [parameter.grad for parameter in self.model.parameters]
            for member, gradients in zip(reversed(members), reversed(stale)):  # Backwards, for shared parameters.
                member.model.swap_gradients(gradients)
                member.steps.excuse()
                member.peers_have_joined = False

    def comm_hook_registered(self, name: str) -> None:
        self._hook_name = name

    def wait_at_synchronisation(self, futures: list[Any]) -> None:
        self.futures += futures


def replica_of(wrapper: nn.Module) -> Replica | None:
    client = _torch.reducer_client(wrapper)
    return client if isinstance(client, Replica) and not client.closed else None


def replicas() -> list[Replica]:
    return [member for roster in rosters() for member in roster.members if isinstance(member, Replica)]


# Plain functions, so that a copy or a pickle of the wrapper carries nothing of the patch.


@_torch.never_compiled
def _before_forward(wrapper: DistributedDataParallel, inputs: object) -> None:
    if (replica := replica_of(wrapper)) is not None:
        replica.before_forward(wrapper)


@_torch.never_compiled
def _after_forward(wrapper: DistributedDataParallel, inputs: object, output: object) -> None:
    if (replica := replica_of(wrapper)) is not None:
        replica.after_forward(output)
