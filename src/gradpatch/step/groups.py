"""The patched models of each set of ranks, in an order that all of those ranks agree on."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist

from gradpatch._torch.c10d import backend_of, live_groups
from gradpatch.comm.control import ControlGroup
from gradpatch.comm.messages import Message
from gradpatch.comm.used_map import ModelFact, UsedMap
from gradpatch.errors import GradPatchError
from gradpatch.options import Options
from gradpatch.step.drift import DriftWatch
from gradpatch.step.engine import Engine, Reduction
from gradpatch.step.means import Terms
from gradpatch.step.outside import OutsideParameters
from gradpatch.step.weighing import Weighing, WeightTerms

# Takes the group, its models' weights, and whether this rank must hold its gradients until backward has ended.
StartReduction = Callable[["GroupState", dict[Engine, Weighing], bool], Reduction]


class Overlap(Enum):
    """Whether a model's gradients may leave before the used map."""

    OFF = auto()
    ON_TRIAL = auto()  # Not before a whole backward has shown which collectives the model makes itself.
    PLACED = auto()  # Only at places among those collectives, on which the ranks agree as backward begins.
    ON = auto()


@dataclass
class ModelSlot:
    """What all ranks agree on about one model. It outlives the engine, which each rank frees at a time of its own."""

    size: int
    reference: "weakref.ref[Engine]"
    overlap: Overlap
    drift: DriftWatch
    weights: WeightTerms = field(default_factory=WeightTerms)
    number: int = field(default_factory=itertools.count().__next__)  # No later slot has it. It differs between ranks.

    @property
    def engine(self) -> Engine | None:
        engine = self.reference()
        return None if engine is None or engine.state.closed else engine


class GroupState:
    """The models of one set of ranks, in patch order. The list changes only where all ranks meet.

    Process groups of the same ranks share one, since a backward may reach one group's model on some ranks only.
    """

    _numbers = itertools.count()

    def __init__(self, group: dist.ProcessGroup, device: torch.device, start_reduction: StartReduction) -> None:
        self.number = next(self._numbers)
        self.ranks, self.backend = dist.get_process_group_ranks(group), backend_of(group, device)
        self.control = ControlGroup(group)
        self.start_reduction = start_reduction
        self.slots: list[ModelSlot] = []
        self._used_map = UsedMap([])
        self.outside = OutsideParameters()
        self.terms = Terms(self.control)
        self.count_active_ranks: Callable[[], int] | None = None  # Under join(). It may wait for the device.
        self.owed_to_late_ranks: list[Engine] = []  # The models whose gradients await a handover.

    @property
    def syncs(self) -> int:
        return self.control.stalls.progress.steps

    @property
    def engines(self) -> list[Engine]:
        return [engine for slot in self.slots if (engine := slot.engine) is not None]

    @property
    def sole_overlap(self) -> Overlap | None:
        """That of the only model, if there is only one."""
        return self.slots[0].overlap if len(self.slots) == 1 else None

    def training_ranks(self) -> int:
        """How many ranks have not run out of data."""
        count = self.count_active_ranks if any(engine.under_join for engine in self.engines) else None
        return count() if count else self.control.size

    def slot_of(self, engine: Engine) -> ModelSlot:
        for slot in self.slots:
            if slot.engine is engine:
                return slot
        raise GradPatchError(
            "Another rank has unpatched or freed this model, so it cannot be synchronised. "
            "Call gradpatch.unpatch on every rank or on none."
        )

    def agree(self, options: Options, model: dict[str, Any], again: Engine | None = None) -> None:
        """Check that every rank patches the same model in the same way. `again` is its engine, if that stays."""
        place = next((place for place, slot in enumerate(self.slots) if again and slot.engine is again), None)
        model = {**model, "whether and when they were patched before": place}
        mine = {"options": asdict(options), "model": model, "gone": [slot.engine is None for slot in self.slots]}
        everyone = self.control.gather(Message.PATCH, mine)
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
                        "rank, finish changing it before wrapping it, and patch models in the same order."
                    )
        self.vacate([any(gone) for gone in zip(*(theirs["gone"] for theirs in everyone))])

    def add(self, engine: Engine, overlap: Overlap) -> None:
        drift = DriftWatch(engine, self.control, self.outside)
        self._set_slots([*self.slots, ModelSlot(len(engine.gradients.parameters), weakref.ref(engine), overlap, drift)])

    def vacate(self, gone: list[bool]) -> None:
        if any(gone):
            self._set_slots([slot for slot, is_gone in zip(self.slots, gone) if not is_gone])

    def new_used_map(self) -> UsedMap:
        """An empty one, in the memory of the last."""
        self._used_map.words.fill(0)
        return self._used_map

    def make_room_for_weights(self, used_map: UsedMap) -> bool:
        """Give the used map a sum of weights for each parameter, where this one lacked that. Return whether it did."""
        lacking = [
            slot
            for slot, part in zip(self.slots, used_map.models)
            if part.facts[ModelFact.WEIGHS_EACH] and not slot.weights.weighs_each
        ]
        for slot in lacking:
            slot.weights.weighs_each = True
            self._set_slots(self.slots)
        return bool(lacking)

    def _set_slots(self, slots: list[ModelSlot]) -> None:
        self.slots, self._used_map = slots, UsedMap([(slot.size, slot.weights.weighs_each) for slot in slots])
        # The used map is the longest message. With several models, their choice is sent while backward runs.
        self.control.expect(len(self._used_map.words), in_background=len(slots) > 1)


_states: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[StartReduction, GroupState]]" = weakref.WeakKeyDictionary()
_in_order: "list[weakref.ref[GroupState]]" = []


def group_state_of(group: dist.ProcessGroup, device: torch.device, start_reduction: StartReduction) -> GroupState:
    """The state of this process group's ranks, for one kind of engine. The first call for each is a collective."""
    if start_reduction not in _states.get(group, ()):
        likeness, live = (dist.get_process_group_ranks(group), backend_of(group, device)), live_groups()
        kindred = (states.get(start_reduction) for other, states in _states.items() if other in live)
        sound = (state for state in kindred if state and state.control.failure is None)
        state = next((state for state in sound if (state.ranks, state.backend) == likeness), None)
        state = state or GroupState(group, device, start_reduction)
        state.control.add(group, device)
        _in_order[:] = map(weakref.ref, dict.fromkeys([*group_states(), state]))
        _states.setdefault(group, {})[start_reduction] = state
    return _states[group][start_reduction]


def group_states() -> list[GroupState]:
    """All of them, in the order of their first patch, which is the same on all ranks."""
    return [state for reference in _in_order if (state := reference()) is not None]


def distributed_engines() -> list[Engine]:
    return [engine for state in group_states() for engine in state.engines]
