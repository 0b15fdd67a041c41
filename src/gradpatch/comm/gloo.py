"""Small all-reduces on a gloo group of gradpatch's own, which never wait for a GPU."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from gradpatch.comm.messages import Words

# A gloo thread that drops the last reference to a collective needs the GIL. On torch 2.4 the group's destructor
# holds the GIL while it joins that thread. So the latest collectives are kept here, where they outlive any group.
recent_work: "deque[Any]" = deque(maxlen=6)


def start_all_reduce(gloo: Any, words: Words, operation: Any = None) -> Any:
    """Start it in place, on gloo's worker thread, and return its `Work`. By default it is a sum."""
    recent_work.append(
        work := gloo.allreduce(
            torch.frombuffer(words, dtype=torch.int64), dist.ReduceOp.SUM if operation is None else operation
        )
    )
    return work


class GlooLinks:
    """The `Links` of ranks on any hosts."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo

    def send(self, words: Words, rank: int) -> None:
        self._gloo.send([torch.frombuffer(words, dtype=torch.int64)], rank, 0).wait()

    def receive(self, words: Words, rank: int) -> None:
        self._start_receiving(words, rank).wait()

    def exchange(self, mine: Words, theirs: Words, rank: int) -> None:
        receiving = self._start_receiving(theirs, rank)
        self.send(mine, rank)
        receiving.wait()

    def _start_receiving(self, words: Words, rank: int) -> Any:
        return self._gloo.recv([torch.frombuffer(words, dtype=torch.int64)], rank, 0)
