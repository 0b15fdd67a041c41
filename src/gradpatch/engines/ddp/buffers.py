"""Names a buffer whose size differs between ranks, before DDP's broadcast aborts or hangs on it.

A rank says in the used map that it has resized one, so a step that resizes none makes no further collective.
"""

import hashlib
import logging
import time

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradpatch._torch import ddp
from gradpatch.comm.control import ControlGroup
from gradpatch.comm.messages import Message
from gradpatch.errors import GradPatchError, some_of

Sizes = dict[str, int]

_PATIENCE, _POLL = 10.0, 0.002  # In seconds.
_CURE = (
    "DDP broadcasts the buffers in forward, and needs the same sizes on every rank. Give them their final size before "
    "wrapping, for example by running each branch once, or pass broadcast_buffers=False to DistributedDataParallel."
)
_logger = logging.getLogger("gradpatch")


class BufferSizes:
    """The sizes of one wrapper's buffers, as all ranks last had them."""

    def __init__(self, wrapper: DistributedDataParallel, control: ControlGroup) -> None:
        self._control = control
        self._agreed = ddp.buffer_sizes(wrapper)
        self._tables = ddp.buffer_tables(wrapper)
        self._glanced, self._resized = self._glance(), False
        self._store: dist.Store | None = None
        self.resized_anywhere = False  # The used map has said so, and thus all ranks know.

    def resized_here(self, wrapper: DistributedDataParallel | None) -> bool:
        if wrapper is not None and (glance := self._glance()) != self._glanced:
            self._glanced, self._resized = glance, ddp.buffer_sizes(wrapper) != self._agreed
        return self._resized

    def before_broadcast(self, wrapper: DistributedDataParallel) -> None:
        if self.resized_anywhere:
            self._require_equal(sizes := ddp.buffer_sizes(wrapper))
        elif not (self.resized_here(wrapper) and self._others_follow(sizes := ddp.buffer_sizes(wrapper))):
            return
        self._agreed, self._glanced, self._resized, self.resized_anywhere = sizes, self._glance(), False, False

    def _glance(self) -> list[int]:
        """The sizes without their names, which would take a walk through the model."""
        return [buffer.numel() for table in self._tables for buffer in table.values() if buffer is not None]

    def _require_equal(self, sizes: Sizes) -> None:
        first, *others = self._control.gather(Message.BUFFER_SIZES, sizes)
        for rank, theirs in enumerate(others, 1):
            if names := _differing(first, theirs):
                more = f" So do {some_of(names[1:])}." if names[1:] else ""
                raise GradPatchError(
                    f"The buffer {names[0]!r} differs in size between ranks: it has {first.get(names[0], 0)} elements "
                    f"on rank 0 and {theirs.get(names[0], 0)} on rank {rank}.{more} {_CURE}"
                )

    def _others_follow(self, sizes: Sizes) -> bool:
        """Whether all ranks have come to these sizes since the last used map.

        One that has not is already in the broadcast, and looks like one that is slow. So this can only log.
        """
        if self._store is None and (connect := self._control.store()) is not None:
            self._store = connect()
        if self._store is None:
            return False
        change = repr((self._control.stalls.progress.steps, self._agreed, sizes))
        key, deadline = f"buffers/{hashlib.sha256(change.encode()).hexdigest()}", time.monotonic() + _PATIENCE
        size = self._control.size
        awaited = -(-self._store.add(key, 1) // size) * size  # Twin models use one key, one after the other.
        while self._store.add(key, 0) < awaited:
            if time.monotonic() > deadline:
                _logger.warning(
                    "gradpatch: rank %d has resized %s, and after %g s not every rank has done the same. If the run "
                    "now aborts or hangs, that is why. %s",
                    *(self._control.rank, some_of(_differing(self._agreed, sizes)), _PATIENCE, _CURE),
                )
                return False
            time.sleep(_POLL)
        return True


def _differing(one: Sizes, other: Sizes) -> list[str]:
    return [name for name in {**one, **other} if one.get(name, 0) != other.get(name, 0)]
