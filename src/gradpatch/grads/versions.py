"""Tells the gradients that a synchronisation left from those that something other than autograd has written since."""

import weakref
from collections.abc import Collection, Mapping

from torch import Tensor

from gradpatch._torch.tensors import version_of
from gradpatch.grads.checksums import Checksums
from gradpatch.grads.values import is_nonzero


class GradientVersions:
    """For each parameter, the tensor that last held a gradient that all ranks share, and its version at that time."""

    def __init__(self) -> None:
        self._tensors: dict[int, weakref.ref[Tensor]] = {}
        self._versions: dict[int, int] = {}
        self._checksums: dict[int, Checksums] = {}
        self._set_by_hand: set[int] = set()

    def record(self, gradients: Mapping[int, Tensor]) -> None:
        """Note these as shared by all ranks. Call it once all writing is done: views of one buffer share a version."""
        self._tensors.update(zip(gradients, map(weakref.ref, gradients.values())))
        self._versions.update(zip(gradients, map(version_of, gradients.values())))
        if self._checksums or self._set_by_hand:
            self._checksums = {index: value for index, value in self._checksums.items() if index not in gradients}
            self._set_by_hand.difference_update(gradients)

    def remember_values(self, gradients: Mapping[int, Tensor], skip: Collection[int]) -> None:
        """Note what these hold before a backward. Those to `skip` are not worth a checksum yet."""
        for index, gradient in gradients.items():
            if not self.is_same_tensor(index, gradient):
                self._set_by_hand.add(index)
            elif index not in skip and index not in self._checksums and self.is_unchanged(index, gradient):
                self._checksums[index] = Checksums([gradient])

    def is_unchanged(self, index: int, gradient: Tensor | None) -> bool:
        """Whether it is the recorded tensor at the recorded version. A kernel may have written it all the same."""
        if gradient is None or not self.is_same_tensor(index, gradient):
            return False
        return self._versions[index] == version_of(gradient)

    def was_written_in_backward(self, index: int, gradient: Tensor) -> bool:
        """Whether a kernel has added to `.grad` itself, for a parameter that backward reached with no gradient.

        A kernel writes through a pointer and bumps no version, so the values decide.
        """
        if not self.is_same_tensor(index, gradient) and index not in self._set_by_hand:
            return True
        before = self._checksums.get(index) if self.is_unchanged(index, gradient) else None
        return is_nonzero(gradient) and (before is None or bool(before.read() != Checksums([gradient]).read()))

    def was_written_by_hand(self, index: int, gradient: Tensor, in_place: bool) -> bool:
        """Whether the user has put something into `.grad`, for a parameter that backward did not reach.

        `zero_grad(set_to_none=False)` changes every gradient in place, and looking at values waits for the device.
        So such changes are looked into only with `in_place`.
        """
        if self.is_unchanged(index, gradient) or (self.is_same_tensor(index, gradient) and not in_place):
            return False
        if is_nonzero(gradient):
            return True
        self.record({index: gradient})
        return False

    def is_same_tensor(self, index: int, gradient: Tensor) -> bool:
        return index in self._tensors and self._tensors[index]() is gradient
