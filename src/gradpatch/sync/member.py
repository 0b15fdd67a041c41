"""A patched model as its process group sees it, and the group's list of them."""

import weakref
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradpatch import _torch
from gradpatch.coverage.monitor import Monitor
from gradpatch.errors import GradPatchError
from gradpatch.options import Options
from gradpatch.sync.channel import Channel
from gradpatch.sync.model import SyncedModel
from gradpatch.sync.plan import Mask
from gradpatch.sync.steps import StepLog


class Member:
    """The state that a synchronisation reads and resets."""

    def __init__(self, wrapper: DistributedDataParallel, model: SyncedModel, roster: "Roster", monitor: Monitor):
        self.wrapper, self.group = weakref.ref(wrapper), wrapper.process_group
        self.model, self.roster, self.monitor = model, roster, monitor
        self.steps = StepLog(model.inventory.index_of)
        self.armed = False  # The next backward that reaches the model is synchronised.
        self.passed_over = False  # It is armed, but a backward has come and gone without reaching it.
        self.local_by_choice = False  # The pending gradients come from no_sync(), not from bypassing the wrapper.
        self.closed = False
        self.divides_by_active_ranks = False  # As join(divide_by_initial_world_size=False) asks.
        self.peers_have_joined = False
        self.futures: list[Any] = []
        self.siblings: weakref.WeakKeyDictionary[Member, list[int]] = weakref.WeakKeyDictionary()
        self.synchronisation: object = None  # Keeps an interrupted one alive for as long as the model is.

    @property
    def divides_by_all_ranks(self) -> bool:
        return not (self.divides_by_active_ranks or self.model.over_contributors)

    @property
    def is_accumulating(self) -> bool:
        """Whether some gradient holds the result of an earlier synchronisation, which no optimizer has used yet."""
        holders = [(self, range(len(self.model.parameters))), *self.siblings.items()]
        return any(
            holder.model.stamps.is_unchanged(index, holder.model.parameters[index].grad)
            for holder, indices in holders
            if holder.steps.is_accumulating
            for index in indices
        )

    @property
    def broadcasts_buffers(self) -> bool:
        """Whether the next forward will. DDP leaves the broadcast out after a forward under no_grad or no_sync."""
        return (wrapper := self.wrapper()) is None or bool(wrapper.require_forward_param_sync)

    @broadcasts_buffers.setter
    def broadcasts_buffers(self, value: bool) -> None:
        if (wrapper := self.wrapper()) is not None:
            wrapper.require_forward_param_sync = value

    def settle(self, still_armed: bool = False) -> None:
        """Start afresh after a synchronisation."""
        self.armed, self.local_by_choice = still_armed, False
        self.model.watcher.reset()
        self.model.stamp_gradients(range(len(self.model.parameters)))
        self.steps.restart()
        for sibling, shared in self.siblings.items():
            sibling.model.watcher.marks[shared] = 0
            sibling.model.stamp_gradients(shared)
        while self.futures:
            self.futures.pop().wait()

    def meet(self, other: "Member") -> None:
        """Two wrappers may share parameters. What one has synchronised is then no longer pending in the other."""
        for one, two in ((self, other), (other, self)):
            theirs = two.model.inventory.index_of
            if shared := [theirs[key] for key in one.model.inventory.index_of if key in theirs]:
                one.siblings[two] = shared

    def shared_with(self, other: "Member", chosen: Mask) -> list[int]:
        """The other's indices of those of its parameters that are among the chosen ones of this model."""
        mine, theirs = self.model.inventory.index_of, other.model.parameters
        return [index for index in self.siblings.get(other, ()) if chosen[mine[id(theirs[index])]]]


@dataclass
class Seat:
    """What all ranks agree on about one model. It outlives the model, which each rank frees at a time of its own."""

    size: int
    occupant: "weakref.ref[Member]"
    may_overlap: bool
    proven: bool = False  # A whole backward has shown no collective of the model's own.

    @property
    def overlaps(self) -> bool:
        return self.may_overlap and self.proven

    @property
    def member(self) -> Member | None:
        member = self.occupant()
        return None if member is None or member.closed else member


class Roster:
    """The patched models of one set of ranks, in patch order. It changes only where all ranks meet.

    Like groups share one, since a backward may reach one group's model on some ranks only.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.channel = Channel(group, device)
        self.ranks, self.backend = dist.get_process_group_ranks(group), dist.get_backend(group)
        self.seats: list[Seat] = []

    @property
    def members(self) -> list[Member]:
        return [member for seat in self.seats if (member := seat.member) is not None]

    def seat_of(self, member: Member) -> Seat:
        for seat in self.seats:
            if seat.member is member:
                return seat
        raise GradPatchError(
            "Another rank has unpatched or freed this model, so it cannot be synchronised. "
            "Call gradpatch.unpatch on every rank or on none."
        )

    def agree(self, options: Options, model: dict[str, Any]) -> None:
        """Check that every rank patches the same model in the same way."""
        mine = {"options": asdict(options), "model": model, "gone": [seat.member is None for seat in self.seats]}
        everyone = self.channel.gather(mine, "the other ranks to call gradpatch.patch")
        first = everyone[0]
        for rank, theirs in enumerate(everyone):
            for name, value in theirs["options"].items():
                if value != first["options"][name]:
                    raise GradPatchError(
                        f"gradpatch.patch got {name}={first['options'][name]!r} on rank 0 and {name}={value!r} "
                        f"on rank {rank}. Pass the same options on every rank."
                    )
            for aspect, value in theirs["model"].items():
                if value != first["model"][aspect]:
                    raise GradPatchError(
                        f"The models on rank 0 and rank {rank} differ in {aspect}. Build the same model on every "
                        "rank, finish changing it before wrapping it in DDP, and patch models in the same order."
                    )
        self.vacate([any(gone) for gone in zip(*(theirs["gone"] for theirs in everyone))])

    def vacate(self, gone: list[bool]) -> None:
        self.seats = [seat for seat, is_gone in zip(self.seats, gone) if not is_gone]


_rosters: "weakref.WeakKeyDictionary[dist.ProcessGroup, Roster]" = weakref.WeakKeyDictionary()


def roster_of(group: dist.ProcessGroup, device: torch.device) -> Roster:
    if group in _rosters:
        return _rosters[group]
    likeness, live = (dist.get_process_group_ranks(group), dist.get_backend(group)), _torch.live_groups()
    roster = next((r for other, r in _rosters.items() if other in live and (r.ranks, r.backend) == likeness), None)
    if roster is None:
        roster = Roster(group, device)
    elif _torch.group_timeout(group, device) > roster.channel.timeout:  # No model may get less time than its group's.
        roster.channel = Channel(group, device)
    _rosters[group] = roster
    return roster


def rosters() -> list[Roster]:
    """In the order of their first patch, which is the same on all ranks."""
    return list(dict.fromkeys(_rosters.values()))
