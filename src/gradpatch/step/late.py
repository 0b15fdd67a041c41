"""A step with no synchronisation before it. The rank joins one late, and the values show what kind of loop this is.

If other ranks are in backward, this one skipped its own, and takes their gradients. If all ranks are late and their
gradients are equal, they averaged by hand. Otherwise the step would part the replicas.
"""

from collections.abc import Sequence

import numpy as np
from torch.optim import Optimizer

from gradpatch.comm.comparison import differing
from gradpatch.comm.messages import Message, Words
from gradpatch.comm.used_map import RankFact
from gradpatch.errors import GradPatchError, some_of, warn
from gradpatch.grads.checksums import ABSENT, Checksums
from gradpatch.grads.values import nonzero_norms
from gradpatch.step import coordinator, handover
from gradpatch.step.agreement import OWN_GRADIENTS
from gradpatch.step.engine import Engine
from gradpatch.step.groups import GroupState
from gradpatch.step.state import Phase
from gradpatch.step.suspicions import BYPASS_CURE, NO_SYNC_CURE

# Where unequal gradients came from, with the most telling source first.
_SOURCES = {
    "bypass": f"Their backward did not go through a forward of the wrapper. {BYPASS_CURE}",
    "skipped": f"The ranks {OWN_GRADIENTS}",
    "hand": (
        "No backward delivered them. After setting .grad by hand, call gradpatch.backward(model, None). Switch "
        "compiled autograd off."
    ),
    "no_sync": f"They come from no_sync(), so the replicas will differ. {NO_SYNC_CURE}",
}


def is_late(optimizer: Optimizer, group: GroupState, engines: Sequence[Engine]) -> bool:
    """Whether this step must meet the other ranks. One after a synchronisation must not: theirs may differ."""
    if any(engine.steps.is_first_since_sync(optimizer) and engine.gradients.holds_any() for engine in engines):
        return False
    armed = any(e.state.armed for e in engines) and any(e.state.phase is Phase.ARMED for e in group.engines)
    backward_was_due = armed or any(engine.options.sync_on == "backward" for engine in engines)
    if all(one.get("lr") == 0 for one in optimizer.param_groups):
        # torch fills an optimizer's state by such a step on zeros of its own, perhaps on one rank.
        return backward_was_due and not any(engine.gradients.replaced() for engine in engines)
    return backward_was_due or any(_has_gradients_to_compare(optimizer, engine) for engine in engines)


def _has_gradients_to_compare(optimizer: Optimizer, engine: Engine) -> bool:
    """Whether any is not zero, of those that are stepped or new. A rank's shard may have none of the new ones."""
    gradients, stepped = engine.gradients, engine.steps.parameters_of(optimizer).indices.tolist()
    return bool(nonzero_norms(gradients.held({*stepped, *gradients.pending(), *gradients.replaced()})))


def take_part(group: GroupState, fact: RankFact, engines: Sequence[Engine], optimizer: Optimizer | None = None) -> None:
    """Meet the other ranks with no backward: from the optimizer's step of these engines, or from `join()`."""
    sources = {_source_of_gradients(engine) for engine in engines}
    if coordinator.take_part_without_backward(group, fact, engines).any_had_backward:
        handover.settle(group, handover.Arrival.LATE)
        return
    for engine in engines:
        engine.state.joined_late()
    stepped = {e: e.steps.parameters_of(optimizer).indices.tolist() for e in engines if optimizer is not None}
    differ = differing(group.control, np.concatenate([_checksums(s.size, s.engine, stepped) for s in group.slots]))
    if differ.any():
        _name_unequal_gradients(group, np.flatnonzero(differ).tolist(), sources)
    for engine, indices in stepped.items():
        engine.steps.restart(comparable=False)
        if differ.any():  # That was only a warning. In local SGD, each rank steps as often as it likes.
            engine.steps.allow_local_sgd()
        else:
            engine.gradients.mark_synchronised(indices)


def _source_of_gradients(engine: Engine) -> str:
    if not engine.gradients.pending():
        return "hand"
    if not engine.state.accumulates_locally:
        return "bypass"
    return "skipped" if engine.state.armed else "no_sync"


def _checksums(size: int, engine: Engine | None, stepped: dict[Engine, list[int]]) -> Words:
    """The checksums of the gradients that this rank steps on. Zeros and None are alike in it."""
    checksums = np.full(size, ABSENT, np.int64)
    if engine in stepped:
        checksums[stepped[engine]] = 0
        held = engine.gradients.held(stepped[engine])
        given = list(nonzero_norms(held))
        checksums[given] = Checksums([held[index] for index in given]).read()
    return checksums


def _name_unequal_gradients(group: GroupState, places: list[int], sources: set[str]) -> None:
    names = [name for s in group.slots for name in (s.engine.gradients.table.names if s.engine else [""] * s.size)]
    everyones = {source for theirs in group.control.gather(Message.CHECKSUMS, list(sources)) for source in theirs}
    # A rank without gradients of its own beside one that used no_sync() is no case of hand-made ones.
    source = next(source for source in _SOURCES if source in everyones - ({"hand"} if len(everyones) > 1 else set()))
    message = (
        "The optimizer is about to step on gradients that differ between ranks and were never synchronised: "
        f"{some_of([names[place] for place in places])}. {_SOURCES[source]}"
    )
    if source != "no_sync":
        raise GradPatchError(message)
    warn(message)
