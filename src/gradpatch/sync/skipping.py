"""Tell whether this rank has skipped a forward that the other ranks ran.

A forward that no backward reached may still be waiting for its own, as a generator's does while its critic trains.
Or its output was left out of the loss, and it belongs to a pass that is over.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradpatch.sync.replica import Replica


def make_up_for_forwards(replicas: Sequence[Replica], has_loss: bool) -> None:
    accumulating = not has_loss and any(not (replica.forwarded or replica.steps.has_stepped) for replica in replicas)
    for replica in replicas:
        if accumulating and replica.passed_over:  # The pass that this rank has skipped is a new one for all of them.
            replica.forwarded = False
        replica.make_up_for_forward()


def note_step(replica: Replica, stepped: NDArray[np.intp]) -> None:
    """No backward follows a forward once the model's own parameters have moved."""
    if replica.forwarded and replica.passed_over:
        shared = {index for sibling in replica.siblings for index in sibling.siblings.get(replica, ())}
        replica.forwarded = shared.issuperset(stepped.tolist())
