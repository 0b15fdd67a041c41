"""What a census can reveal that no reduction would make right. Every rank raises the same error."""

from gradpatch.errors import GradPatchError
from gradpatch.sync.census import Census, ModelCensus, ModelFact, RankFact
from gradpatch.sync.channel import Channel

_DROP = "A rank without a loss must call gradpatch.backward(model, None), and then step like the others."


def require_ranks_in_step(census: Census, model: ModelCensus, size: int, divides_by_all: bool) -> None:
    if model.facts[ModelFact.GONE]:
        raise GradPatchError(
            "Some ranks have unpatched or freed a model that others still train. "
            "Call gradpatch.unpatch on every rank or on none."
        )
    if stepping := census.facts[RankFact.STEPPING]:
        raise GradPatchError(
            f"{stepping} of {size} ranks reached optimizer.step() without a backward through the model, with gradients "
            f"still to synchronise. Their loss was a constant or detached, or they skipped backward. {_DROP}"
        )
    if not model.steps.unanimous:
        raise GradPatchError(
            "The ranks have taken different numbers of optimizer steps since the last synchronisation, so their "
            f"replicas may have drifted: some rank skipped a backward or a step. {_DROP}"
        )
    if not model.learning_rates.unanimous:
        raise GradPatchError(
            "The ranks took their last optimizer step with different learning rates, so their replicas have drifted. "
            "Step the scheduler on every rank alike, and feed it only figures that all ranks share."
        )
    if 0 < model.facts[ModelFact.HOOKED] < size:
        raise GradPatchError("Only some ranks have a DDP comm hook. Call register_comm_hook on every rank.")
    if census.facts[RankFact.JOINED] and model.facts[ModelFact.ACCUMULATING] and divides_by_all:
        raise GradPatchError(
            "Under join(), accumulating without no_sync() would shrink the earlier part of each gradient once a rank "
            "has finished. So would a backward for each of two wrappers that share a parameter. Accumulate under "
            "no_sync(), or pass divide_by_initial_world_size=False."
        )


def require_collectives_paired(channel: Channel, sent_before_collective: int | None) -> None:
    """A collective has appeared in backward while buckets were leaving. It did no harm if it had one place."""
    places = channel.gather(sent_before_collective or 0, "the other ranks to place a collective in backward")
    if len(set(places)) > 1:
        channel.failure = (
            "The model's backward has begun to use a collective on DDP's process group, and on some rank it was "
            "paired with a bucket of gradients. Restart with gradpatch.patch(model, overlap=False)."
        )
        raise GradPatchError(channel.failure)
