"""The checks on each used map that name what would let the replicas drift."""

from gradpatch.comm.used_map import ModelFact, ModelMap, RankFact, UsedMap
from gradpatch.errors import GradPatchError
from gradpatch.step.averaging import Divisor
from gradpatch.step.engine import Engine

_DROP = "A rank without a loss must call gradpatch.backward(model, None), and then step like the others."


def require_ranks_in_step(used_map: UsedMap, part: ModelMap, engine: Engine | None, size: int) -> None:
    """Raise, on every rank alike, if the used map shows something that no average would make right."""
    if engine is None or part.facts[ModelFact.GONE]:
        raise GradPatchError(
            "Some ranks have unpatched or freed a model that others still train. "
            "Call gradpatch.unpatch on every rank or on none."
        )
    if stepping := used_map.facts[RankFact.STEPPING]:
        raise GradPatchError(
            f"{stepping} of {size} ranks reached optimizer.step() without a backward through the model, with gradients "
            f"still to synchronise. Their loss was a constant or detached, or they skipped backward. {_DROP}"
        )
    if not part.steps.holds:
        raise GradPatchError(
            "The ranks have taken different numbers of optimizer steps since the last synchronisation, so their "
            f"replicas may have drifted: some rank skipped a backward or a step. {_DROP}"
        )
    if not part.learning_rates.holds:
        raise GradPatchError(
            "The ranks took their last optimizer step with different learning rates, so their replicas have drifted. "
            "Step the scheduler on every rank alike, and feed it only figures that all ranks share."
        )
    if used_map.facts[RankFact.JOINED] and part.facts[ModelFact.ACCUMULATING] and engine.divisor is Divisor.WORLD:
        raise GradPatchError(
            "Under join(), accumulating without no_sync() would shrink the earlier part of each gradient once a rank "
            "has finished. So would a backward for each of two wrappers that share a parameter. Accumulate under "
            "no_sync(), or pass divide_by_initial_world_size=False."
        )
