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
    steps: int = 0


class StepLog:
    def __init__(self, index_of: Mapping[int, int]) -> None:
        self._index_of = index_of
        self._stakes: weakref.WeakKeyDictionary[Optimizer, Stake] = weakref.WeakKeyDictionary()
        self._rates: set[float] = set()
        self._comparable = False
        self.synchronised_before = False
        self.warned_of_local_steps = False

    def stake_of(self, optimizer: Optimizer) -> Stake:
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        stake = self._stakes.get(optimizer)
        if stake is None or stake.group_sizes != sizes:
            owned = (self._index_of.get(id(p)) for group in optimizer.param_groups for p in group["params"])
            indices = np.array([index for index in owned if index is not None], np.intp)
            stake = self._stakes[optimizer] = Stake(sizes, indices, stake.steps if stake else 0)
        return stake

    def count_step(self, optimizer: Optimizer) -> None:
        self.stake_of(optimizer).steps += 1
        rates = (group.get("lr") for group in optimizer.param_groups)
        self._rates.update(rate for rate in rates if isinstance(rate, float))  # Reading a tensor would wait for it.

    def excuse(self) -> None:
        """Until the next synchronisation this rank may rightly step more or less often than the others."""
        self._comparable = False

    def restart(self) -> None:
        for stake in self._stakes.values():
            stake.steps = 0
        self._rates.clear()
        self._comparable = self.synchronised_before = True

    @property
    def steps(self) -> int | None:
        # The most and not the sum: optimizers that wrap others report one step twice, and not on every rank.
        return max((stake.steps for stake in self._stakes.values()), default=0) if self._comparable else None

    @property
    def learning_rates(self) -> int | None:
        return hash(tuple(sorted(self._rates))) if self._rates and self._comparable else None

    @property
    def is_accumulating(self) -> bool:
        """An optimizer has stepped this model before, and not since the last synchronisation."""
        return self.steps == 0 and any(len(stake.indices) for stake in self._stakes.values())
