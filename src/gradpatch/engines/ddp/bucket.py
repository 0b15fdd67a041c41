"""The flat buffer in which several gradients travel together."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradpatch._torch.tensors import CAN_ALIAS, copy_all, scale_all, zero_all
from gradpatch.engines.ddp.layouts import Layout
from gradpatch.engines.ddp.memory import BucketMemory
from gradpatch.engines.ddp.plan import Indices

# On a CPU, a gradient this large is worth calls of its own that spare a pass over it. A GPU has the bandwidth.
_LARGE_ELEMENTS = 1 << 13
# One kept gradient keeps its whole buffer alive. A loop that does so this often gets copies from then on.
_MOST_BUFFERS_LOST = 2
_ALIGNMENT = 16  # The bytes that a vectorised kernel loads at once.


class Bucket:
    """A buffer with a slot for each of some parameters, the large ones first. The slots have their strides.

    A comm hook expects no padding between them. So those of an odd size come last, which aligns all the others.
    """

    # These exist from the first `claim_buffer` on, so a bucket that is never sent takes no memory.
    memory: BucketMemory
    buffer: Tensor

    def __init__(self, planned: Indices, layouts: Sequence[Layout], spare: "Bucket | None" = None) -> None:
        """Make a bucket that takes over the memory of a `spare` one, if that suits it."""
        on_cpu = layouts[planned[0]].device.type == "cpu"
        itemsize = layouts[planned[0]].dtype.itemsize
        large: list[int] = []
        small: list[int] = []
        odd: list[int] = []
        for index in planned:
            numel = layouts[index].numel
            (odd if numel * itemsize % _ALIGNMENT else large if on_cpu and numel >= _LARGE_ELEMENTS else small).append(
                index
            )
        small += odd
        self.planned = planned
        self.members = large + small  # In the order of their slots.
        self.indices = np.array(self.members)
        self._layouts = [layouts[index] for index in self.members]
        self._large_slots, self._large_elements = len(large), sum(layouts[index].numel for index in large)
        self._size = self._large_elements + sum(layouts[index].numel for index in small)
        self._buffers_lost = 0
        self.slots: list[Tensor] = []
        if spare and spare.slots and spare.memory.suits(self._size, self._layouts[0]) and not spare.memory.is_lent:
            self._use(spare.memory)

    @property
    def lendable_slots(self) -> int:
        """How many of the first slots may serve as `.grad`."""
        return self._large_slots if CAN_ALIAS and self._buffers_lost < _MOST_BUFFERS_LOST else 0

    def pack(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        """Fill the slots with the scaled gradients, and with zeros where there is none."""
        self.claim_buffer()
        targets, sources, idle = [], [], []
        for place, (slot, gradient) in enumerate(zip(self.slots, gradients)):
            if gradient is None:
                idle.append(slot)
            elif place >= self._large_slots or scale == 1:
                targets.append(slot)
                sources.append(gradient)
            else:
                torch.mul(gradient, scale, out=slot)
        zero_all(idle)
        copy_all(targets, sources)
        if targets and scale != 1:
            self.buffer[self._large_elements :].mul_(scale)

    def scale(self, factors: NDArray[np.float64]) -> None:
        """Multiply each slot by its factor."""
        places = np.flatnonzero(factors != 1)
        if len(places) == len(factors) and (factors == factors[0]).all():
            self.buffer.mul_(float(factors[0]))
        elif len(places):
            scale_all([self.slots[place] for place in places.tolist()], factors[places].tolist())

    def claim_buffer(self) -> None:
        """Make sure of a buffer. The last one serves again, unless it is still some gradient's memory."""
        if not self.slots or self.memory.is_lent:
            self._buffers_lost += bool(self.slots)
            self._use(BucketMemory(self._size, self._layouts[0]))

    def _use(self, memory: BucketMemory) -> None:
        self.memory, self.buffer = memory, memory.flat[: self._size]
        self.slots = memory.cut(self._layouts, self._large_slots)
