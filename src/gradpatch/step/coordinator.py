"""Starts and ends the synchronisation of a backward for all models at once, so that their groups take turns."""

import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradpatch._torch.autograd import NO_TASK, accumulates_everywhere, current_node, current_task
from gradpatch.comm.used_map import RankFact
from gradpatch.errors import GradPatchError
from gradpatch.grads.scope import BackwardScope
from gradpatch.step import handover, refusals, sharing
from gradpatch.step.averaging import Divisor
from gradpatch.step.engine import Engine, SyncResult
from gradpatch.step.group_sync import GroupSync
from gradpatch.step.groups import GroupState, Overlap, distributed_engines, group_states
from gradpatch.step.state import Phase, in_peers_backward, skipped_forward

_INTERRUPTED = (
    "The last backward ended in an exception, and the other ranks are still waiting for its gradients. After "
    "catching it, call gradpatch.backward(model, None): every rank then drops that step, and training goes on."
)


class Synchronisation:
    """One backward's group syncs. An automatic one ends with the backward; the maker of any other ends it."""

    def __init__(self, automatic: bool) -> None:
        self._syncs: dict[GroupState, GroupSync] = {}
        self._holders: list[Engine] = []
        self._followed: set[tuple[Engine, int]] = set()
        self._scope = BackwardScope(self.finish if automatic else None)
        self.left_no_trace = automatic  # Neither a gradient nor a message, so that it can be forgotten if it fails.
        # Gradients on two communicators, sent in different orders on different ranks, can deadlock NCCL.
        self._hold = len(groups := group_states()) > 1 and sum(bool(group.engines) for group in groups) > 1

    @property
    def interrupted(self) -> bool:
        return current_task() == NO_TASK or self._scope.interrupted

    @property
    def has_sent(self) -> bool:
        return any(sync.reduction.has_sent for sync in self._syncs.values())

    def include(self, engine: Engine, wanted: bool = True) -> GroupSync:
        """Have this engine's group take part. The model itself is averaged if it is `wanted` on any rank."""
        assert engine.group is not None
        if engine.group not in self._syncs:
            handover.settle(engine.group, handover.Arrival.MOVED_ON)
            sync = self._syncs[engine.group] = GroupSync(engine.group, self._hold)
            opens_with_message = engine.group.sole_overlap in (None, Overlap.PLACED)
            self.left_no_trace &= not (opens_with_message or sync.reduction.serves_peers)
        if wanted:
            self._syncs[engine.group].want(engine)
        if engine.running_sync is not self:
            engine.running_sync = self
            self._holders.append(engine)
        return self._syncs[engine.group]

    def has_followed(self, engine: Engine, task: int) -> bool:
        return (engine, task) in self._followed

    def reached(self, engine: Engine) -> None:
        sync = self.include(engine)
        self._scope.follow()
        self._followed.add((engine, current_task()))
        sync.reduction.follow_backward(sync.wanted, current_node())

    def finish(self, fact: RankFact | None = None, announce: bool = True) -> None:
        syncs = sorted(self._syncs.values(), key=lambda sync: (not sync.reduction.serves_peers, sync.group.number))
        self.forget()
        for sync in syncs:
            sync.finish(fact)
        try:
            for action in [action for sync in syncs for action in sync.afterwards] if announce else ():
                action()
        except GradPatchError:  # All ranks raise it, so none will come to the handover.
            for sync in syncs:
                sync.group.owed_to_late_ranks = []
            raise

    def forget(self) -> None:
        global _active
        _active = None
        for sync in self._syncs.values():
            sync.reduction.stop_following()
        while self._holders:
            self._holders.pop().running_sync = None
        self._syncs, self._scope, self._followed = {}, BackwardScope(), set()


_active: "weakref.ref[Synchronisation] | None" = None
_lock = threading.RLock()  # The autograd engine has a thread for each device.


def expect_backward(engine: Engine) -> None:
    """Note what `.grad` holds, before a backward changes it. Counting contributors exactly can depend on that."""
    if engine.under_join and not engine.gradients.in_backward:
        engine.gradients.remember_earlier_results()
    if engine.divisor is Divisor.CONTRIBUTORS:
        engine.gradients.arrivals.hook_nodes()
        if not engine.gradients.in_backward:
            engine.gradients.local_passes.review_changed()
        # Many loops call zero_grad() after the forward, so what an optimizer has used can wait until backward.
        engine.gradients.remember_values(skip=engine.steps.stepped_parameters() if engine.state.in_forward else ())


def backward_reached_output(engine: Engine) -> None:
    """Start the synchronisation at a model's output, since this rank may reach none of its parameters."""
    task, gradients = current_task(), engine.gradients
    engine.state.output_reached(task)
    gradients.note_failed_backward()
    if engine.running_sync is None:
        expect_backward(engine)
    # `autograd.grad` and a frozen model stay local.
    accumulates = accumulates_everywhere() or gradients.arrivals.log.task == task
    if accumulates and not engine.state.closed and any(parameter.requires_grad for parameter in gradients.parameters):
        engine.weights.pass_began()
        _synchronise(engine)


def backward_reached_parameter(engine: Engine) -> None:
    """Start the synchronisation at a model's first parameter, unless this backward is to stay local."""
    engine.weights.pass_began()
    if isinstance(running := engine.running_sync, Synchronisation) and running.has_followed(engine, current_task()):
        running.left_no_trace = False  # An output of this backward has seen to the rest.
        return
    beside_local_pass = engine.running_sync is None and sharing.is_beside_local_pass(engine)
    unasked = engine.options.sync_on == "backward" and not sharing.any_in_no_sync(engine)
    task, state = current_task(), engine.state
    if state.parameter_reached(task, no_sync=engine.in_no_sync, beside_local_pass=beside_local_pass, unasked=unasked):
        if not state.armed and engine.running_sync is None:
            engine.prepare_backward(skipped_forward=False)
        _synchronise(engine).left_no_trace = False
    else:
        for other in distributed_engines():
            other.state.backward_ran()


def prepare_means(engines: Sequence[Engine], has_items: bool) -> dict[Engine, bool]:
    """Match the forwards that this rank has skipped. Return whether each model's next backward is synchronised."""
    for engine, skipped in zip(engines, skipped_forward([engine.state for engine in engines], has_items)):
        if (
            skipped
            and not has_items
            and torch.is_grad_enabled()
            and engine.forward_communicates
            and _uses_wrapper(engine)
        ):
            engine.prepare_backward(skipped_forward=True)
    for engine in engines[:1]:
        engine.await_forwards()
    return {engine: _is_due(engine) for engine in engines}


def backward_ended(engine: Engine) -> None:
    """Note what a local backward has left. If that is cleared in place, this rank is no contributor."""
    if engine.running_sync is None and engine.divisor is Divisor.CONTRIBUTORS:
        engine.gradients.local_passes.pass_ended(engine.gradients.held(engine.gradients.pending()))


def run_backward(engines: Sequence[Engine], loss: Tensor | None, arguments: dict[str, Any]) -> bool:
    """Run `gradpatch.backward`, and return whether these models got any gradient."""
    distributed = [engine for engine in engines if engine.group is not None]
    if (interrupted := _running()) is not None:
        if not interrupted.interrupted:
            raise GradPatchError("gradpatch.backward was called inside another backward. Call it once, from outside.")
        for engine in distributed:
            interrupted.include(engine, wanted=_is_due(engine))
        interrupted.finish(RankFact.FAILED)
        return False

    skipped = dict(zip(distributed, skipped_forward([engine.state for engine in distributed], loss is not None)))
    failed = loss is None and _is_handling_failed_backward()
    results: list[SyncResult] = []
    with ExitStack() as subscriptions:
        for engine in engines:
            engine.prepare_backward(skipped.get(engine, False) and _uses_wrapper(engine))
            if loss is None:
                engine.weights.drop()
            engine.subscribers.append(results.append)
            subscriptions.callback(engine.subscribers.remove, results.append)
        local = [engine for engine in distributed if not _is_due(engine)]
        due = [engine for engine in distributed if engine not in local]
        synchronisation = _begin(due) if due else None
        passes_before = {engine: engine.weights.passes_begun for engine in engines if engine not in due}
        if loss is not None:
            loss.backward(**arguments)
        for engine, passes in passes_before.items():
            if engine.weights.passes_begun == passes:
                engine.pass_missed()
        if synchronisation is not None:
            synchronisation.finish(RankFact.FAILED if failed else None)
        for engine in local if failed else ():
            engine.gradients.note_failed_loss()
    for engine in engines:
        engine.state.pass_ended()
    return any(result.used_anywhere.any() for result in results) or any(e.gradients.pending() for e in local)


def engines_of_peers_backward(engines: Sequence[Engine]) -> list[Engine]:
    """Those of these engines that the other ranks' backward is taken to reach, for a rank with no loss."""
    distributed = [engine for engine in engines if engine.group is not None]
    reached, forwards_are_known = in_peers_backward([engine.state for engine in distributed])
    if not forwards_are_known and len(distributed) > 1 and any(e.forward_communicates for e in distributed):
        raise GradPatchError(
            "This rank has no loss, and has run no forward since its last backward. With several models that have "
            "buffers, gradpatch cannot tell which forwards the other ranks are in. Run the same forwards on every "
            "rank, or name the models: gradpatch.backward(models, None)."
        )
    return [*itertools.compress(distributed, reached), *(engine for engine in engines if engine.group is None)]


def take_part_without_backward(group: GroupState, fact: RankFact, stepping: dict[Engine, list[int]]) -> GroupSync:
    """Meet the other ranks in a synchronisation, and tell them why there was no backward."""
    for engine, skipped in zip(stepping, skipped_forward([engine.state for engine in stepping], has_loss=False)):
        engine.weights.drop()
        # By default, a rank that is late with no forward has bypassed the wrapper, as the others have.
        engine.prepare_backward(skipped and engine.options.sync_on == "backward" and engine.state.has_forwarded)
    synchronisation = _begin([])
    sync = synchronisation.include(group.engines[0], wanted=False)
    sync.stepping.update(stepping)
    synchronisation.finish(fact)
    return sync


def require_not_interrupted() -> None:
    if (synchronisation := _running()) is not None and synchronisation.interrupted:
        if not synchronisation.left_no_trace:
            raise GradPatchError(_INTERRUPTED)
        synchronisation.forget()


def drop_interrupted() -> None:
    """End a failed backward in silence, so that the collectives of an evaluation cannot meet its buckets."""
    if (synchronisation := _running()) is not None and synchronisation.interrupted:
        synchronisation.forget() if synchronisation.left_no_trace else synchronisation.finish(RankFact.FAILED, False)


def abandon_interrupted() -> None:
    """Forget a failed backward, before starting over with a new engine. That is safe if it left nothing in flight."""
    if (synchronisation := _running()) is not None and not synchronisation.has_sent:
        synchronisation.forget()
    require_not_interrupted()


def _running() -> Synchronisation | None:
    return _active() if _active else None


def _is_handling_failed_backward() -> bool:
    """Whether this runs in the `except` clause of a backward. One that fails in the loss calls no hook of ours."""
    return any(frame.f_code is torch.autograd.backward.__code__ for frame, _ in traceback.walk_tb(sys.exc_info()[2]))


def _uses_wrapper(engine: Engine) -> bool:
    return engine.options.sync_on == "forward" or engine.state.has_forwarded


def _is_due(engine: Engine) -> bool:
    return engine.state.armed or not engine.in_no_sync


def _begin(engines: Iterable[Engine], *, automatic: bool = False) -> Synchronisation:
    global _active
    synchronisation = Synchronisation(automatic)
    for engine in engines:
        synchronisation.include(engine)
    _active = weakref.ref(synchronisation)
    return synchronisation


def _synchronise(engine: Engine) -> Synchronisation:
    if engine.state.peers_joined and engine.state.phase is not Phase.ARMED and _running() is None:
        raise GradPatchError(
            "Under join(), a rank that has finished matches one backward for each forward, and this is a second "
            "one. Add the losses up and call backward once."
        )
    with _lock:
        require_not_interrupted()
        if (synchronisation := _running()) is None or not synchronisation.has_followed(engine, current_task()):
            refusals.refuse_compiled_autograd(running_only=True)
            refusals.refuse_graph_capture(engine.gradients.parameters[0])
        synchronisation = synchronisation or _begin([engine], automatic=True)
        synchronisation.reached(engine)
    return synchronisation
