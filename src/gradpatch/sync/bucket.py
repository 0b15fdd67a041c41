"""A flat buffer in which several gradients travel together."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradpatch import _torch
from gradpatch.sync.inventory import Layout
from gradpatch.sync.plan import Group


class Bucket:
    """Its slots have the parameters' strides, so a reduced slot can serve as `.grad` without a copy."""

    buffer: Tensor
    slots: list[Tensor]

    def __init__(self, group: Group, layouts: Sequence[Layout]) -> None:
        self.group = group
        self.indices = np.array(group)
        self._layouts = [layouts[index] for index in group]
        self._own_users: int | None = None

    def pack(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        """Fill the slots with the scaled gradients, and with zeros where there is none."""
        self._claim_buffer()
        targets, sources = [], []
        for slot, gradient in zip(self.slots, gradients):
            if gradient is None:
                slot.zero_()
            else:
                targets.append(slot)
                sources.append(gradient)
        _torch.copy_all(targets, sources)
        if scale != 1:
            self.buffer.mul_(scale)

    def _claim_buffer(self) -> None:
        """Reuse the last buffer, unless it is still some gradient's memory."""
        if self._own_users is not None and _torch.storage_users(self.buffer) == self._own_users:
            return
        first = self._layouts[0]
        buffer = torch.empty(sum(layout.numel for layout in self._layouts), dtype=first.dtype, device=first.device)
        slots, offset = [], 0
        for layout in self._layouts:
            slots.append(buffer.as_strided(layout.shape, layout.strides, offset))
            offset += layout.numel
        self.buffer, self.slots = buffer, slots
        self._own_users = _torch.storage_users(buffer)
