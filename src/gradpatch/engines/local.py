"""The engine of a patched module that nothing wraps. It has nothing to synchronise, but its coverage is counted."""

from collections.abc import Callable

import numpy as np
from torch import nn

from gradpatch.grads.arrivals import UNUSED
from gradpatch.grads.local import LocalGradients
from gradpatch.grads.table import ParameterTable
from gradpatch.grads.weak import weakly
from gradpatch.options import Options
from gradpatch.step.engine import Engine, SyncResult


class LocalEngine(Engine):
    """Publishes each backward as one synchronisation. It holds the parameters but not the module.

    It calls `on_change` when a backward uses other parameters than the last, as it does once one is replaced.
    That may close it.
    """

    def __init__(self, module: nn.Module, options: Options, on_change: Callable[[], None]) -> None:
        # Such a module is often moved after patching, or captured in a CUDA graph, so its nodes must not be held.
        gradients = LocalGradients(ParameterTable(module), hold_nodes=False, on_backward_end=weakly(self._publish))
        super().__init__(gradients, options, group=None)
        self._on_change = on_change
        self._last_used = np.zeros(len(gradients.parameters), bool)

    @property
    def in_no_sync(self) -> bool:
        return False

    @property
    def forward_communicates(self) -> bool:
        return False

    def prepare_backward(self, skipped_forward: bool) -> None:
        """Do nothing, since no other rank waits for this one."""

    def copy_gradients(self, source: int, receive: bool) -> None:
        """Do nothing, since there is no other rank."""

    def _publish(self) -> None:
        gradients = self.gradients
        used = gradients.arrivals.marks != UNUSED
        gradients.arrivals.clear()
        if not used.any():
            return
        if not np.array_equal(used, self._last_used):
            self._last_used = used
            self._on_change()
        if not self.state.closed:
            self.publish(SyncResult(used, used, np.array([p.requires_grad for p in gradients.parameters])))
