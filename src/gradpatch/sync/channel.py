"""How the ranks of one group talk about gradients, as opposed to sending them."""

import contextlib
import datetime
import json
import os
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from gradpatch import _torch
from gradpatch.errors import GradPatchError

# gloo opens a socket for every pair of ranks. Beyond this size, DDP's own group carries the census.
_MOST_GLOO_RANKS = 128
_CONNECT_TIMEOUT = datetime.timedelta(seconds=20)
_PATIENCE = 0.95  # Of the group's timeout, so that our error comes before NCCL's watchdog ends the process.

# A gloo thread that drops the last reference to a collective needs the GIL. On torch 2.4 the group's destructor
# holds the GIL while it joins that thread. So the latest collectives are kept here, where they outlive any group.
latest_on_cpu: "deque[Any]" = deque(maxlen=6)


class Channel:
    """Small collectives, on a gloo twin of DDP's group where one can be had: those never wait for a GPU."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.timeout = _torch.group_timeout(group, device)
        self.failure: str | None = None
        self._group = weakref.ref(group)  # A destroyed group must not linger because of us.
        self._device = device
        self._twin: Any = None
        self._twin = self._connect(group)

    @property
    def is_separate(self) -> bool:
        """Whether these collectives are independent of the order of those on DDP's group."""
        return self._twin is not None

    def require_in_step(self) -> None:
        if self.failure is not None:
            raise GradPatchError(f"The ranks are out of step after an earlier failure. {self.failure}")

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Say what a failed collective was for. The ranks are out of step from then on, so nothing more is tried."""
        self.require_in_step()
        try:
            yield
        except (GradPatchError, torch.cuda.OutOfMemoryError):
            raise
        except RuntimeError as error:
            self.failure = (
                f"Rank {self.rank} was waiting for {what}, and that failed (the group's timeout is "
                f"{self.timeout.total_seconds():g} s). Another rank has died, stalled or taken a different path: "
                "look at its log, then restart from a checkpoint. A rank that has no loss must call "
                "gradpatch.backward(model, None), which makes up for one skipped forward and no more. "
                f"The backend said: {error}"
            )
            raise GradPatchError(self.failure) from error

    def reduce(self, numbers: NDArray[np.int64], what: str, op: Any = dist.ReduceOp.SUM) -> None:
        """All-reduce in place, by SUM or MAX."""
        with self.waiting_for(what):
            if self.is_separate:
                self._reduce_by_doubling(numbers, np.maximum if op == dist.ReduceOp.MAX else np.add)
            else:
                tensor = torch.frombuffer(numbers, dtype=torch.int64)
                on_device = tensor.to(self._device)
                dist.all_reduce(on_device, op, self._group())
                tensor.copy_(on_device)

    def start_sum(self, numbers: NDArray[np.int64], what: str) -> Callable[[bool], bool]:
        """Start a sum in place, on a separate channel. `done(block)` says whether it has finished."""
        with self.waiting_for(what):
            latest_on_cpu.append(work := self._twin.allreduce([torch.frombuffer(numbers, dtype=torch.int64)]))

        def done(block: bool) -> bool:
            if not (block or work.is_completed()):
                return False
            with self.waiting_for(what):
                work.wait()
            return True

        return done

    def gather(self, value: Any, what: str) -> list[Any]:
        """Every rank's `value`, sent as JSON."""
        text = json.dumps(value).encode()
        longest = np.array([len(text)], np.int64)
        self.reduce(longest, what, dist.ReduceOp.MAX)
        mine = torch.frombuffer(bytearray(text.ljust(int(longest[0]))), dtype=torch.uint8)
        mine = mine if self.is_separate else mine.to(self._device)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        with self.waiting_for(what):
            if self.is_separate:
                latest_on_cpu.append(work := self._twin.allgather([everyone], [mine]))
                work.wait()
            else:
                dist.all_gather(everyone, mine, self._group())
        return [json.loads(bytes(theirs.tolist())) for theirs in everyone]

    def _reduce_by_doubling(self, numbers: NDArray[np.int64], combine: np.ufunc) -> None:
        """log2(size) exchanges on this thread. gloo's own all-reduce goes round a ring, by way of a worker thread."""
        twin, rank, received = self._twin, self.rank, np.empty_like(numbers)
        mine, theirs = ([torch.frombuffer(array, dtype=torch.int64)] for array in (numbers, received))
        core = 1 << (self.size.bit_length() - 1)
        if rank >= core:  # A rank beyond the largest power of two takes part through a proxy.
            twin.send(mine, rank - core, 0).wait()
            twin.recv(mine, rank - core, 0).wait()
            return
        is_proxy = rank + core < self.size
        if is_proxy:
            twin.recv(theirs, rank + core, 0).wait()
            combine(numbers, received, out=numbers)
        for bit in range(core.bit_length() - 1):
            partner = rank ^ (1 << bit)
            receiving = twin.recv(theirs, partner, 0)
            twin.send(mine, partner, 0).wait()
            receiving.wait()
            combine(numbers, received, out=numbers)
        if is_proxy:
            twin.send(mine, rank + core, 0).wait()

    def _connect(self, group: dist.ProcessGroup) -> Any:
        what = "the other ranks to call gradpatch.patch"
        setting = os.environ.get("GRADPATCH_CENSUS", "auto")
        if setting not in ("auto", "gloo", "group"):
            raise GradPatchError(f"GRADPATCH_CENSUS must be auto, gloo or group, not {setting!r}.")
        willing = setting == "gloo" or (setting == "auto" and self.size <= _MOST_GLOO_RANKS)
        # A fresh name, because the store outlives a restart of the ranks and still holds their old addresses.
        votes = np.array([not (willing and dist.is_gloo_available()), uuid.uuid4().int >> 66], np.int64)
        self.reduce(votes, what, dist.ReduceOp.MAX)
        if votes[0]:
            return None
        try:
            trial = _torch.connect_gloo(group, f"gradpatch-trial/{votes[1]}", min(_CONNECT_TIMEOUT, self.timeout / 2))
            latest_on_cpu.append(work := trial.allreduce([torch.zeros(1, device="cpu")]))
            work.wait()
        except RuntimeError:
            trial = None
        failed = np.array([trial is None], np.int64)
        self.reduce(failed, what)
        # An older gloo keeps the timeout that it connected with, whatever a collective asks for. So connect again.
        with self.waiting_for(what):
            return None if failed[0] else _torch.connect_gloo(group, f"gradpatch/{votes[1]}", self.timeout * _PATIENCE)
