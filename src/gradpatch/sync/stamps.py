"""Tell the gradients that a synchronisation left from those that were written by hand since."""

import weakref
from collections.abc import Collection, Sequence

from torch import Tensor

from gradpatch import _torch


class Stamps:
    """For each parameter, the tensor that last held an agreed gradient, and its version at that time."""

    def __init__(self) -> None:
        self._tensors: dict[int, weakref.ref[Tensor]] = {}
        self._versions: dict[int, int] = {}

    def stamp(self, indices: Collection[int], gradients: Sequence[Tensor]) -> None:
        self._tensors.update(zip(indices, map(weakref.ref, gradients)))
        self._versions.update(zip(indices, map(_torch.version_of, gradients)))

    def is_same_tensor(self, index: int, gradient: Tensor) -> bool:
        return index in self._tensors and self._tensors[index]() is gradient

    def is_unchanged(self, index: int, gradient: Tensor | None) -> bool:
        if gradient is None or not self.is_same_tensor(index, gradient):
            return False
        return self._versions[index] == _torch.version_of(gradient)

    def holds_news(self, index: int, gradient: Tensor, written_in_place: bool) -> bool:
        """Whether a gradient that no hook saw has something in it that the other ranks may lack.

        Looking at values waits for the device. `zero_grad(set_to_none=False)` changes every gradient in place, so
        such changes are looked into only where the caller has a reason.
        """
        if self.is_unchanged(index, gradient) or (self.is_same_tensor(index, gradient) and not written_in_place):
            return False
        if is_nonzero(gradient):
            return True
        self.stamp([index], [gradient])
        return False


def is_nonzero(gradient: Tensor | None) -> bool:
    return gradient is not None and bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())
