"""The sharded models of one group through one synchronisation.

FSDP reduces each unit as backward leaves it. Every rank then sends all of its trainable parameters, with zeros for what
it lacks. The used map at the end says which of the results to keep, and how to scale them.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from gradpatch._torch.fsdp_units import ShardedParameter
from gradpatch._torch.tensors import scale_all
from gradpatch.comm.used_map import ModelFact, ModelMap, RankFact, UsedMap
from gradpatch.engines.fsdp.turns import Need, turns_of
from gradpatch.grads.local import Mask
from gradpatch.step.averaging import Divisor
from gradpatch.step.engine import Engine, Scales
from gradpatch.step.groups import GroupState
from gradpatch.step.weighing import Weighing

if TYPE_CHECKING:
    from gradpatch.engines.fsdp.engine import FSDPEngine


class FSDPReduction:
    """The `Reduction` of the engine protocol, which says when each method is called."""

    serves_peers = True

    def __init__(self, group: GroupState, weighings: dict[Engine, Weighing], hold: bool) -> None:
        self._engines, self._weighings = cast("list[FSDPEngine]", group.engines), weighings
        self._control, self._turns = group.control, turns_of(group)
        self._reduced: dict[FSDPEngine, set[int]] = {engine: set() for engine in self._engines}
        self._results: dict[Engine, tuple[Mask, Scales, Scales | None]] = {}
        self._wanted: list[Engine] = []  # By any rank.
        self._has_ended = self._any_late = False
        self._turns.synchronising = self
        for engine in self._engines:
            engine.get_ready()

    @property
    def has_sent(self) -> bool:
        return any(self._reduced.values())

    def follow_backward(self, wanted: Collection[Engine], node: Any) -> None:
        """Do nothing, since the units ask for their reductions themselves."""

    def stop_following(self) -> None:
        self._turns.synchronising = None

    def weight_of(self, engine: "FSDPEngine") -> float:
        return self._weighings[engine].own_total()

    @torch.no_grad()
    def reduce(self, engine: "FSDPEngine", unit: int, weight: float, *, is_own: bool) -> None:
        """Send whatever this rank has for the unit by now. If more comes, that gets a reduction of its own."""
        weighing, forms, indices = self._weighings[engine], engine.model.parameters, engine.to_reduce(unit)
        if weight and not engine.model.units[unit].reduces_fully:
            raise self._control.fail(
                "Batch weights cannot serve set_requires_all_reduce(False). Use set_requires_gradient_sync(False)."
            )
        local = {index: g for index in engine.indices_of[unit] if (g := forms[index].take_local_gradient()) is not None}
        local = {index: local[index] for index in indices if index in local}
        engine.given[list(local)] = True
        if weight:
            weighing.know_total(weight)
            if (factors := weighing.factors()) is not None:
                scale_all(list(local.values()), factors[list(local)].tolist())
        engine.gradients.before_reducing(indices, set_aside=bool(weight) or engine.divisor is Divisor.CONTRIBUTORS)
        _put_with_zeros({index: forms[index] for index in indices}, local)
        del local  # FSDP frees them once they are copied.
        self._reduced[engine].add(unit)
        with self._control.waiting_for("the other ranks' gradients of a sharded unit"):
            engine.model.units[unit].reduce(ends_backward=is_own)

    def describe(self, wanted: Collection[Engine], used_map: UsedMap, parts: Mapping[Engine, ModelMap]) -> None:
        if not self._has_ended:
            self._has_ended, self._turns.synchronising = True, self
            try:
                self._turns.end_backward(Need.END_OF_BACKWARD, self._reduce_the_rest)
            finally:
                self._turns.synchronising = None
        for engine in self._engines:
            if (part := parts.get(engine)) is not None:
                carried = self._weighings[engine].carried
                part.used[:] = engine.completed() if carried is None else engine.completed() | carried
                part.trainable[:] = [parameter.requires_grad for parameter in engine.gradients.parameters]
                part.facts[ModelFact.OWED] = bool(self._reduced[engine])

    def check(self, used_map: UsedMap, due: Mapping[Engine, ModelMap]) -> None:
        self._any_late = bool(used_map.facts[RankFact.STEPPING])
        self._wanted = [engine for engine, part in due.items() if part.facts[ModelFact.WANTED]]

    def average(self, engine: Engine, part: ModelMap, chosen: Mask, scales: Scales) -> None:
        self._results[engine] = chosen, scales, self._weighings[engine].scales_of_earlier_result(part, scales)

    def finish(self) -> None:
        for engine, units in self._reduced.items():
            count = len(engine.given)
            used, scales, carried = self._results.get(engine, (np.zeros(count, bool), np.ones(count), None))
            for unit in units:
                engine.model.units[unit].wait_for_reduction()
            if units or engine in self._wanted:  # This rank may have missed it, or served it after FSDP's own end.
                engine.reshard()
            engine.gradients.settle(used, scales, carried)
            engine.reductions_ended(watch_edits=self._any_late)

    def _reduce_the_rest(self) -> None:
        """Ask for what backward has not: gradients that came after it had left their unit, or from earlier passes."""
        for engine in reversed(self._engines):
            for number, unit in reversed(list(enumerate(engine.model.units))):
                if engine.is_due(number) or (unit.reduces and unit.reduces_fully and unit.awaits_all_reduce):
                    self._turns.take(Need.REDUCTION, engine, number)


def _put_with_zeros(forms: dict[int, ShardedParameter], local: dict[int, Tensor]) -> None:
    """Give each parameter its gradient back, or zeros. Those are only read, so they can all be the same memory."""
    present = {gradient.dtype for gradient in local.values()}
    longest = max((form.whole.numel() for index, form in forms.items() if index not in local), default=0)
    zeros: dict[torch.dtype, Tensor] = {}
    for index, form in forms.items():
        whole, dtype = form.whole, form.dtype_to_reduce(present)
        if index in local:
            form.put_local_gradient(local[index].to(dtype))
            continue
        if dtype not in zeros:
            zeros[dtype] = torch.zeros(longest, dtype=dtype, device=whole.device)
        form.put_local_gradient(zeros[dtype][: whole.numel()].view(whole.shape))
