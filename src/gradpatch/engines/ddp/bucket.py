"""The flat buffer in which several gradients travel together."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradpatch._torch.tensors import CAN_ALIAS, copy_all, scale_all, zero_all
from gradpatch.engines.ddp.layouts import Layout
from gradpatch.engines.ddp.memory import BucketMemory, lies_in
from gradpatch.engines.ddp.plan import Indices

# On a CPU, a gradient this large is worth calls of its own that spare a pass over it. A GPU has the bandwidth.
_LARGE_ELEMENTS = 1 << 13
# One kept gradient keeps its whole buffer alive. A loop that does so this often gets copies from then on.
_MOST_BUFFERS_LOST = 2
_FEWEST_FOR_CAT = 8  # On a CPU, `cat` spends half as long on each tensor as a copy, but more on the call.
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
        small = _by_row_shape(small, layouts) + _by_row_shape(odd, layouts)
        self.planned, self._may_lend = planned, as_views or CAN_ALIAS
        self.members = large + small  # In the order of their slots.
        self.indices = np.array(self.members)
        self._layouts = [layouts[index] for index in self.members]
        self.large_slots, self._large_elements = len(large), sum(layouts[index].numel for index in large)
        self.size = self._large_elements + sum(layouts[index].numel for index in small)
        self._lost: list[StorageWeakRef] = []  # The buffers that it has left to gradients that were kept.
        self._as_views = as_views
        self._runs: list[tuple[slice, Tensor]] = []  # Small slots that one `cat` fills, with their memory.
        self._loose: list[int] = []  # The other small slots.
        self.slots: list[Tensor] = []
        if spare and spare.slots and spare.memory.suits(self.size, self._layouts[0]) and not spare.memory.is_lent():
            self._use(spare.memory)

    @property
    def lendable_slots(self) -> int:
        """How many of the first slots may serve as `.grad`."""
        return self.large_slots if self._may_lend and len(self._lost) < _MOST_BUFFERS_LOST else 0

    def pack(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        """Fill the claimed slots with the scaled gradients, and with zeros where there is none."""
        one_by_one = self.large_slots if self._on_cpu and scale != 1 else 0
        places: Iterable[int] = range(len(gradients))
        if self._runs and set(map(type, gradients[self.large_slots :])) == {Tensor}:
            places = [*range(self.large_slots), *self._loose]
            for run, whole in self._runs:
                torch.cat(cast("list[Tensor]", gradients[run]), out=whole)
        targets, sources, idle = [], [], []
        for place in places:
            if (gradient := gradients[place]) is None:
                idle.append(self.slots[place])
            elif place < one_by_one:
                torch.mul(gradient, scale, out=self.slots[place])
            elif place >= self.large_slots or not lies_in(gradient, self.slots[place]):
                targets.append(self.slots[place])
                sources.append(gradient)
        zero_all(idle)
        copy_all(targets, sources, self.size)
        if scale != 1 and one_by_one < len(self.slots):
            (self.buffer[self._large_elements :] if one_by_one else self.buffer).mul_(scale)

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
        if self._as_views:  # Copies would cost memory, so only buffers that pile up end the lending.
            self._lost = [lost for lost in self._lost if not lost.expired()]
        if is_lost:
            self._lost.append(StorageWeakRef(self.memory.flat.untyped_storage()))
        if is_lost or not self.slots or (residents and not overwrite):
            self._use(BucketMemory(self.size, self._layouts[0], self._as_views))

    def _use(self, memory: BucketMemory) -> None:
        self.memory, self.buffer = memory, memory.flat[: self.size]
        self.slots = memory.cut(self._layouts, self.large_slots)
        self._runs, self._loose, start = [], [], self.large_slots
        for row_shape, alike in itertools.groupby(self._layouts[start:], operator.attrgetter("row_shape")):
            rows = [0 if row_shape is None else layout.shape[0] for layout in alike]
            if self._on_cpu and row_shape is not None and len(rows) >= _FEWEST_FOR_CAT:
                first = self.slots[start]
                whole = first.as_strided((sum(rows), *row_shape), first.stride())
                self._runs.append((slice(start, start + len(rows)), whole))
            else:
                self._loose += range(start, start + len(rows))
            start += len(rows)


def _by_row_shape(indices: list[int], layouts: Sequence[Layout]) -> list[int]:
    alike: dict[tuple[int, ...] | None, list[int]] = {}
    for index in indices:
        alike.setdefault(layouts[index].row_shape, []).append(index)
    return list(itertools.chain.from_iterable(alike.values()))
