"""One synchronisation of one process group. All ranks run its collectives in this order:

1. with several models, the opening: which of them this backward reaches;
2. the planned buckets of those models, if they overlap;
3. the census;
4. for each model that some rank wants synchronised: its tail, its sparse gradients, and now and then a new plan.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial

import torch

from gradpatch.errors import GradPatchWarning
from gradpatch.sync import verdicts
from gradpatch.sync.aliases import make_writable
from gradpatch.sync.census import Census, ModelCensus, ModelFact, RankFact
from gradpatch.sync.member import Member, Roster
from gradpatch.sync.overlap import Overlap
from gradpatch.sync.reduction import Reduction

_CENSUS = "the other ranks to finish this backward and say which parameters got gradients"


class Round:
    def __init__(self, roster: Roster, hold: bool) -> None:
        self.roster = roster
        self.wanted: set[Member] = set()
        self.contributed: set[Member] = set()
        # Warnings and alarms may raise, so they wait until every group is done.
        self.afterwards: list[Callable[[], None]] = []
        self._members = roster.members  # None of them may be freed half way.
        self._reductions = _Reductions(self._members)
        self.overlap = Overlap(roster, self._reductions.__getitem__, hold)

    def want(self, member: Member) -> None:
        self.roster.seat_of(member)
        self.wanted.add(member)

    def finish(self, fact: RankFact | None) -> None:
        """`fact` is what sets this rank apart from one that has simply ended its backward."""
        with torch.no_grad():
            try:
                census = self._take_census(fact)
            except BaseException as error:
                self._give_up(error)
                raise
            seats = self.roster.seats
            self.roster.vacate([bool(model.facts[ModelFact.GONE]) for model in census.models])
            chosen = [(seat, model) for seat, model in zip(seats, census.models) if model.is_due]
            present = [(member, model) for seat, model in chosen if (member := seat.member) is not None]
            try:
                if census.facts[RankFact.SAW_COLLECTIVE] and self.overlap.sent:
                    verdicts.require_collectives_paired(self.roster.channel, self.overlap.sent_before_collective)
                for seat, model in chosen:
                    seat.may_overlap &= not census.facts[RankFact.SAW_COLLECTIVE]
                    shrinks = (member := seat.member) is not None and member.divides_by_all_ranks
                    verdicts.require_ranks_in_step(census, model, self.roster.channel.size, shrinks)
                for member, model in present:  # A rank that dropped its batch has not run the others' forwards.
                    member.broadcasts_buffers = not model.facts[ModelFact.SKIPS_BROADCAST]
                failed = max([census.facts[RankFact.FAILED], *(model.facts[ModelFact.PARTIAL] for _, model in chosen)])
                if failed:
                    self._drop([member for member, _ in present], int(failed))
                else:
                    self._complete(present, int(census.facts[RankFact.JOINED]))
                    for seat, model in chosen:
                        seat.proven = seat.proven or bool(model.given.any())
            finally:
                if self.roster.channel.failure is None:
                    self._wait_for_unused_buckets()

    def _take_census(self, fact: RankFact | None) -> Census:
        self.overlap.finish(self.wanted)
        channel = self.roster.channel
        census = Census([seat.size for seat in self.roster.seats])
        if fact is not None:
            census.facts[fact] = 1
        census.facts[RankFact.SAW_COLLECTIVE] = self.overlap.saw_collective
        for seat, model in zip(self.roster.seats, census.models):
            if (member := seat.member) is None:
                model.facts[ModelFact.GONE] = 1
                continue
            self._answer(member, model, fact)
            if member.model.hook is not None and not channel.is_separate:
                self._reductions[member].wait()  # A hook may still be starting collectives on the same group.
        channel.reduce(census.words, _CENSUS)
        return census

    def _answer(self, member: Member, census: ModelCensus, fact: RankFact | None) -> None:
        reduction = self._reductions[member]
        reduction.answer(census, adopt_unseen=fact is None)
        census.facts[ModelFact.WANTED] = member in self.wanted
        census.facts[ModelFact.OWED] = member.armed and member.local_by_choice and reduction.given_here.any()
        census.facts[ModelFact.HOOKED] = member.model.hook is not None
        census.facts[ModelFact.PARTIAL] = member.model.watcher.holds_partial_gradients()
        census.facts[ModelFact.ACCUMULATING] = member in self._reductions.accumulating
        census.facts[ModelFact.SKIPS_BROADCAST] = not member.broadcasts_buffers and fact != RankFact.JOINED
        census.steps.vote(member.steps.steps)
        census.learning_rates.vote(member.steps.learning_rates)

    def _complete(self, present: list[tuple[Member, ModelCensus]], joined: int) -> None:
        size = self.roster.channel.size
        for reduction in self._reductions.values():
            if reduction.model.hook is not None:
                reduction.wait()
        for member, census in present:
            reduction = self._reductions[member]
            record = partial(member.monitor.record, census.given > 0, reduction.given_here, census.trainable > 0)
            self.afterwards.append(record)
            if not census.given.any():
                continue
            try:
                reduction.complete(census, size - joined if member.divides_by_active_ranks else size)
            except BaseException as error:
                self._give_up(error)
                raise
            self.contributed.add(member)
            for sibling, _ in present:
                self._reductions[sibling].averaged_elsewhere += member.shared_with(sibling, census.given > 0)
        for member in self._members:
            member.passed_over = True
        for member, census in present:
            still_armed = member.armed and not census.facts[ModelFact.WANTED]  # Its own backward may be yet to come.
            member.settle(still_armed)
            member.peers_have_joined = joined > 0

    def _drop(self, members: list[Member], failed: int) -> None:
        for member in members:
            member.model.swap_gradients([None] * len(member.model.parameters))
            member.settle()
            member.steps.excuse()  # With no gradients, a step changes nothing.
        message = (
            f"Backward ended in an exception on {failed} of {self.roster.channel.size} ranks, "
            "so every rank has dropped this step's gradients. Training can go on."
        )
        self.afterwards.append(partial(warnings.warn, message, GradPatchWarning, stacklevel=2))

    def _wait_for_unused_buckets(self) -> None:
        for member, reduction in self._reductions.items():
            if member not in self.contributed and reduction.sent_early:
                reduction.wait()
                reduction.clean_up_hook()

    def _give_up(self, error: BaseException) -> None:
        """The other ranks have gone on to collectives that this one will never make."""
        channel = self.roster.channel
        channel.failure = channel.failure or f"A synchronisation broke off with {error!r}. Restart from a checkpoint."


class _Reductions(dict[Member, Reduction]):
    """Made on first use, which is before backward changes any gradient."""

    def __init__(self, members: list[Member]) -> None:
        self.accumulating: set[Member] = set()
        # Once in a round, and across models, since one model's gradient may lie in another's.
        self._before_writing = cache(lambda: make_writable(p for member in members for p in member.model.parameters))

    def __missing__(self, member: Member) -> Reduction:
        if member.is_accumulating:
            self.accumulating.add(member)
        reduction = self[member] = Reduction(member.model, member.group, member.roster.channel, self._before_writing)
        return reduction
