"""Tells GradScaler's search for a loss scale from gradients that no scale makes finite."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.amp import GradScaler

from gradpatch._torch.optim import loss_scale
from gradpatch.instances import instances_of


class LossScales:
    """The process's GradScalers, which are looked for when the first inf or NaN turns up."""

    def __init__(self, module: Callable[[], object]) -> None:
        self._module = module
        self._scalers: weakref.WeakSet[GradScaler] | None = None
        self._last: tuple[float, int] | None = None

    def current(self) -> list[Tensor]:
        return [scale for scaler in self._scalers or () if (scale := loss_scale(scaler)) is not None]

    def explain_overflow(self, scales: list[float], steps: int) -> bool:
        """Whether inf and NaN may come from too high a scale. Pass what `current` and the count of steps were then."""
        if self._scalers is None:
            self._scalers = weakref.WeakSet(instances_of(GradScaler, older=self._module()))
        if not scales:  # They were not known then.
            return bool(self.current())
        last, self._last = self._last, (min(scales), steps)
        stepped_regardless = last is not None and last[0] == min(scales) and last[1] < steps
        return min(scales) > 1 and not stepped_regardless
