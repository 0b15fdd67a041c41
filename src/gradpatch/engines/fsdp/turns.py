"""Lets ranks that need different units take turns, so that all of them make the same collectives in the same order.

Before each gather or reduction a rank says what it needs. All ranks pick the same request, and those that made another
serve it and ask again. A rank that has nothing left to ask for goes on serving until no other has. While all ranks
keep asking for the same, a `Schedule` stands in for most of the exchanges.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol, cast
from weakref import WeakKeyDictionary, proxy

import numpy as np

from gradpatch.comm.amounts import WORDS, from_words, to_words
from gradpatch.comm.messages import Message
from gradpatch.comm.stalls.position import Wait
from gradpatch.engines.fsdp.schedule import Schedule
from gradpatch.errors import GradPatchError
from gradpatch.grads.scope import BackwardScope
from gradpatch.step.groups import GroupState

if TYPE_CHECKING:
    from gradpatch.engines.fsdp.engine import FSDPEngine

_UNITS, _PLACES = 1 << 24, 1 << 40  # Room in a request for a model's units, and for those of all models.


class Need(IntEnum):
    """What a rank asks for. The first that any rank has is picked.

    So a rank leaves its forward before it must serve a backward, and makes its own collectives in between. And a
    reduction comes only when every rank is in a synchronised backward, after its `zero_grad()`.
    """

    GATHER_FOR_FORWARD = 0
    END_OF_FORWARD = 1
    END_OF_ALL_FORWARDS = 2
    GATHER_FOR_BACKWARD = 3
    END_OF_LOCAL_BACKWARD = 4
    REDUCTION = 5
    END_OF_BACKWARD = 6


_GATHERS = (Need.GATHER_FOR_FORWARD, Need.GATHER_FOR_BACKWARD)


def message_words(ranks: int, models: int) -> int:
    return ranks + 2 + WORDS * models


class Synchronising(Protocol):
    """The running synchronisation, as far as it has a part in the turns."""

    def weight_of(self, engine: "FSDPEngine") -> float:
        """This rank's sum of batch weights."""

    def reduce(self, engine: "FSDPEngine", unit: int, weight: float, *, is_own: bool) -> None:
        """Take part in a unit's reduction. `weight` is the sum over all ranks."""


class Turns:
    """The turns of all sharded models of one group."""

    def __init__(self, group: GroupState) -> None:
        self._group: GroupState = proxy(group)
        self.synchronising: Synchronising | None = None
        self.requests = 0
        self._backward: BackwardScope | None = None
        self._owes_end = False
        self._schedule = Schedule()
        self._weights: list[float] = []  # Each model's sum over all ranks, at the last exchange.

    def take(self, need: Need, engine: "FSDPEngine | None" = None, unit: int = 0, ends_unit: bool = False) -> None:
        """Serve the other ranks until this request is picked. A gather is then the caller's to make."""
        slots, self.requests = self._group.slots, self.requests + 1
        place = 0 if engine is None else slots.index(self._group.slot_of(engine)) * _UNITS + unit
        mine = need * _PLACES + _in_order(need, place)
        schedule = self._schedule
        while True:
            if schedule.ahead:
                request, asking = schedule.ahead.popleft(), list(range(self._group.control.size))
                schedule.has_strayed |= request != mine
            else:
                request, asking = self._exchange(mine, need)
            picked = Need(request // _PLACES)
            slot, number = divmod(_in_order(picked, request % _PLACES), _UNITS)
            if picked is Need.REDUCTION:
                assert self.synchronising is not None
                is_own = request == mine and ends_unit
                self.synchronising.reduce(self._engine(slot), number, self._weights[slot], is_own=is_own)
            elif request != mine and picked in _GATHERS:
                self._engine(slot).serve_gather(number, asking)
            if request == mine:
                return

    def expect_backward(self) -> None:
        """Note that the other ranks are to run a backward, whose end this rank must stay for."""
        self._owes_end = True

    def follow_backward(self) -> None:
        """Stay for the end of the running backward, also if it turns out to be a local one."""
        if self._backward is None or self._backward.ended or self._backward.interrupted:
            self._owes_end, self._backward = True, BackwardScope(self.end_local_backward)
        self._backward.follow()

    def end_local_backward(self) -> None:
        if self._owes_end and self.synchronising is None:
            self.end_backward(Need.END_OF_LOCAL_BACKWARD)

    def end_backward(self, need: Need, flush: Callable[[], None] = lambda: None) -> None:
        self._owes_end = False
        for engine in cast("list[FSDPEngine]", self._group.engines):
            engine.end_backward()
        flush()
        self.take(need)

    def _exchange(self, mine: int, need: Need) -> tuple[int, list[int]]:
        """The request that is picked, and the ranks that made it. The batch weights come too, for the reductions."""
        control, slots, sync = self._group.control, self._group.slots, self.synchronising
        words = np.zeros(message_words(control.size, len(slots)), np.int64)
        requests, flags, amounts = np.split(words, [control.size, control.size + 2])
        requests[control.rank], flags[:] = mine, (sync is not None, self._schedule.has_strayed)
        if sync is not None:
            engines = cast("list[FSDPEngine | None]", [slot.engine for slot in slots])
            if any(weights := [0 if engine is None else sync.weight_of(engine) for engine in engines]):
                amounts[:] = to_words(weights)
        wait = Wait.UNITS if need <= Need.END_OF_ALL_FORWARDS else Wait.GRADIENTS
        with control.waiting_for(f"the other ranks to {Message.TURN.value}", wait):
            control.sum(Message.TURN, words)
        self._weights = from_words(amounts).tolist()
        asking = np.flatnonzero(requests == (request := int(requests.min()))).tolist()
        self._schedule.picked(
            request,
            context=(request // _PLACES > Need.END_OF_ALL_FORWARDS, int(flags[0]), *(slot.number for slot in slots)),
            is_end=request // _PLACES not in (*_GATHERS, Need.REDUCTION),
            all_alike=len(asking) == control.size and not flags[1],
        )
        return request, asking

    def _engine(self, slot: int) -> "FSDPEngine":
        if (engine := self._group.slots[slot].engine) is None:
            raise GradPatchError(
                "Another rank uses a sharded model that this one has unpatched or freed. "
                "Call gradpatch.unpatch on every rank or on none."
            )
        return cast("FSDPEngine", engine)


def _in_order(need: Need, place: int) -> int:
    """Forward takes the units as they are defined, and backward in reverse. A rank that is ahead then waits."""
    return _PLACES - 1 - place if need in (Need.GATHER_FOR_BACKWARD, Need.REDUCTION) else place


_turns: "WeakKeyDictionary[GroupState, Turns]" = WeakKeyDictionary()


def turns_of(group: GroupState) -> Turns:
    if group not in _turns:
        _turns[group] = Turns(group)
    return _turns[group]
