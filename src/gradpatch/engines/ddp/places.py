"""Gives each bucket a fixed place among the collectives of the model's own backward.

A bucket of place n leaves after the model's nth collective and before its next, ready or not. So all ranks keep one
order, whichever branches they take. A gradient that misses its bucket is sent again afterwards.
"""

from collections.abc import Callable, Sequence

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
        self._wait: Callable[[], None] | None = None
        # After how many arrivals each anchor came, and the place of a gradient that arrives after it.
        self._arrivals_before: list[int] = []
        self._places_after = [0]

    def propose(self, control: ControlGroup, signature: int | None, buckets: Sequence[Bucket]) -> None:
        """Begin to agree on the places. It must not block, since other ranks may be in a collective of the loss."""
        proposed = [self._earliest[bucket.indices].max() for bucket in buckets]
        self._words = np.array([signature is None, signature or 0, -(signature or 0), *proposed], np.int64)
        self._wait = control.start_max(Message.BUCKET_PLACES, self._words)

    def settle(self) -> None:
        """Wait for the agreement, if one is open. The places hold if all ranks have the same anchors ahead."""
        wait, self._wait = self._wait, None
        if wait is not None:
            wait()
            if not self._words[0] and self._words[1] == -self._words[2]:
                self._of_buckets = np.maximum.accumulate(self._words[3:]).tolist()

    @property
    def is_open(self) -> bool:
        return self._wait is not None

    def has_come(self, bucket: int) -> bool:
        return bucket < len(self._of_buckets) and self._of_buckets[bucket] <= self.passed

    def anchor_passed(self, communicated: bool, arrivals: int) -> None:
        self.passed += communicated
        self._arrivals_before.append(arrivals)
        # An anchor that made no collective has still sent off the buckets of the present place.
        self._places_after.append(self.passed + (not communicated))

    def learn(self, arrivals: Sequence[int]) -> None:
        anchors_before = np.searchsorted(self._arrivals_before, np.arange(len(arrivals)), side="right")
        np.maximum.at(self._earliest, np.array(arrivals, np.intp), np.array(self._places_after)[anchors_before])
