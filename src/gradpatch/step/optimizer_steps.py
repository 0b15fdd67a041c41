"""What the optimizers have done to one model since its last synchronisation."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch.optim import Optimizer


@dataclass
class OptimizerParameters:
    """One optimizer's share of the model."""

    group_sizes: list[int]
    indices: NDArray[np.intp]
    groups: list[int]  # Those of its parameter groups that hold some of the model.
    steps: int = 0


class OptimizerSteps:
    """The steps and learning rates that this rank enters in the next used map, where they must equal the others'."""

    def __init__(self, index_of: Mapping[int, int]) -> None:
        self._index_of = index_of
        self._by_optimizer: weakref.WeakKeyDictionary[Optimizer, OptimizerParameters] = weakref.WeakKeyDictionary()
        self._rates: set[float] = set()
        self._most_steps = 0
        self._comparable = False
        self.synchronised_before = False
        self.warned_of_local_steps = False

    def parameters_of(self, optimizer: Optimizer) -> OptimizerParameters:
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        held = self._by_optimizer.get(optimizer)
        if held is None or held.group_sizes != sizes:
            index_of = self._index_of
            owned = [[index_of[id(p)] for p in g["params"] if id(p) in index_of] for g in optimizer.param_groups]
            indices = np.array([index for group in owned for index in group], np.intp)
            groups = [number for number, group in enumerate(owned) if group]
            held = self._by_optimizer[optimizer] = OptimizerParameters(
                sizes, indices, groups, held.steps if held else 0
            )
        return held

    def count_step(self, optimizer: Optimizer) -> OptimizerParameters:
        held = self.parameters_of(optimizer)
        held.steps += 1
        # The most and not the sum: optimizers that wrap others report one step twice, and not on every rank.
        self._most_steps = max(self._most_steps, held.steps)
        rates = (optimizer.param_groups[number].get("lr") for number in held.groups)
        self._rates.update(rate for rate in rates if isinstance(rate, float))  # Reading a tensor would wait for it.
        return held

    def stepped_parameters(self) -> set[int]:
        return {index for held in self._by_optimizer.values() if held.steps for index in held.indices.tolist()}

    def excuse(self) -> None:
        """Allow this rank to step more or less often than the others, until the next synchronisation."""
        self._comparable = False

    def restart(self, comparable: bool) -> None:
        for held in self._by_optimizer.values():
            held.steps = 0
        self._rates.clear()
        self._most_steps = 0
        self._comparable, self.synchronised_before = comparable, True

    @property
    def steps(self) -> int | None:
        return self._most_steps if self._comparable else None

    @property
    def learning_rates(self) -> int | None:
        return hash(tuple(sorted(self._rates))) if self._rates and self._comparable else None

    @property
    def is_accumulating(self) -> bool:
        """Whether an optimizer has stepped this model before, and not since the last synchronisation."""
        return self.steps == 0 and any(len(held.indices) for held in self._by_optimizer.values())
