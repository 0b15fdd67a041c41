"""Gives each bucket a fixed place among the collectives of the model's own backward.

A bucket of place n leaves after the model's nth collective and before its next, ready or not. So all ranks keep one
order, whichever branches they take. A gradient that misses its bucket is sent again afterwards.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradpatch.comm.control import ControlGroup
from gradpatch.comm.messages import Message
from gradpatch.engines.ddp.bucket import Bucket


class Places:
    """One backward's way past its anchors. It keeps `earliest`, each parameter's lowest safe place, up to date."""

    def __init__(self, earliest: NDArray[np.int64]) -> None:
        self.passed = 0  # The anchors that have made a collective.
        self._earliest = earliest
        self._of_buckets: list[int] = []
        # After how many arrivals each anchor came, and the place of a gradient that arrives after it.
        self._arrivals_before: list[int] = []
        self._places_after = [0]

    def agree(self, control: ControlGroup, signature: int | None, buckets: Sequence[Bucket]) -> bool:
        """Settle the places, and return whether all ranks have the same anchors ahead. It is a collective."""
        proposed = [self._earliest[bucket.indices].max() for bucket in buckets]
        words = np.array([signature is None, signature or 0, -(signature or 0), *proposed], np.int64)
        control.max(Message.BUCKET_PLACES, words)
        self._of_buckets = np.maximum.accumulate(words[3:]).tolist()
        return bool(not words[0] and words[1] == -words[2])

    def has_come(self, bucket: int) -> bool:
        return self._of_buckets[bucket] <= self.passed

    def anchor_passed(self, communicated: bool, arrivals: int) -> None:
        self.passed += communicated
        self._arrivals_before.append(arrivals)
        # An anchor that made no collective has still sent off the buckets of the present place.
        self._places_after.append(self.passed + (not communicated))

    def learn(self, arrivals: Sequence[int]) -> None:
        anchors_before = np.searchsorted(self._arrivals_before, np.arange(len(arrivals)), side="right")
        np.maximum.at(self._earliest, np.array(arrivals, np.intp), np.array(self._places_after)[anchors_before])
