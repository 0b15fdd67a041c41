"""The arithmetic of batch weights: what `.grad` stands for, over the passes since it was last cleared.

With K passes of weights n and gradients g, the result is K * sum(n * g) / sum(n), where the sums run over all ranks.
Multiplying by n would overflow fp16. So `.grad` holds this rank's part of sum(n * g), divided by a unit. A pass makes
its own weight the unit, and its gradient can then be added as it comes.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gradpatch.grads.local import Mask

Numbers = NDArray[np.float64]


class Window:
    """One rank's account of the passes through one model since its gradients were cleared."""

    def __init__(self, parameters: int) -> None:
        self.passes = self.syncs = 0
        self.weighted = self.unweighted = False  # It has a pass of that kind. A dropped batch is of neither.
        self.total = 0.0
        self.reached: Numbers = np.zeros(parameters)  # For each parameter, the weights of the passes that reached it.
        self.units: Numbers = np.zeros(parameters)
        self.carried: Mask = np.zeros(parameters, bool)  # The gradients that hold an earlier synchronisation's result.
        self.result_units: Numbers = np.zeros(parameters)  # The units in which that result was left.
        self.share = 0.0  # How much of that result this rank answers for.
        self.is_whole = False  # Its figures are still those of all ranks together.

    @property
    def is_open(self) -> bool:
        return bool(self.passes or self.syncs or self.unweighted)

    def divide_among(self, count_ranks: Callable[[], int]) -> None:
        """Make an earlier result this rank's part of it. All ranks hold that result, and each will send it again."""
        if self.is_whole:
            ranks = count_ranks()  # Under join(), that may wait for the device.
            self.total, self.reached, self.units = self.total / ranks, self.reached / ranks, self.units / ranks
            self.share, self.is_whole = 1 / ranks, False

    def change_unit(self, weight: float, headroom: float) -> tuple[float, Numbers]:
        """Get ready for a pass. Return the factor for its gradients, and for each parameter that for its `.grad`.

        The first is 1, unless the second would then exceed `headroom` times the size of a mean.
        """
        unit = max(weight, self.total / max(self.passes, 1) / headroom)
        factors = np.where(self.units > 0, self.units / unit, 1)
        self.units = np.full_like(self.units, unit)
        return weight / unit, factors

    def add_pass(self, weight: float) -> None:
        self.passes, self.total = self.passes + 1, self.total + weight

    def take_result(self, total: float, reached: Numbers) -> None:
        """Note that `.grad` now is K * sum(n * g) / `reached` on every rank."""
        self.total, self.reached, self.units = total, reached, reached / max(self.passes, 1)
        self.result_units, self.carried, self.share, self.is_whole = self.units, reached > 0, 0.0, True
        self.syncs += 1
