"""A sharded model's gradients: whole and local until their unit is reduced, and from then on a shard in `.grad`."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from gradpatch._torch.fsdp import ShardedModel, shard_of
from gradpatch._torch.tensors import scale_all
from gradpatch.grads.accumulation import LocalPasses
from gradpatch.grads.local import LocalGradients, Mask
from gradpatch.grads.table import ParameterTable
from gradpatch.step.engine import Scales


class _UnseenPasses(LocalPasses):
    """`zero_grad()` cannot reach the local gradients of a sharded model, so there is nothing to watch."""

    def pass_ended(self, gradients: Mapping[int, Tensor]) -> None:
        """Note nothing."""


class ShardedGradients(LocalGradients):
    """Its `parameters` are the shards, unit by unit. The hooks are on the whole ones, from the first `refresh` on."""

    def __init__(self, module: nn.Module, model: ShardedModel, on_task: Callable[[], None]) -> None:
        self._forms, self._units = model.parameters, model.units
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        named = [(names.get(id(form.sharded)) or names[id(form.whole)], form.sharded) for form in self._forms]
        self._wholes: list[Tensor] = [torch.empty(0, dtype=torch.bool, device="meta")] * len(named)
        super().__init__(ParameterTable(module, named=named), hold_nodes=True, on_task=on_task, hooked=self._wholes)
        self.local_passes = _UnseenPasses(self.parameters, self.arrivals, self.versions)
        self.is_hooked = False
        self._earlier: dict[int, Tensor | None] = {}  # For each that is being reduced: `.grad` before that began.

    def refresh(self) -> None:
        """Follow FSDP to new shards, as `to_empty` and `load_state_dict(assign=True)` make them."""
        self.table.replace([form.sharded for form in self._forms])
        if not self.is_hooked:
            self._wholes[:], self.is_hooked = [form.whole for form in self._forms], True
            self.arrivals.attach()

    def held(self, indices: Iterable[int]) -> dict[int, Tensor]:
        return {index: gradient for index in indices if (gradient := self._forms[index].local_gradient) is not None}

    def remaining(self, indices: Iterable[int]) -> dict[int, Tensor]:
        local = self.held(indices := list(indices))
        gradients = ((index, local.get(index, self.parameters[index].grad)) for index in indices)
        return {index: shard_of(gradient) for index, gradient in gradients if gradient is not None}

    def holds_any(self) -> bool:
        return super().holds_any() or any(form.local_gradient is not None for form in self._forms)

    def replaced(self) -> list[int]:
        return []

    def were_edited(self, stepped: Collection[int]) -> bool:
        return False

    def own_part(self, index: int) -> Tensor:
        return shard_of(self.parameters[index])

    def swap(self, gradients: Iterable[Tensor | None] | None) -> list[Tensor | None]:
        self._earlier.clear()
        for unit in self._units:
            unit.drop_partial_reduction()
        for form in self._forms:
            form.put_local_gradient(None)
        return super().swap(gradients)

    def before_reducing(self, indices: Iterable[int], set_aside: bool) -> None:
        """Note what `.grad` holds. If the new part is to be scaled, the earlier one must be `set_aside` until then."""
        for index in indices:
            if index not in self._earlier and ((earlier := self.parameters[index].grad) is None or set_aside):
                self._earlier[index], self.parameters[index].grad = earlier, None
            self._earlier.setdefault(index, self.parameters[index].grad)

    @torch.no_grad()
    def settle(self, used: Mask, scales: Scales, carried: Scales | None) -> None:
        """Scale the new gradients, and by `carried` the earlier ones. What no rank used keeps what it had."""
        earlier_of, self._earlier = self._earlier, {}
        new = {
            i: self.parameters[i].grad for i, earlier in earlier_of.items() if self.parameters[i].grad is not earlier
        }
        new_shards = {
            index: shard_of(gradient) for index, gradient in new.items() if used[index] and gradient is not None
        }
        _scale(new_shards, scales)
        for index in new:
            if earlier_of[index] is not None or index not in new_shards:
                self.parameters[index].grad = earlier_of[index]
        if carried is not None:
            old = (i for i in np.flatnonzero(carried != 1).tolist() if i not in new or earlier_of[i] is not None)
            _scale({i: shard_of(gradient) for i in old if (gradient := self.parameters[i].grad) is not None}, carried)
        for index, shard in new_shards.items():
            if (earlier := earlier_of[index]) is not None:
                shard_of(earlier).add_(shard)


def _scale(shards: dict[int, Tensor], factors: Scales) -> None:
    chosen = [index for index in shards if factors[index] != 1]
    scale_all([shards[index] for index in chosen], factors[chosen].tolist())
