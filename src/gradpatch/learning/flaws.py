"""The ways in which a parameter that gets a gradient can fail to learn."""

from typing import NamedTuple

NO_OPTIMIZER = "no-optimizer"
NON_FINITE = "non-finite"
ZERO_GRADIENT = "zero-gradient"
IDLE_SLICES = "idle-slices"
REASONS = (NON_FINITE, ZERO_GRADIENT, NO_OPTIMIZER, IDLE_SLICES)  # Of several, the first is given.


class Flaw(NamedTuple):
    """Why one parameter does not learn."""

    reason: str
    idle_slices: tuple[int, ...] = ()
    is_certain: bool = True  # Otherwise it may still be a zero start.
