"""Small all-reduces on a gloo group of gradpatch's own, which never wait for a GPU."""

from collections import deque
from typing import Any

import numpy as np
import torch

from gradpatch.comm.messages import Words

# A gloo thread that drops the last reference to a collective needs the GIL. On torch 2.4 the group's destructor
# holds the GIL while it joins that thread. So the latest collectives are kept here, where they outlive any group.
recent_work: "deque[Any]" = deque(maxlen=6)


def start_sum(gloo: Any, words: Words) -> Any:
    """Start a sum in place, on gloo's worker thread, and return its `Work`."""
    recent_work.append(work := gloo.allreduce([torch.frombuffer(words, dtype=torch.int64)]))
    return work


def reduce_by_doubling(gloo: Any, words: Words, combine: np.ufunc) -> None:
    """All-reduce in place, by log2(size) exchanges on this thread. gloo's own all-reduce goes round a ring."""
    rank, size, received = gloo.rank(), gloo.size(), np.empty_like(words)
    mine, theirs = ([torch.frombuffer(array, dtype=torch.int64)] for array in (words, received))
    core = 1 << (size.bit_length() - 1)
    if rank >= core:  # A rank beyond the largest power of two takes part through a proxy.
        gloo.send(mine, rank - core, 0).wait()
        gloo.recv(mine, rank - core, 0).wait()
        return
    is_proxy = rank + core < size
    if is_proxy:
        gloo.recv(theirs, rank + core, 0).wait()
        combine(words, received, out=words)
    for bit in range(core.bit_length() - 1):
        partner = rank ^ (1 << bit)
        receiving = gloo.recv(theirs, partner, 0)
        gloo.send(mine, partner, 0).wait()
        receiving.wait()
        combine(words, received, out=words)
    if is_proxy:
        gloo.send(mine, rank + core, 0).wait()
