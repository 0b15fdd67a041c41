"""The flat buffer in which several gradients travel together, and their way in and out of it."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradpatch._torch.tensors import CAN_ALIAS, alias_with_own_storage, copy_all, storage_users
from gradpatch.engines.ddp.layouts import Layout
from gradpatch.engines.ddp.plan import Indices
from gradpatch.grads.values import is_plain

# On a CPU, a gradient this large is worth calls of its own that spare a pass over it. A GPU has the bandwidth.
_LARGE_ELEMENTS = 1 << 15
# One kept gradient keeps its whole buffer alive. A loop that does so this often gets copies from then on.
_MOST_BUFFERS_LOST = 2


class Bucket:
    """A buffer with a slot for each of some parameters. The slots have the parameters' strides."""

    buffer: Tensor
    slots: list[Tensor]

    def __init__(self, planned: Indices, layouts: Sequence[Layout]) -> None:
        on_cpu = layouts[planned[0]].device.type == "cpu"
        large = [index for index in planned if on_cpu and layouts[index].numel >= _LARGE_ELEMENTS]
        small = [index for index in planned if not on_cpu or layouts[index].numel < _LARGE_ELEMENTS]
        self.planned = planned
        self.members = small + large  # In the order of their slots.
        self.indices = np.array(self.members)
        self._layouts = [layouts[index] for index in self.members]
        self.small_slots, self._small_elements = len(small), sum(layouts[index].numel for index in small)
        self._own_users: list[int] | None = None
        self._buffers_lost = 0

    def pack(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        """Fill the slots with the scaled gradients, and with zeros where there is none."""
        self.claim_buffer()
        targets, sources = [], []
        for place, (slot, gradient) in enumerate(zip(self.slots, gradients)):
            if gradient is None:
                slot.zero_()
            elif place < self.small_slots or scale == 1:
                targets.append(slot)
                sources.append(gradient)
            else:
                torch.mul(gradient, scale, out=slot)
        copy_all(targets, sources)
        if targets and scale != 1:
            self.buffer[: self._small_elements].mul_(scale)

    def claim_buffer(self) -> None:
        """Reuse the last buffer, unless it is still some gradient's memory."""
        if self._own_users is not None:
            if storage_users([self.buffer]) == self._own_users:
                return
            self._buffers_lost += 1
        first = self._layouts[0]
        buffer = torch.empty(sum(layout.numel for layout in self._layouts), dtype=first.dtype, device=first.device)
        slots, offset = [], 0
        for layout in self._layouts:
            slots.append(buffer.as_strided(layout.shape, layout.strides, offset))
            offset += layout.numel
        self.buffer, self.slots = buffer, slots
        self._storage = buffer.untyped_storage()  # Lending makes this object, and it counts as a user.
        self._own_users = storage_users([buffer])

    def lend(self, place: int, parameter: Tensor) -> bool:
        """Make a large slot's memory the parameter's `.grad`, which spares a copy. Return whether that was done.

        It is done only if nothing else can see the present `.grad`. The new one has a storage of its own, so the user
        can save or free it without touching its neighbours.
        """
        slot, gradient = self.slots[place], parameter.grad
        if not CAN_ALIAS or self._buffers_lost >= _MOST_BUFFERS_LOST:
            return False
        if slot.stride() != parameter.stride() or not (gradient is None or _owns_its_memory(gradient)):
            return False
        former = None if gradient is None else weakref.ref(gradient)
        parameter.grad = gradient = alias_with_own_storage(slot)
        if former is None or former() is None:
            return True
        parameter.grad = former()  # Somebody holds that tensor, and may rely on its address.
        return False


def _owns_its_memory(gradient: Tensor) -> bool:
    if not is_plain(gradient) or gradient.requires_grad or storage_users([gradient]) != [1]:
        return False
    return bool(gradient.untyped_storage().resizable())  # The memory of a NumPy array, say, is not.
