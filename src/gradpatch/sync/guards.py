"""The last check before weights move: no optimizer may step on gradients that the ranks do not share."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.algorithms.join import Joinable
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradpatch import _torch, refusals
from gradpatch.errors import GradPatchError, GradPatchWarning, some_of
from gradpatch.sync import coordinator
from gradpatch.sync.census import RankFact
from gradpatch.sync.inventory import fingerprint
from gradpatch.sync.replica import Replica, replicas
from gradpatch.sync.skipping import note_step
from gradpatch.sync.stamps import is_nonzero
from gradpatch.sync.watch import NOT_GIVEN

_handles: list[RemovableHandle] = []
_loans: list[tuple[Optimizer, Replica, list[Tensor | None]]] = []
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def keep_watch() -> None:
    """Hook the optimizers while some DDP model is patched, and only then."""
    if replicas() and not _handles:
        _handles.extend(
            [register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)]
        )
    while _handles and not replicas():
        _handles.pop().remove()


@_torch.never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    guarded = [r for r in replicas() if not r.dormant and r.roster.channel.size > 1]
    guarded = [replica for replica in guarded if len(replica.steps.stake_of(optimizer).indices)]
    if not guarded:
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _checked(kwargs["closure"], optimizer, guarded)}
    if len(args) > 1 and callable(args[1]):  # The first is the optimizer itself.
        return (args[0], _checked(args[1], optimizer, guarded), *args[2:]), kwargs
    _check_all(optimizer, guarded)
    return None


def _checked(closure: Callable[..., Any], optimizer: Optimizer, guarded: list[Replica]) -> Callable[..., Any]:
    """With a closure, the gradients are made inside the step."""

    def closure_then_check(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _check_all(optimizer, guarded)
        return loss

    return closure_then_check


@_torch.never_compiled
def _check_all(optimizer: Optimizer, guarded: list[Replica]) -> None:
    shadows = _lend_shadowed_gradients(optimizer, guarded) if isinstance(optimizer, Joinable) else []
    for replica in guarded:
        if replica.in_no_sync and not replica.armed:
            replica.steps.excuse()  # Local SGD
        elif replica not in shadows:
            _check(optimizer, replica)
        replica.steps.count_step(optimizer)
        note_step(replica, replica.steps.stake_of(optimizer).indices)


def _check(optimizer: Optimizer, replica: Replica) -> None:
    if _torch.current_task() != _torch.NO_TASK and (replica.armed or replica.synchronisation is not None):
        raise refusals.optimizer_in_backward()
    coordinator.require_not_interrupted()
    model, stake = replica.model, replica.steps.stake_of(optimizer)
    pending = model.watcher.pending(stake.indices)
    if not replica.local_by_choice:  # zero_grad(set_to_none=False) may have cleared them.
        pending = [index for index in pending if is_nonzero(model.parameters[index].grad)]
    names = some_of([model.inventory.names[index] for index in pending])
    had_synchronisation = replica.steps.synchronised_before and not stake.steps
    if not had_synchronisation:
        unmarked = stake.indices[model.watcher.marks[stake.indices] == NOT_GIVEN].tolist()
        if (replica.armed and not replica.passed_over) or model.unseen_gradients(unmarked, written_in_place=False):
            _call_the_roll(replica)
    if pending and not replica.local_by_choice:
        raise GradPatchError(
            f"The optimizer is about to step on gradients that were never synchronised: {names}. Their backward "
            "did not go through a forward of the DDP wrapper. Use gradpatch.backward(model, loss) for such a loss, "
            "or clear them with zero_grad(). If the replicas are meant to differ, step inside model.no_sync()."
        )
    if pending:
        replica.steps.excuse()
        if not replica.steps.warned_of_local_steps:
            replica.steps.warned_of_local_steps = True
            warnings.warn(
                f"The optimizer is stepping on gradients from no_sync() that were never synchronised: {names}. The "
                "replicas will differ. Run the last forward and backward before a step outside no_sync(). If this "
                "is local SGD, step inside no_sync() to silence this warning.",
                GradPatchWarning,
                stacklevel=2,
            )


def _call_the_roll(replica: Replica) -> None:
    """There was a forward or there are gradients, but no backward. The census raises if other ranks had one."""
    coordinator.begin([replica], wanted=False).finish(RankFact.STEPPING)
    replica.armed = False
    # Gradients can also be put in place by hand, from `autograd.grad`, or by compiled autograd.
    marks, parameters = replica.model.watcher.marks, replica.model.parameters
    unseen = {index: p.grad for index, p in enumerate(parameters) if p.grad is not None and not marks[index]}
    gradients = list(unseen.values())
    if len(set(replica.roster.channel.gather(fingerprint(gradients), "the other ranks to reach optimizer.step()"))) > 1:
        raise GradPatchError(
            "The optimizer is about to step on gradients that differ between ranks and were never synchronised: no "
            "backward delivered them. After setting .grad by hand, call gradpatch.backward(model, None). Switch "
            "compiled autograd off."
        )
    replica.model.stamps.stamp(unseen, gradients)


def _lend_shadowed_gradients(optimizer: Optimizer, guarded: list[Replica]) -> list[Replica]:
    """Under join(), a finished rank still updates its shard of a ZeroRedundancyOptimizer for the others."""
    shadows = {replica: gradients for replica in guarded if (gradients := replica.shadowed_gradients) is not None}
    reduced = {
        id(parameter): gradient
        for replica, gradients in shadows.items()
        for parameter, gradient in zip(replica.model.parameters, gradients)
        if gradient is not None
    }
    for replica in shadows:
        stale = replica.model.swap_gradients([reduced.get(id(parameter)) for parameter in replica.model.parameters])
        _loans.append((optimizer, replica, stale))
        replica.shadowed_gradients = None
    return list(shadows)


@_torch.never_compiled
def _after_step(optimizer: Optimizer, *ignored: object) -> None:
    while _loans and _loans[-1][0] is optimizer:
        _, replica, stale = _loans.pop()
        replica.model.swap_gradients(stale)
