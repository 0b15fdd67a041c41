"""The DDP models of one group through one synchronisation."""

import itertools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

from gradpatch.comm.messages import Message
from gradpatch.comm.used_map import ModelFact, ModelMap, RankFact, UsedMap
from gradpatch.engines.ddp.overlap import EarlyBuckets
from gradpatch.engines.ddp.reducer_pass import ReducerPass
from gradpatch.errors import GradPatchError
from gradpatch.grads.aliases import separate
from gradpatch.grads.local import Mask
from gradpatch.step.engine import Engine, Scales
from gradpatch.step.groups import GroupState, distributed_engines
from gradpatch.step.weighing import Weighing

if TYPE_CHECKING:
    from gradpatch.engines.ddp.engine import DDPEngine


class DDPReduction:
    """The `Reduction` of the engine protocol, which says when each method is called."""

    serves_peers = False

    def __init__(self, group: GroupState, weighings: dict[Engine, Weighing], hold: bool) -> None:
        self._control, self._engines = group.control, cast("list[DDPEngine]", group.engines)
        self._passes: dict[Engine, ReducerPass] = {
            e: ReducerPass(e.reducer, e.divisor, weighings[e]) for e in self._engines
        }
        self._early = EarlyBuckets(group, self._passes, hold)
        self._graph: list[Any] = []
        self._parts: Mapping[Engine, ModelMap] = {}
        self._separated = False

    @property
    def has_sent(self) -> bool:
        return self._early.has_sent

    def follow_backward(self, wanted: Collection[Engine], node: Any) -> None:
        self._graph.append(node)
        if not self._early.started:
            self._early.start_in_backward(wanted)

    def stop_following(self) -> None:
        self._early.stop_following()

    def describe(self, wanted: Collection[Engine], used_map: UsedMap, parts: Mapping[Engine, ModelMap]) -> None:
        self._early.send_the_rest(wanted)
        self._parts = parts
        after_backward, joined = not any(used_map.facts), used_map.facts[RankFact.JOINED]
        used_map.facts[RankFact.SAW_COLLECTIVE] = self._early.saw_collective
        for engine in self._engines:
            if (part := parts.get(engine)) is not None:
                self._passes[engine].describe(part, after_backward)
                part.facts[ModelFact.ANCHORED] = engine.has_sync_batch_norm or self._early.passed_anchor
                part.facts[ModelFact.HOOKED] = (hook := engine.reducer.hook) is not None
                part.facts[ModelFact.LOCAL_SGD] = hook is not None and hook.keeps_gradients_local
                part.facts[ModelFact.SKIPS_BROADCAST] = not (engine.broadcasts_buffers or joined)
                part.facts[ModelFact.RESIZED_BUFFER] = engine.buffers.resized_here(engine.wrapper())
        if not self._control.is_separate:
            self._wait_for_comm_hooks()

    def check(self, used_map: UsedMap, due: Mapping[Engine, ModelMap]) -> None:
        for engine in self._engines:
            engine.buffers.resized_anywhere |= engine in self._parts and bool(
                self._parts[engine].facts[ModelFact.RESIZED_BUFFER]
            )
        if used_map.facts[RankFact.SAW_COLLECTIVE] and self._early.sent:
            self._require_collective_in_one_place()
        for engine in self._engines:
            if (part := due.get(engine)) is not None and not part.facts[ModelFact.GONE]:
                if 0 < part.facts[ModelFact.HOOKED] < self._control.size:
                    raise GradPatchError("Only some ranks have a DDP comm hook. Call register_comm_hook on every rank.")
                # A rank that dropped its batch has not run the others' forwards.
                engine.broadcasts_buffers = not part.facts[ModelFact.SKIPS_BROADCAST]
                while engine.reducer.futures:
                    engine.reducer.futures.pop().wait()

    def average(self, engine: Engine, part: ModelMap, chosen: Mask, scales: Scales) -> None:
        self._wait_for_comm_hooks()
        self._passes[engine].average(part, chosen, scales, self._before_writing)

    def finish(self) -> None:
        for reducer_pass in self._passes.values():
            reducer_pass.finish()

    def _wait_for_comm_hooks(self) -> None:
        """Wait before any further collective on DDP's group, since a hook may still be starting some."""
        for reducer_pass in self._passes.values():
            if reducer_pass.reducer.hook_keeps_state:
                reducer_pass.wait()

    def _before_writing(self) -> None:
        """Separate aliased gradients: once, and across all models, since one's gradient may lie in another's."""
        if not self._separated:
            self._separated = True
            tensors = (
                self._passes[e].own_tensors() if e in self._passes else e.gradients.parameters
                for e in distributed_engines()
            )
            separate(list(itertools.chain.from_iterable(tensors)), self._graph)

    def _require_collective_in_one_place(self) -> None:
        """Raise if a collective of the model's own has come between different buckets on different ranks."""
        if len(set(self._control.gather(Message.BACKWARD_COLLECTIVE, self._early.sent_before_collective or 0))) > 1:
            raise self._control.fail(
                "The model's backward has begun to use a collective on DDP's process group, and on some rank it was "
                "paired with a bucket of gradients. Restart with gradpatch.patch(model, overlap=False)."
            )
