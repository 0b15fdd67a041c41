"""What becomes of gradients that lie in `.grad` from one pass to the next. The user may clear or edit them unseen.

Each question is answered from norms that were taken earlier. Taking them waits for no device; only reading them does.
"""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from gradpatch.grads.arrivals import CLEARED, Arrivals
from gradpatch.grads.transfer import Transfer
from gradpatch.grads.values import nonzero, norms, norms_in_bulk, read
from gradpatch.grads.versions import GradientVersions


class LocalPasses:
    """Finds the gradients of local passes that were cleared in place, for which their rank must no longer count.

    A pass may also give zeros, and those do count. So a zero is cleared if it was not zero, or has a new version.
    """

    def __init__(self, parameters: Sequence[Tensor], arrivals: Arrivals, synchronised: GradientVersions) -> None:
        self._parameters, self._arrivals, self._synchronised = parameters, arrivals, synchronised
        self._left = GradientVersions()
        self._norms: dict[int, Tensor] = {}

    def pass_ended(self, gradients: Mapping[int, Tensor]) -> None:
        changed = {i: g for i, g in gradients.items() if i not in self._norms or not self._left.is_unchanged(i, g)}
        self._left.record(changed)
        self._norms.update(norms(changed))

    def review_changed(self) -> None:
        """Look at the gradients that have new versions. Call it before a backward gives new ones to any more."""
        if not self._norms:
            return
        changed = {i: g for i, g in self._held().items() if not self._left.is_unchanged(i, g)}
        for index in changed:
            del self._norms[index]
        # An earlier result that was put aside and restored has nothing of the local pass in it.
        self._arrivals.clear([i for i, g in changed.items() if self._synchronised.is_unchanged(i, g)])
        self._mark_zeros(changed)

    def review_unchanged(self) -> None:
        """Look at the rest, once backward has ended. Zeroing through `.data`, or in bulk on CUDA, bumps no version."""
        if not self._norms:
            return
        unchanged = {i: g for i, g in self._held().items() if self._left.is_unchanged(i, g)}
        earlier = read({index: self._norms[index] for index in unchanged})
        self._mark_zeros({index: gradient for index, gradient in unchanged.items() if earlier[index] != 0})

    def forget(self, indices: Sequence[int] | None) -> None:
        for index in list(self._norms) if indices is None or not self._norms else indices:
            self._norms.pop(index, None)

    def _held(self) -> dict[int, Tensor]:
        return {index: gradient for index in self._norms if (gradient := self._parameters[index].grad) is not None}

    def _mark_zeros(self, gradients: dict[int, Tensor]) -> None:
        for index in nonzero(gradients):
            del gradients[index]
        self._arrivals.marks[list(gradients)] = CLEARED
        self._synchronised.record(gradients)


class Snapshot:
    """The norms that some gradients had at one time."""

    def __init__(self, gradients: Mapping[int, Tensor]) -> None:
        self._norms = norms_in_bulk(gradients)

    def nonzero(self) -> list[int]:
        return [index for index, norm in self._read().items() if norm != 0]

    def explains(self, gradients: Mapping[int, Tensor]) -> bool:
        """Whether each of these is all zeros, or has the norm that it had. Clipping or scaling changes that."""
        earlier = self._read()
        return all(
            index in earlier and (math.isclose(norm, earlier[index], rel_tol=1e-5) or math.isnan(earlier[index]))
            for index, norm in Snapshot(gradients)._read().items()
            if norm != 0
        )

    def _read(self) -> dict[int, float]:
        rows = Transfer(dict(enumerate(found for _, found in self._norms))).read()
        return {
            index: norm for n, (indices, _) in enumerate(self._norms) for index, norm in zip(indices, rows[n].tolist())
        }
