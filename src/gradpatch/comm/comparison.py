"""Finds the checksums that differ between ranks. Both calls are collectives, and give every rank the same answer."""

import zlib
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from gradpatch.comm.control import ControlGroup
from gradpatch.comm.messages import Message, Words


def differing(control: ControlGroup, checksums: Words) -> NDArray[np.bool_]:
    """Where two ranks have different checksums. A rank that enters a negative number has no say there."""
    extremes = np.concatenate([checksums, np.where(checksums < 0, np.iinfo(np.int64).min + 1, -checksums)])
    control.max(Message.CHECKSUMS, extremes)
    highest, negated_lowest = extremes.reshape(2, -1)
    return np.asarray(highest > -negated_lowest)


def ranks_apart(control: ControlGroup, checksums: Words) -> list[int]:
    """The ranks whose checksums are not the most common ones. Of equally common ones, the lowest rank's win."""
    digests = np.zeros(control.size, np.int64)
    if (checksums >= 0).any():  # Otherwise this rank has no say.
        digests[control.rank] = 1 + zlib.crc32(checksums.tobytes())
    control.sum(Message.CHECKSUMS, digests)
    ((usual, _),) = Counter(filter(None, digests.tolist())).most_common(1)
    return [rank for rank, digest in enumerate(digests.tolist()) if digest not in (0, usual)]
