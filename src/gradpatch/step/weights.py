"""Follows one model's passes, so that each counts for its batch weight. `window.py` has the arithmetic."""

import copy
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradpatch._torch.tensors import scale_all
from gradpatch.errors import GradPatchError
from gradpatch.grads.arrivals import UNUSED
from gradpatch.grads.clearing import Remains
from gradpatch.grads.gate import Gate
from gradpatch.grads.local import LocalGradients
from gradpatch.grads.scope import BackwardScope
from gradpatch.grads.values import nonzero
from gradpatch.grads.weak import weakly
from gradpatch.step.window import Numbers, Window

HEADROOM = 2.0**30  # How far a gradient may stray from the size of a mean, in any dtype but fp16.
_MIXED = (
    "This step has batch weights for some of its passes or ranks, and not for others. Call "
    "gradpatch.set_batch_weight before every backward since the gradients were cleared, on every rank, or before none."
)


class _Wish(NamedTuple):
    """The weight that awaits its backward."""

    weight: float
    backwards: int  # How many the process had run by then.
    is_empty_pass: bool  # Under no_sync(), a weight of 0 makes a pass even if the loop leaves its backward out.
    counted_in: int | None = None  # The window that has taken it in, at a backward that missed the model.


class _Pass(NamedTuple):
    """A backward that is running."""

    weight: float | None
    scope: BackwardScope
    unmarked: Any
    undefined: set[int]


class BatchWeights:
    """One model's weights on one rank. Until some pass has one, it only counts the batches that are dropped."""

    backwards = 0  # Through any patched model of this process.

    def __init__(
        self, gradients: LocalGradients, holders: Callable[[], int], stepped: Callable[[Optimizer], bool]
    ) -> None:
        """`holders` counts the ranks that train, and `stepped` says whether an optimizer has some of the model."""
        self._gradients, self._holders, self._is_stepped_by = gradients, holders, stepped
        self._window = Window(len(gradients.parameters))
        self._gate = Gate(gradients.arrivals, weakly(self.pass_began))
        self._wish: _Wish | None = None
        self._pass: _Pass | None = None
        self._remains = Remains({})
        self.passes_begun = 0
        self.on_pass_end: Callable[[], None] | None = None
        self._windows = self._most_syncs = 0  # How many windows have closed, and the most synchronisations in one.
        self._counted = False  # The running synchronisation's pass is in the window.
        # Once for each synchronisation, which may take gradients away as if they were cleared.
        self._reviewed = False
        self._step_hook: weakref.finalize | None = None

    @property
    def in_use(self) -> bool:
        return self._step_hook is not None

    @property
    def is_narrow(self) -> bool:
        """Whether some gradient is in fp16, which has no range to spare."""
        return torch.float16 in set(map(operator.attrgetter("dtype"), self._gradients.arrivals.parameters))

    @property
    def awaits_pass(self) -> bool:
        return self._wish is not None and self._wish.counted_in is None

    def set(self, weight: float, *, was_stepped: bool, no_sync: bool) -> None:
        """Take the weight of the next backward. `was_stepped` says that an optimizer has used the present gradients."""
        self._end_interrupted_pass()
        self._reviewed = False
        if not self.in_use:
            self._start()
            held = {} if was_stepped else self._gradients.remaining(range(len(self._gradients.parameters)))
            if nonzero(held):
                self._window.unweighted, self._remains = True, Remains(held)
        if self._was_missed() or (self._wish and self.awaits_pass and self._wish.is_empty_pass):
            self.count_missed_pass()
        self._wish = _Wish(weight, BatchWeights.backwards, no_sync and weight == 0)
        if self._window.is_open:
            if not self._gradients.holds_any():
                self._review()
            if self._window.total or self._window.unweighted:
                self._gate.install()
        if weight == 0:
            self._gate.install()

    def drop(self) -> None:
        """Note that this rank has no loss, so that the coming pass has no items."""
        self._reviewed = False
        if self._was_missed():
            self.count_missed_pass()
        if self._wish is not None:
            self._wish = self._wish._replace(weight=0.0)

    # A backward that reaches the model

    def pass_began(self) -> None:
        """Make room in `.grad` for the running backward. Call it inside that, as early and as often as you can."""
        self._end_interrupted_pass()
        if self._pass is not None:
            return
        BatchWeights.backwards += 1
        self.passes_begun += 1
        if not self.in_use:
            return
        self._review()
        arrivals, window, wish = self._gradients.arrivals, self._window, self._wish
        scope = BackwardScope(weakly(self.pass_ended))
        self._pass = _Pass(wish and wish.weight, scope, arrivals.marks == UNUSED, set(arrivals.log.undefined))
        self._wish, self._counted = None, True
        scope.follow()
        window.divide_among(self._holders)
        self._gate.factor = 1.0 if wish is None else self._rescale_for(wish.weight) if wish.weight else 0.0
        window.weighted, window.unweighted = window.weighted or bool(wish), window.unweighted or not wish
        if not (wish and wish.counted_in == self._windows):
            window.add_pass(wish.weight if wish else 0)
        arrivals.log.reached[:] = bytes(len(arrivals.marks))

    def pass_ended(self) -> None:
        if (ended := self._pass) is None:
            return
        self._pass = self._gate.factor = None
        self._gate.release()
        arrivals = self._gradients.arrivals
        if ended.weight == 0:
            arrivals.marks[ended.unmarked] = UNUSED
            arrivals.log.undefined &= ended.undefined
        elif ended.weight:
            self._window.reached += ended.weight * np.frombuffer(arrivals.log.reached, np.uint8)
        self._remember()
        if self.on_pass_end is not None:
            self.on_pass_end()

    def _end_interrupted_pass(self) -> None:
        if self._pass is not None and self._pass.scope.interrupted:
            self.pass_ended()

    def _rescale_for(self, weight: float) -> float:
        window, filled = self._window, self._filled()
        own, factors = window.change_unit(weight, 1 if window.total > weight and self.is_narrow else HEADROOM)
        if held := self._gradients.held(itertools.compress(filled, factors[filled] != 1)):
            with torch.no_grad():
                scale_all(list(held.values()), factors[list(held)].tolist())
        return own

    # A backward that does not

    def count_missed_pass(self) -> None:
        """Count a pass that has given this model nothing. Its items still belong to the mean."""
        self._review()
        self._add_wish(self._window)
        self._wish = None

    def _was_missed(self) -> bool:
        """Whether the backward that the waiting weight was meant for has come and gone."""
        return self.awaits_pass and self._wish is not None and self._wish.backwards != BatchWeights.backwards

    def _add_wish(self, window: Window) -> None:
        wish = self._wish
        if not (wish and wish.counted_in == self._windows):
            window.divide_among(self._holders)
            window.add_pass(wish.weight if wish else 0)
            window.weighted |= wish is not None

    # A synchronisation

    def sync_began(self) -> None:
        self._counted, self._reviewed = self._pass is not None and not self._pass.scope.interrupted, False

    def offer(self, is_pass: bool) -> Window:
        """The window as it stands if the model is synchronised now. `is_pass` says that this backward counts."""
        if self._counted:
            return self._window
        self._review()
        self._reviewed = True
        window = copy.copy(self._window)
        window.divide_among(self._holders)
        if is_pass or self.awaits_pass:
            self._add_wish(window)
        return window

    def synchronised(self, window: Window, total: float, reached: Numbers, was_pass: bool) -> None:
        """Go on from the result of an offered window. Without `was_pass`, the model's own backward may still come."""
        if not self.in_use and window.weighted:
            self._start()
        window.take_result(total, reached)
        self._window, self._counted, self._reviewed = window, False, False
        self._wish = None if was_pass or self._wish is None else self._wish._replace(counted_in=self._windows)
        self._remember()

    def close_window(self) -> None:
        if self._window.is_open:
            self._windows, self._most_syncs = self._windows + 1, max(self._most_syncs, self._window.syncs)
            self._window, self._remains = Window(len(self._gradients.parameters)), Remains({})

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self._is_stepped_by(optimizer):
            self._wish = None if self._was_missed() or (self._wish and self._wish.is_empty_pass) else self._wish
            self.close_window()

    def stop(self) -> None:
        """Take the hooks off, since the passes have no weights, or the engine closes."""
        self.close_window()
        if self._step_hook is not None:
            self._step_hook()
            self._gate.remove()
            self._step_hook = self._wish = None

    def refuse_mixture(self) -> GradPatchError:
        """Give up the window, and return the error for one that has passes with and without a weight."""
        self.stop()
        return GradPatchError(_MIXED)

    def _start(self) -> None:
        self._gradients.arrivals.hook_nodes()
        handle = register_optimizer_step_post_hook(weakly(self.optimizer_stepped, arguments=1))
        self._step_hook = weakref.finalize(self, handle.remove)

    def _filled(self) -> list[int]:
        """The parameters whose `.grad` has something of this window. A kernel may have written one unseen."""
        reached = np.flatnonzero(self._window.reached).tolist()
        unseen = self._gradients.arrivals.log.undefined
        return sorted({*reached, *unseen}) if unseen and self._window.total else reached

    def _remember(self) -> None:
        filled = range(len(self._gradients.parameters)) if self._window.unweighted else self._filled()
        self._remains = Remains(self._gradients.remaining(filled))

    def _review(self) -> None:
        """Close the window if its gradients have been cleared. If it has none, go by the length of earlier ones."""
        if (window := self._window).is_open and not self._reviewed:
            cleared = self._remains.were_cleared(self._gradients.remaining)
            if cleared or (cleared is None and window.is_whole and 0 < self._most_syncs <= window.syncs):
                self.close_window()
