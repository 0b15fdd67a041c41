"""Tells whether the gradients that a pass left are still there. `zero_grad()` calls no hook."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from gradpatch.grads.values import nonzero, norms
from gradpatch.grads.versions import GradientVersions


class Remains:
    """Some gradients, as they were at the end of a pass. Making it waits for no device."""

    def __init__(self, gradients: Mapping[int, Tensor]) -> None:
        self._indices = list(gradients)
        self._versions = GradientVersions()
        self._versions.record(gradients)
        # The last parameter is small as a rule, and its values settle the question without a look at the others.
        self._witness = norms({index: gradients[index] for index in self._indices[-1:]})

    def were_cleared(self, parameters: Sequence[Tensor]) -> bool | None:
        """None if nothing shows it, since there were only zeros, if anything. It may wait for the device."""
        if nonzero(self._still_held(parameters, self._indices[-1:])):
            return False
        held = self._still_held(parameters, self._indices)
        if nonzero(held):
            return False
        changed = len(held) < len(self._indices) or not all(self._versions.is_unchanged(*one) for one in held.items())
        return True if changed or nonzero(self._witness) else None

    def _still_held(self, parameters: Sequence[Tensor], indices: list[int]) -> dict[int, Tensor]:
        """Those that have a gradient. It may be a new tensor, if the user has transformed or restored the old one."""
        return {index: gradient for index in indices if (gradient := parameters[index].grad) is not None}
