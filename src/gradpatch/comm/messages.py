"""The kinds of control message, and the header that shows whether all ranks sent the same one."""

from enum import Enum

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.int64]


class Message(Enum):
    """What the ranks do when they exchange it. The value completes "waiting for the other ranks to"."""

    PATCH = "call gradpatch.patch"
    MODEL_CHOICE = "start a backward and say which models it reaches"
    USED_MAP = "finish a backward, or step without one, and say which parameters got gradients"
    BUCKET_ORDER = "agree on the order of the buckets"
    BUCKET_PLACES = "start a backward and place its buckets among its collectives"
    SPARSE_SIZES = "say how large their sparse gradients are"
    BACKWARD_COLLECTIVE = "place a collective in backward"
    CHECKSUMS = "compare checksums"
    BUFFER_SIZES = "compare the sizes of their buffers"
    LEARNING = "say what their gradients held"
    OUTSIDE_PARAMETERS = "list the parameters that they step outside the wrapper"
    EARLIER_RESULTS = "say whether they accumulate under join()"
    HANDOVER = "step, and hand their gradients to a rank that skipped backward"
    TURN = "say which sharded unit they need next"
    MEANS = "call gradpatch.global_means"
    REPORT = "call gradpatch.report(model, gather=True)"


_KINDS = list(Message)
HEADER_WORDS = len(_KINDS) + 2
_NUMBERS = 1 << 20  # The sum of their squares must fit a word.


def frame(message: Message, number: int, payload: Words, words: int) -> Words:
    """A message padded to the size that all of its group's have, so that any two can be summed.

    The header has a 1 for its kind, then its number and that number's square.
    """
    framed = np.zeros(HEADER_WORDS + words, np.int64)
    framed[_KINDS.index(message)] = 1
    framed[HEADER_WORDS - 2], framed[HEADER_WORDS - 1] = number % _NUMBERS, (number % _NUMBERS) ** 2
    framed[HEADER_WORDS : HEADER_WORDS + len(payload)] = payload
    return framed


def mismatch(summed: Words, number: int, size: int) -> str | None:
    """What is wrong if the frames in this sum do not belong together. Every rank comes to the same verdict."""
    *counts, numbers, squares = summed[:HEADER_WORDS].tolist()
    if max(counts) != size:
        places = "; ".join(f"{count} of {size} came to {kind.value}" for kind, count in zip(_KINDS, counts) if count)
        return (
            f"The ranks are in different places at control message {number}: {places}. "
            "Make each of these calls on every rank, in the same order."
        )
    if size * squares != numbers**2:
        return (
            f"All ranks came to {_KINDS[counts.index(size)].value}, but after different numbers of control messages "
            f"({number} on this rank), so some rank has missed one. Restart from a checkpoint."
        )
    return None
