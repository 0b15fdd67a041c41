"""Ends a backward for all patched models at once, so that their groups take turns in one order on every rank."""

import threading
import weakref
from collections.abc import Iterable

from gradpatch import _torch, refusals
from gradpatch.errors import GradPatchError
from gradpatch.sync.census import RankFact
from gradpatch.sync.member import Member, Roster, rosters
from gradpatch.sync.round import Round
from gradpatch.sync.span import Span

_INTERRUPTED = (
    "The last backward ended in an exception, and the other ranks are still waiting for its gradients. After "
    "catching it, call gradpatch.backward(model, None): every rank then drops that step, and training goes on."
)


class Synchronisation:
    """One backward's rounds. An automatic one ends with the backward; the maker of any other ends it."""

    def __init__(self, automatic: bool) -> None:
        self._rounds: dict[Roster, Round] = {}
        self._holders: list[Member] = []
        self._span = Span(self.finish if automatic else None)
        # Buckets on two communicators, started in different orders on different ranks, can deadlock NCCL.
        self._hold = sum(bool(roster.members) for roster in rosters()) > 1

    @property
    def interrupted(self) -> bool:
        return _torch.current_task() == _torch.NO_TASK or self._span.interrupted

    def include(self, member: Member, wanted: bool = True) -> Round:
        if member.roster not in self._rounds:
            self._rounds[member.roster] = Round(member.roster, self._hold)
        round_ = self._rounds[member.roster]
        if wanted:
            round_.want(member)
        if member.synchronisation is not self:
            member.synchronisation = self
            self._holders.append(member)
        return round_

    def reached(self, member: Member) -> None:
        round_ = self.include(member)
        self._span.follow()
        if not round_.overlap.started:
            round_.overlap.start_in_backward(round_.wanted)

    def finish(self, fact: RankFact | None = None) -> set[Member]:
        """Return the models to which some rank gave a gradient."""
        rounds = [self._rounds[roster] for roster in rosters() if roster in self._rounds]
        self.forget()
        for round_ in rounds:
            round_.finish(fact)
        for round_ in rounds:
            for action in round_.afterwards:
                action()
        return {member for round_ in rounds for member in round_.contributed}

    def forget(self) -> None:
        global _active
        _active = None
        for round_ in self._rounds.values():
            round_.overlap.stop_watching()
        while self._holders:
            self._holders.pop().synchronisation = None
        self._rounds, self._span = {}, Span()

    @property
    def has_sent_buckets(self) -> bool:
        return any(round_.overlap.sent for round_ in self._rounds.values())


_active: "weakref.ref[Synchronisation] | None" = None
_lock = threading.RLock()  # The engine has a thread for each device.


def active() -> Synchronisation | None:
    return _active() if _active else None


def begin(members: Iterable[Member], *, automatic: bool = False, wanted: bool = True) -> Synchronisation:
    global _active
    synchronisation = Synchronisation(automatic)
    for member in members:
        synchronisation.include(member, wanted)
    _active = weakref.ref(synchronisation)
    return synchronisation


def backward_reached(member: Member) -> None:
    """Call inside a backward that must synchronise this model."""
    with _lock:
        refusals.refuse_compiled_autograd()
        require_not_interrupted()
        refusals.refuse_graph_capture(member.model.inventory.devices[0])
        (active() or begin([member], automatic=True)).reached(member)


def require_not_interrupted() -> None:
    if (synchronisation := active()) is not None and synchronisation.interrupted:
        raise GradPatchError(_INTERRUPTED)


def abandon_interrupted() -> None:
    """Starting over with a new wrapper is safe as long as the failed backward left nothing in flight."""
    if (synchronisation := active()) is not None and not synchronisation.has_sent_buckets:
        synchronisation.forget()
    require_not_interrupted()
