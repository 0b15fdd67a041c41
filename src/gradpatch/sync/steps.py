"""What the optimizers have done to one model since its last synchronisation."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch.optim import Optimizer


@dataclass
class Stake:
    """One optimizer's share of the model."""

    group_sizes: list[int]
    indices: NDArray[np.intp]
    groups: list[int]  # Those of its parameter groups that hold some of the model.
    steps: int = 0


class StepLog:
    def __init__(self, index_of: Mapping[int, int]) -> None:
        self._index_of = index_of
        self._stakes: weakref.WeakKeyDictionary[Optimizer, Stake] = weakref.WeakKeyDictionary()
        self._rates: set[float] = set()
        self._most_steps = 0
        self._comparable = False
        self.synchronised_before = False
        self.warned_of_local_steps = False

    def stake_of(self, optimizer: Optimizer) -> Stake:
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        stake = self._stakes.get(optimizer)
        if stake is None or stake.group_sizes != sizes:
            index_of = self._index_of
            owned = [[index_of[id(p)] for p in g["params"] if id(p) in index_of] for g in optimizer.param_groups]
            indices = np.array([index for group in owned for index in group], np.intp)
            groups = [number for number, group in enumerate(owned) if group]
            stake = self._stakes[optimizer] = Stake(sizes, indices, groups, stake.steps if stake else 0)
        return stake

    def count_step(self, optimizer: Optimizer) -> None:
        stake = self.stake_of(optimizer)
        stake.steps += 1
        # The most and not the sum: optimizers that wrap others report one step twice, and not on every rank.
        self._most_steps = max(self._most_steps, stake.steps)
        rates = (optimizer.param_groups[number].get("lr") for number in stake.groups)
        self._rates.update(rate for rate in rates if isinstance(rate, float))  # Reading a tensor would wait for it.

    def excuse(self) -> None:
        """Until the next synchronisation this rank may rightly step more or less often than the others."""
        self._comparable = False

    def restart(self) -> None:
        for stake in self._stakes.values():
            stake.steps = 0
        self._rates.clear()
        self._most_steps = 0
        self._comparable = self.synchronised_before = True

    @property
    def has_stepped(self) -> bool:
        return self._most_steps > 0

    @property
    def steps(self) -> int | None:
        return self._most_steps if self._comparable else None

    @property
    def learning_rates(self) -> int | None:
        return hash(tuple(sorted(self._rates))) if self._rates and self._comparable else None

    @property
    def is_accumulating(self) -> bool:
        """An optimizer has stepped this model before, and not since the last synchronisation."""
        return self.steps == 0 and any(len(stake.indices) for stake in self._stakes.values())
