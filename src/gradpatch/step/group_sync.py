"""One synchronisation of one group. All ranks run its collectives in this order:

1. with several models, the choice of those that this backward reaches;
2. the gradients that may leave while backward runs;
3. the used map;
4. for each model that is due, the rest of its gradients.

The engines' `Reduction` makes all of them but the used map.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

from gradpatch.comm.messages import Message
from gradpatch.comm.used_map import ModelFact, ModelMap, RankFact, UsedMap
from gradpatch.errors import warn
from gradpatch.grads.local import Mask
from gradpatch.step import drift, sharing
from gradpatch.step.averaging import scales
from gradpatch.step.engine import Engine, SyncResult
from gradpatch.step.groups import GroupState, Overlap
from gradpatch.step.state import Role


class GroupSync:
    """Make it before backward changes any gradient, and `finish` it once backward has ended."""

    def __init__(self, group: GroupState, hold: bool) -> None:
        self.group = group
        self.wanted: set[Engine] = set()
        # Subscribers and warnings may raise, so they wait until every group is done.
        self.afterwards: list[Callable[[], None]] = []
        self._engines = group.engines  # None of them may be freed half way.
        self._accumulating = set(filter(sharing.holds_earlier_result, self._engines))
        self._used_here: dict[Engine, Mask] = {}
        self.reduction = group.start_reduction(group, hold)

    def want(self, engine: Engine) -> None:
        self.group.slot_of(engine)
        self.wanted.add(engine)

    @torch.no_grad()
    def finish(self, fact: RankFact | None) -> None:
        """Exchange the used map and act on it. `fact` sets this rank apart from one that has ended its backward."""
        used_map = self._exchange_used_map(fact)
        slots = [(slot, part) for slot, part in zip(self.group.slots, used_map.models) if part.is_due]
        due = {engine: part for slot, part in slots if (engine := slot.engine) is not None}
        self.group.vacate([bool(part.facts[ModelFact.GONE]) for part in used_map.models])
        try:
            self.reduction.check(used_map, due)
            for slot, part in slots:
                if used_map.facts[RankFact.SAW_COLLECTIVE]:
                    slot.overlap = Overlap.OFF
                drift.require_ranks_in_step(used_map, part, slot.engine, self.group.control.size)
            if failed := max([used_map.facts[RankFact.FAILED], *(part.facts[ModelFact.PARTIAL] for _, part in slots)]):
                self._drop(due, int(failed))
                roles = dict.fromkeys(due, Role.FULL)
            else:
                self._average(due, int(used_map.facts[RankFact.JOINED]))
                roles = {e: Role.FULL if part.facts[ModelFact.WANTED] else Role.FLUSHED for e, part in due.items()}
                for slot, part in slots:
                    if slot.overlap is Overlap.ON_TRIAL and part.used.any():
                        slot.overlap = Overlap.ON
        finally:
            if self.group.control.failure is None:
                self.reduction.finish()
        peers_joined = bool(used_map.facts[RankFact.JOINED]) and fact is not RankFact.JOINED
        for engine in self._engines:
            engine.state.sync_ended(roles.get(engine, Role.NONE), peers_joined=peers_joined)
        for engine in due:
            sharing.mark_synchronised(engine)
            engine.steps.restart(comparable=not failed)  # With no gradients, a step changes nothing.

    def _exchange_used_map(self, fact: RankFact | None) -> UsedMap:
        used_map, parts = self.group.new_used_map(), {}
        if fact is not None:
            used_map.facts[fact] = 1
        for slot, part in zip(self.group.slots, used_map.models):
            if (engine := slot.engine) is None:
                part.facts[ModelFact.GONE] = 1
            else:
                parts[engine] = part
        with self._in_step_or_broken():
            self.reduction.describe(self.wanted, used_map, parts)
            for engine, part in parts.items():
                self._used_here[engine], state = part.used > 0, engine.state
                part.facts[ModelFact.WANTED] = engine in self.wanted
                part.facts[ModelFact.OWED] = state.armed and state.accumulates_locally and part.used.any()
                part.facts[ModelFact.PARTIAL] = engine.gradients.is_partial()
                part.facts[ModelFact.ACCUMULATING] = engine in self._accumulating
                part.steps.enter(engine.steps.steps)
                part.learning_rates.enter(engine.steps.learning_rates)
            self.group.control.sum(Message.USED_MAP, used_map.words)
        return used_map

    def _average(self, due: dict[Engine, ModelMap], joined: int) -> None:
        used = {engine: part.used > 0 for engine, part in due.items()}
        for engine, chosen in sharing.assign(used).items():
            part = due[engine]
            if used[engine].any():
                factors = scales(engine.divisor, part.used, self.group.control.size, joined)
                with self._in_step_or_broken():
                    self.reduction.average(engine, part, chosen, factors)
            result = SyncResult(used[engine], self._used_here[engine], part.trainable > 0)
            self.afterwards.append(partial(engine.publish, result))

    def _drop(self, due: dict[Engine, ModelMap], failed: int) -> None:
        for engine in due:
            engine.gradients.swap(None)
        message = (
            f"Backward ended in an exception on {failed} of {self.group.control.size} ranks, "
            "so every rank has dropped this step's gradients. Training can go on."
        )
        self.afterwards.append(partial(warn, message))

    @contextlib.contextmanager
    def _in_step_or_broken(self) -> Iterator[None]:
        """Break the group after any exception, since the other ranks go on to collectives that this one will miss."""
        try:
            yield
        except BaseException as error:
            self.group.control.fail(f"A synchronisation broke off with {error!r}. Restart from a checkpoint.")
            raise
