"""The flat buffer in which several gradients travel together."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradpatch._torch.tensors import CAN_ALIAS, copy_all, scale_all, zero_all
from gradpatch.engines.ddp.layouts import Layout
from gradpatch.engines.ddp.memory import BucketMemory, lies_in
from gradpatch.engines.ddp.plan import Indices

# On a CPU, a gradient this large is worth calls of its own that spare a pass over it. A GPU has the bandwidth.
_LARGE_ELEMENTS = 1 << 13
# One kept gradient keeps its whole buffer alive. A loop that does so this often gets copies from then on.
_MOST_BUFFERS_LOST = 2
_ALIGNMENT = 16  # The bytes that a vectorised kernel loads at once.


def is_large(layout: Layout) -> bool:
    return layout.numel >= _LARGE_ELEMENTS


class Bucket:
    """A buffer with a slot for each of some parameters, the large ones first. The slots have their strides.

    A comm hook expects no padding between them. So those of an odd size come last, which aligns all the others.
    """

    # These exist from the first `claim_buffer` on, so a bucket that is never sent takes no memory.
    memory: BucketMemory
    buffer: Tensor

    def __init__(
        self, planned: Indices, layouts: Sequence[Layout], as_views: bool, spare: "Bucket | None" = None
    ) -> None:
        """Make a bucket that takes over the memory of a `spare` one, if that suits it.

        With `as_views`, it lends its large slots on any device and any torch.
        """
        self._on_cpu = on_cpu = layouts[planned[0]].device.type == "cpu"
        itemsize = layouts[planned[0]].dtype.itemsize
        large: list[int] = []
        small: list[int] = []
        odd: list[int] = []
        odd_large: list[int] = []
        for index in planned:
            is_odd = layouts[index].numel * itemsize % _ALIGNMENT
            if as_views and is_large(layouts[index]):
                (odd_large if is_odd else large).append(index)
            else:
                (odd if is_odd else large if on_cpu and is_large(layouts[index]) else small).append(index)
        large += odd_large
        small += odd
        self.planned, self._may_lend = planned, as_views or CAN_ALIAS
        self.members = large + small  # In the order of their slots.
        self.indices = np.array(self.members)
        self._layouts = [layouts[index] for index in self.members]
        self.large_slots, self._large_elements = len(large), sum(layouts[index].numel for index in large)
        self.size = self._large_elements + sum(layouts[index].numel for index in small)
        self._buffers_lost = 0
        self.slots: list[Tensor] = []
        if spare and spare.slots and spare.memory.suits(self.size, self._layouts[0]) and not spare.memory.is_lent():
            self._use(spare.memory)

    @property
    def lendable_slots(self) -> int:
        """How many of the first slots may serve as `.grad`."""
        return self.large_slots if self._may_lend and self._buffers_lost < _MOST_BUFFERS_LOST else 0

    def pack(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        """Fill the claimed slots with the scaled gradients, and with zeros where there is none."""
        if not self.large_slots and type(None) not in set(map(type, gradients)):
            copy_all(self.slots, cast("list[Tensor]", gradients), self.size)
            return self.scale(scale)
        targets, sources, idle = [], [], []
        one_by_one = self.large_slots if self._on_cpu and scale != 1 else 0
        for place, (slot, gradient) in enumerate(zip(self.slots, gradients)):
            if gradient is None:
                idle.append(slot)
            elif place < one_by_one:
                torch.mul(gradient, scale, out=slot)
            elif place >= self.large_slots or not lies_in(gradient, slot):
                targets.append(slot)
                sources.append(gradient)
        zero_all(idle)
        copy_all(targets, sources)
        if scale != 1 and one_by_one < len(self.slots):
            self.buffer[self._large_elements if one_by_one else 0 :].mul_(scale)

    def scale(self, factors: float | NDArray[np.float64]) -> None:
        """Multiply each slot by its factor, or all by one."""
        if not isinstance(factors, np.ndarray):
            if factors != 1:
                self.buffer.mul_(factors)
            return
        places = np.flatnonzero(factors != 1)
        if len(places) == len(factors) and (factors == factors[0]).all():
            self.buffer.mul_(float(factors[0]))
        elif len(places):
            scale_all([self.slots[place] for place in places.tolist()], factors[places].tolist())

    def claim_buffer(self, residents: Sequence[Tensor] = (), overwrite: bool = False) -> None:
        """Make sure of a buffer. The last one serves again, unless it is still some gradient's memory.

        `residents` are the slots in which the present gradients lie, and `overwrite` says that those may be lost.
        """
        is_lost = bool(self.slots) and self.memory.is_lent(apart_from=residents)
        self._buffers_lost += is_lost
        if is_lost or not self.slots or (residents and not overwrite):
            self._use(BucketMemory(self.size, self._layouts[0]))

    def _use(self, memory: BucketMemory) -> None:
        self.memory, self.buffer = memory, memory.flat[: self.size]
        self.slots = memory.cut(self._layouts, self.large_slots)
