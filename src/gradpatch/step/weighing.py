"""Batch weights through one synchronisation. They travel in the used map, after the first gradients have left.

So the ranks scale what they send as if the weights added up to a bound, which they take from earlier steps, and correct
the result. If the true sum is too far from the bound for the dtype, they take a new bound and send again.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradpatch.comm.amounts import from_words, to_words
from gradpatch.comm.used_map import ModelFact, ModelMap
from gradpatch.errors import GradPatchError, warn
from gradpatch.grads.local import Mask
from gradpatch.step.averaging import Divisor, weighted_scales
from gradpatch.step.weights import HEADROOM, BatchWeights
from gradpatch.step.window import Numbers

_NARROW_RANGE = (1 / 32, 1.0)  # Of the sum over the bound. Up to 1 nothing overflows that a mean would not.
_UNEQUAL_PASSES = (
    "The ranks ran different numbers of weighted passes in this step. gradpatch takes each rank's losses to be divided "
    "by its own number. If a rank has skipped a pass instead, let it call gradpatch.backward(model, None) there."
)
_SHARE_LOST = (
    "Under join(), a rank has finished in the middle of an accumulation that has synchronised passes and then local "
    "ones. Accumulate under no_sync() alone."
)


@dataclass
class WeightTerms:
    """What all ranks agree on about one model's weights, from one synchronisation to the next."""

    bound: float = 1.0
    weighs_each: bool = False  # The used map has room for each parameter's sum.
    has_warned: bool = False


class Weighing:
    """One model's weights in one synchronisation of `ranks` ranks.

    `is_narrow` says whether its gradients may travel in fp16, and `is_pass` whether this backward is meant for it.
    """

    def __init__(
        self,
        weights: BatchWeights,
        terms: WeightTerms,
        ranks: int,
        is_narrow: Callable[[], bool],
        is_pass: Callable[[], bool],
    ) -> None:
        self._weights, self._terms, self._ranks, self._is_pass = weights, terms, ranks, is_pass
        self._ask_if_narrow = is_narrow
        self._total_is_known = False
        weights.sync_began()

    @functools.cached_property
    def is_narrow(self) -> bool:
        return self._ask_if_narrow()

    @property
    def carried(self) -> Mask | None:
        """The gradients that must travel although no backward has added to them since they last did."""
        return self._weights.offer(self._is_pass()).carried if self._weights.in_use else None

    def own_total(self) -> float:
        return self._weights.offer(self._is_pass()).total if self._weights.in_use else 0.0

    def know_total(self, total: float) -> None:
        """Take the bound from the true sum, for an engine that learns it before it sends anything."""
        self._terms.bound, self._total_is_known = total * (self._ranks if self.is_narrow else 1), True

    def factors(self) -> Numbers | None:
        """For each parameter, what this rank multiplies its gradient by before the mean over all ranks is taken."""
        if not self._weights.in_use or not (window := self._weights.offer(self._is_pass())).weighted:
            return None
        # A rank that alone exceeds the bound will have to send again. Until then it must not overflow fp16.
        bound = max(self._terms.bound, window.total / _NARROW_RANGE[1]) if self.is_narrow else self._terms.bound
        return window.units * (window.passes * self._ranks / bound)

    def describe(self, part: ModelMap, divisor: Divisor) -> None:
        """Enter the weights in the used map, after the gradients."""
        self._weights.pass_ended()
        own = part.used > part.cleared
        if (has_own := bool(np.count_nonzero(own))) and not self._weights.in_use:
            part.facts[ModelFact.UNWEIGHTED] = 1
            return
        window = self._window = self._weights.offer(self._is_pass())
        part.facts[ModelFact.UNWEIGHTED] = window.unweighted or (not window.weighted and has_own)
        if window.weighted:
            part.facts[ModelFact.WEIGHTED], part.facts[ModelFact.WEIGHS_EACH] = 1, divisor is Divisor.CONTRIBUTORS
            part.weights[:] = to_words([window.total, window.share])
            part.passes.enter(window.passes)
            if len(part.parameter_weights):  # What a kernel wrote has come with no hook that could tell its pass.
                reached = np.where(window.reached > 0, window.reached, window.total * own)
                part.parameter_weights[:] = to_words(reached * (part.used > 0))

    def check(self, part: ModelMap, any_joined: bool) -> None:
        """Raise, on all ranks alike, if the summed map shows weights that make no mean."""
        if part.facts[ModelFact.WEIGHTED] and part.facts[ModelFact.UNWEIGHTED]:
            raise self._weights.refuse_mixture()
        if any_joined and 0 < from_words(part.weights)[1] < 1 - 1e-9:
            raise GradPatchError(_SHARE_LOST)

    def scales(self, part: ModelMap, divisor: Divisor) -> Numbers | None:
        """The scales of a weighted average, if this is one. If the bound was wrong, it marks every gradient as late."""
        if not part.facts[ModelFact.WEIGHTED]:
            return None
        (total, reached), (least, most) = self._sums(part), self._range()
        if total and not self._total_is_known and not least <= total / self._terms.bound <= most:
            self._terms.bound = 2.0 ** math.ceil(math.log2(1.5 * total))
            part.late[:] = 1
        return weighted_scales(divisor, total, reached, self._terms.bound)

    def scales_of_earlier_result(self, part: ModelMap, scales: Numbers) -> Numbers | None:
        """For an engine that does not send an earlier result again: what turns that into its part of the new one."""
        if not (part.facts[ModelFact.WEIGHTED] and (window := self._window).carried.any()):
            return None
        return np.where(window.carried, window.result_units * window.passes * scales / self._terms.bound, 1.0)

    def finish(self, part: ModelMap, failed: bool) -> Callable[[], None] | None:
        """Let the next pass go on from the result. Return what warns, if anything does."""
        if failed or part.facts[ModelFact.UNWEIGHTED]:
            self._weights.close_window() if failed else self._weights.stop()
            return None
        self._window.weighted |= bool(part.facts[ModelFact.WEIGHTED])
        self._weights.synchronised(self._window, *self._sums(part), was_pass=bool(part.facts[ModelFact.WANTED]))
        if part.passes.holds or self._terms.has_warned:
            return None
        self._terms.has_warned = True
        return functools.partial(warn, _UNEQUAL_PASSES)

    def _sums(self, part: ModelMap) -> tuple[float, Numbers]:
        """The sum of all weights, and the one that each parameter's gradient is divided by."""
        total = float(from_words(part.weights)[0])
        each = part.facts[ModelFact.WEIGHS_EACH]
        return total, from_words(part.parameter_weights) if each else np.where(part.used > 0, total, 0.0)

    def _range(self) -> tuple[float, float]:
        return _NARROW_RANGE if self.is_narrow else (1 / HEADROOM, HEADROOM)
