"""`patch`, `unpatch`, `backward` and `report`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from gradpatch import _torch, refusals, registry
from gradpatch.coverage.report import Report
from gradpatch.errors import GradPatchError
from gradpatch.options import Average, OnMissing, Options
from gradpatch.sync import coordinator
from gradpatch.sync.census import RankFact
from gradpatch.sync.replica import Replica, replica_of
from gradpatch.sync.skipping import make_up_for_forwards

Model = TypeVar("Model", bound=nn.Module)
Value = TypeVar("Value")


class _Default:
    """Stands for an option that a call leaves out, so that patching again keeps the earlier choice."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return repr(self._value)


def _default(value: Value) -> Value:
    return cast(Value, _Default(value))


def patch(
    model: Model,
    *,
    average: Average = _default(Options.average),
    overlap: bool = _default(Options.overlap),
    on_missing: OnMissing = _default(Options.on_missing),
    patience: int = _default(Options.patience),
    expect_missing: Iterable[str] = _default(Options.expect_missing),
) -> Model:
    """Make DDP give the gradients that one process would compute, whichever of them are missing on whichever rank.

    Call it on every rank, as you do DDP's constructor. Patching again changes only the options that it names.

    Args:
        model: a DDP model, anything that wraps one, or a plain module that is wrapped later or never.
        average: "world" divides a parameter's summed gradient by the number of ranks, which gives the gradient of
            the mean loss. "contributors" divides it by the number of ranks that gave one.
        overlap: whether buckets may leave while backward runs. Pass False if your backward starts to use
            collectives of its own after the first step.
        on_missing: what to do about a parameter that no rank gives a gradient: "warn", "raise" or "ignore".
        patience: how many synchronisations in a row it must go without one first.
        expect_missing: globs of parameter names that may go without.

    Returns:
        The same object.
    """
    given = {
        "average": average,
        "overlap": overlap,
        "on_missing": on_missing,
        "patience": patience,
        "expect_missing": expect_missing,
    }
    changes = {name: value for name, value in given.items() if not isinstance(value, _Default)}
    checked = Options().updated(**changes)
    registry.apply(refusals.require_supported_model(model), {name: getattr(checked, name) for name in changes})
    return model


def unpatch(model: Model) -> Model:
    """Give stock DDP back, with its own options and comm hook. Call it on every rank. Returns the same object."""
    registry.remove(refusals.require_module(model))
    return model


@_torch.never_compiled
def backward(model_or_models: nn.Module | Iterable[nn.Module], loss: Any, **backward_kwargs: Any) -> bool:
    """Run `loss.backward()` and synchronise these models, also on a rank that has no loss.

    `loss` may be None or a constant, with or without a forward, or may have been computed past the DDP wrapper.
    After an exception in backward, call this with None: every rank then drops that step's gradients.
    List several models in the order of their forwards.

    Returns:
        Whether any rank gave these models a gradient; inside `no_sync()`, whether this rank has.
    """
    if not (loss is None or isinstance(loss, (Tensor, int, float))):
        raise GradPatchError(f"gradpatch.backward takes a loss tensor, a number or None, not {type(loss).__name__}.")
    models = _as_models(model_or_models)
    replicas = list(dict.fromkeys(replica for model in models for replica in _replicas_of(model)))
    solos = [patch.solo for model in models for patch in _patches_of(model) if patch.solo is not None]
    if (interrupted := coordinator.active()) is not None:
        if not interrupted.interrupted:
            raise GradPatchError("gradpatch.backward was called inside another backward. Call it once, from outside.")
        for replica in replicas:
            interrupted.include(replica, wanted=replica.armed or not replica.in_no_sync)
        interrupted.finish(RankFact.FAILED)
        return False

    root = loss if isinstance(loss, Tensor) and loss.requires_grad else None
    make_up_for_forwards(replicas, has_loss=root is not None)
    for solo in solos:
        solo.refresh()
    backwards_before = [solo.backwards for solo in solos]
    synchronised = [replica for replica in replicas if replica.armed or not replica.in_no_sync]
    synchronisation = coordinator.begin(synchronised) if synchronised else None
    if root is not None:
        root.backward(**backward_kwargs)
    contributed = synchronisation.finish() if synchronisation else set()
    for replica in replicas:
        replica.forwarded = False
    return (
        any(
            replica in contributed if replica in synchronised else replica.model.watcher.pending()
            for replica in replicas
        )
        or [solo.backwards for solo in solos] != backwards_before
    )


def report(model: nn.Module, *, gather: bool = False) -> Report:
    """Gradient coverage so far. With `gather=True`, which every rank must then pass, it has every rank's counts."""
    reports = []
    for patch in _patches_of(refusals.require_module(model)):
        replica = patch.replica() if gather else None
        what = "the other ranks to call gradpatch.report(model, gather=True)"
        reports.append(patch.monitor.report(partial(replica.roster.channel.gather, what=what) if replica else None))
    return reports[0] if len(reports) == 1 else Report.combine({f"model{i}": one for i, one in enumerate(reports)})


def _as_models(models: object) -> list[nn.Module]:
    if isinstance(models, Mapping):
        models = models.values()
    listed = list(models) if isinstance(models, Iterable) and not isinstance(models, (nn.Module, Tensor)) else [models]
    if not listed:
        raise GradPatchError("gradpatch.backward needs at least one model, as in gradpatch.backward(model, loss).")
    return list(map(refusals.require_module, listed))


def _patches_of(model: nn.Module) -> list[registry.Patch]:
    if patches := registry.patches_in(model):
        return patches
    raise _not_patched(model)


def _replicas_of(model: nn.Module) -> list[Replica]:
    if not (wrappers := registry.wrappers_in(model)):
        return [replica for patch in _patches_of(model) if (replica := patch.replica()) and replica.wrapper()]
    replicas = []
    for wrapper in wrappers:
        if (replica := replica_of(wrapper)) is None:
            raise _not_patched(wrapper)
        replica.serve(wrapper)
        replicas.append(replica)
    return replicas


def _not_patched(model: nn.Module) -> GradPatchError:
    return GradPatchError(f"This {type(model).__name__} is not patched. Call gradpatch.patch(model) first.")
