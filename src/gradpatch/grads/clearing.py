"""Tells whether the gradients that a pass left are still there. `zero_grad()` calls no hook."""

from collections.abc import Callable, Mapping

from torch import Tensor

from gradpatch.grads.values import nonzero, norms
from gradpatch.grads.versions import GradientVersions

_CANDIDATES = 4


class Remains:
    """Some gradients, as they were at the end of a pass. Making it waits for no device."""

    def __init__(self, gradients: Mapping[int, Tensor]) -> None:
        self._indices = list(gradients)
        # One small gradient stands for all, and as a rule settles the question without a look at the others.
        self._witness = sorted(self._indices[-_CANDIDATES:], key=lambda index: gradients[index].numel())[:1]
        self._versions = GradientVersions()
        self._versions.record(witness := {index: gradients[index] for index in self._witness})
        self._norms = norms(witness)

    def were_cleared(self, remaining: Callable[[list[int]], dict[int, Tensor]]) -> bool | None:
        """None if nothing shows it, since there were only zeros, if anything. It may wait for the device."""
        if nonzero(witness := remaining(self._witness)) or nonzero(remaining(self._indices)):
            return False
        unchanged = all(self._versions.is_unchanged(index, witness.get(index)) for index in self._witness)
        return None if unchanged and not nonzero(self._norms) else True
