"""The last check before weights move: no optimizer may step on gradients that the ranks do not share."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradpatch._torch.autograd import NO_TASK, current_task
from gradpatch._torch.dynamo import never_compiled
from gradpatch.comm.messages import Message
from gradpatch.comm.used_map import RankFact
from gradpatch.errors import GradPatchError, some_of, warn
from gradpatch.grads.values import fingerprint, is_nonzero
from gradpatch.step import coordinator, join, refusals, sharing
from gradpatch.step.engine import Engine
from gradpatch.step.groups import distributed_engines, group_states
from gradpatch.step.state import Lifecycle, Phase

_handles: list[RemovableHandle] = []
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def update() -> None:
    """Hook the optimizers while some model is synchronised between ranks, and only then."""
    if distributed_engines() and not _handles:
        _handles.append(register_optimizer_step_pre_hook(_before_step))
        _handles.append(register_optimizer_step_post_hook(_after_step))
    while _handles and not distributed_engines():
        _handles.pop().remove()


@never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    engines = [
        engine
        for group in group_states()
        if group.control.size > 1
        for engine in group.engines
        if engine.state.lifecycle is Lifecycle.ACTIVE and len(engine.steps.parameters_of(optimizer).indices)
    ]
    if not engines:
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _checked(kwargs["closure"], optimizer, engines)}
    if len(args) > 1 and callable(args[1]):  # The first is the optimizer itself.
        return (args[0], _checked(args[1], optimizer, engines), *args[2:]), kwargs
    _check_and_count(optimizer, engines)
    return None


@never_compiled
def _after_step(optimizer: Optimizer, *ignored: object) -> None:
    join.take_gradients_back(optimizer)


def _checked(closure: Callable[..., Any], optimizer: Optimizer, engines: list[Engine]) -> Callable[..., Any]:
    """The closure followed by the check, since it makes the gradients inside the step."""

    def closure_then_check(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _check_and_count(optimizer, engines)
        return loss

    return closure_then_check


@never_compiled
def _check_and_count(optimizer: Optimizer, engines: list[Engine]) -> None:
    join.lend_gradients(optimizer, engines)
    for engine in engines:
        if engine.in_no_sync and not engine.state.armed:
            engine.steps.excuse()  # Local SGD
        else:
            _check(optimizer, engine)
        indices = engine.steps.count_step(optimizer).indices
        engine.state.optimizer_stepped(own_parameters=sharing.any_unshared(engine, indices))


def _check(optimizer: Optimizer, engine: Engine) -> None:
    state, gradients, stepped = engine.state, engine.gradients, engine.steps.parameters_of(optimizer)
    if current_task() != NO_TASK and (state.armed or engine.running_sync is not None):
        raise refusals.optimizer_in_backward()
    coordinator.require_not_interrupted()
    pending = gradients.pending(stepped.indices)
    if not state.accumulates_locally:  # zero_grad(set_to_none=False) may have cleared them.
        pending = [index for index in pending if is_nonzero(gradients.parameters[index].grad)]
    follows_synchronisation = engine.steps.synchronised_before and not stepped.steps
    if not follows_synchronisation and (state.phase is Phase.ARMED or gradients.unseen(stepped.indices)):
        _join_late(engine)
    if not pending:
        return
    names = some_of([gradients.table.names[index] for index in pending])
    if not state.accumulates_locally:
        raise GradPatchError(
            f"The optimizer is about to step on gradients that were never synchronised: {names}. Their backward "
            "did not go through a forward of the wrapper. Use gradpatch.backward(model, loss) for such a loss, "
            "or clear them with zero_grad(). If the replicas are meant to differ, step inside model.no_sync()."
        )
    engine.steps.excuse()
    if not engine.steps.warned_of_local_steps:
        engine.steps.warned_of_local_steps = True
        warn(
            f"The optimizer is stepping on gradients from no_sync() that were never synchronised: {names}. The "
            "replicas will differ. Run the last forward and backward before a step outside no_sync(). If this "
            "is local SGD, step inside no_sync() to silence this warning."
        )


def _join_late(engine: Engine) -> None:
    """Meet the other ranks, after a forward or with gradients but no backward. It raises if any of them had one."""
    assert engine.group is not None
    coordinator.take_part_without_backward(engine, RankFact.STEPPING)
    engine.state.joined_late()
    # Gradients can also be put in place by hand, from `autograd.grad`, or by compiled autograd.
    unseen = engine.gradients.unmarked()
    if len(set(engine.group.control.gather(Message.HAND_MADE_GRADIENTS, fingerprint(list(unseen.values()))))) > 1:
        raise GradPatchError(
            "The optimizer is about to step on gradients that differ between ranks and were never synchronised: no "
            "backward delivered them. After setting .grad by hand, call gradpatch.backward(model, None). Switch "
            "compiled autograd off."
        )
    engine.gradients.versions.record(unseen)
