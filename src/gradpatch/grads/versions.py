"""Tells the gradients that a synchronisation left from those that something other than autograd has written since."""

import weakref
from collections.abc import Collection, Mapping

from torch import Tensor

from gradpatch._torch.tensors import version_of
from gradpatch.grads.checksums import Checksums
from gradpatch.grads.values import nonzero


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

    def written_in_backward(self, gradients: Mapping[int, Tensor]) -> list[int]:
        """Those that a kernel has added to itself, of parameters that backward reached with no gradient.

        A kernel writes through a pointer and bumps no version, so the values decide.
        """
        new = {i for i, g in gradients.items() if not self.is_same_tensor(i, g) and i not in self._set_by_hand}
        filled = nonzero({index: gradient for index, gradient in gradients.items() if index not in new})
        known = [index for index in filled if index in self._checksums and self.is_unchanged(index, gradients[index])]
        now = Checksums([gradients[index] for index in known]).read()
        same = {index for index, checksum in zip(known, now) if self._checksums[index].read()[0] == checksum}
        return [*new, *(index for index in filled if index not in same)]

    def written_by_hand(self, gradients: Mapping[int, Tensor], in_place: bool) -> list[int]:
        """Those that the user has put something into, of parameters that backward did not reach.

        `zero_grad(set_to_none=False)` changes every gradient in place, and looking at values waits for the device.
        So such changes are looked into only with `in_place`.
        """
        is_known = self.is_unchanged if in_place else self.is_same_tensor
        changed = {index: gradient for index, gradient in gradients.items() if not is_known(index, gradient)}
        written = nonzero(changed)
        self.record({index: changed[index] for index in changed.keys() - written})
        return written

    def is_same_tensor(self, index: int, gradient: Tensor) -> bool:
        return index in self._tensors and self._tensors[index]() is gradient
