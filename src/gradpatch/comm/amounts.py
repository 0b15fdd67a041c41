"""Numbers of items as integers that every backend can sum. The sums are exact, and so the same on all ranks."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradpatch.comm.messages import Words
from gradpatch.errors import GradPatchError

WORDS = 4
_BITS = 46  # Of each word. The rest is room for the sum over the ranks.
_PLACES = 2.0 ** (_BITS * np.arange(-2, WORDS - 2))
_LEAST, _MOST = 1e-12, 1e18  # Within these, the words hold every bit of a double.


def as_amount(value: Any, what: str) -> float:
    """Check a count that the user gives. Reading a tensor waits for its device."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        if (elements := int(np.prod(value.shape))) != 1:
            raise GradPatchError(f"{what} must be one number, not {elements} of them. Pass their sum.")
        value = value.item()
    if not isinstance(value, Real):
        raise GradPatchError(f"{what} must be a number or a tensor of one element, not {type(value).__name__}.")
    if value != 0 and not _LEAST <= value <= _MOST:  # type: ignore[operator]
        raise GradPatchError(
            f"{what} must be 0, or lie between {_LEAST:g} and {_MOST:g}, and is {value}. "
            "Pass the number of tokens, labels or other items."
        )
    return float(value)


def to_words(amounts: Any) -> Words:
    return (np.floor(np.asarray(amounts, np.float64).reshape(-1, 1) / _PLACES) % (1 << _BITS)).astype(np.int64).ravel()


def from_words(words: Words) -> NDArray[np.float64]:
    return (words.reshape(-1, WORDS) * _PLACES).sum(axis=1)
