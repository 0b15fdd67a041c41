"""A flat buffer in which several gradients travel together."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradpatch import _torch
from gradpatch.sync.inventory import Layout
from gradpatch.sync.plan import Group

# On a CPU, a gradient this large is worth a call of its own that copies and scales it in one pass.
_LARGE_ELEMENTS = 1 << 15
# One kept gradient keeps its whole buffer alive. A loop that does so this often gets copies from then on.
_MOST_BUFFERS_LOST = 2


class Bucket:
    """Its slots have the parameters' strides, so a reduced slot can serve as `.grad` without a copy."""

    buffer: Tensor
    slots: list[Tensor]

    def __init__(self, group: Group, layouts: Sequence[Layout]) -> None:
        on_cpu = layouts[group[0]].device.type == "cpu"
        large = [index for index in group if on_cpu and layouts[index].numel >= _LARGE_ELEMENTS]
        small = [index for index in group if not on_cpu or layouts[index].numel < _LARGE_ELEMENTS]
        self.group = group
        self.members = small + large  # In the order of their slots.
        self.indices = np.array(self.members)
        self._layouts = [layouts[index] for index in self.members]
        self._small_slots, self._small_elements = len(small), sum(layouts[index].numel for index in small)
        self._own_users: int | None = None
        self._buffers_lost = 0

    @property
    def lends_slots(self) -> bool:
        return self._buffers_lost < _MOST_BUFFERS_LOST

    def pack(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        """Fill the slots with the scaled gradients, and with zeros where there is none."""
        self.claim_buffer()
        targets, sources = [], []
        for place, (slot, gradient) in enumerate(zip(self.slots, gradients)):
            if gradient is None:
                slot.zero_()
            elif place < self._small_slots or scale == 1:
                targets.append(slot)
                sources.append(gradient)
            else:
                torch.mul(gradient, scale, out=slot)
        _torch.copy_all(targets, sources)
        if targets and scale != 1:
            self.buffer[: self._small_elements].mul_(scale)

    def claim_buffer(self) -> None:
        """Reuse the last buffer, unless it is still some gradient's memory, here or in another process."""
        if self._own_users is not None:
            exported = self.buffer.is_cpu and self.buffer.is_shared()
            if not exported and _torch.storage_users(self.buffer) == self._own_users:
                return
            self._buffers_lost += 1
        first = self._layouts[0]
        buffer = torch.empty(sum(layout.numel for layout in self._layouts), dtype=first.dtype, device=first.device)
        slots, offset = [], 0
        for layout in self._layouts:
            slots.append(buffer.as_strided(layout.shape, layout.strides, offset))
            offset += layout.numel
        self.buffer, self.slots = buffer, slots
        self._own_users = _torch.storage_users(buffer)
