"""The coverage of a training run, which stays readable after its models are unpatched or freed."""

import sys
import weakref
from collections import Counter

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradpatch import _torch, registry
from gradpatch.coverage.monitor import Monitor
from gradpatch.coverage.report import Report


class Ledger:
    """It keeps no model alive."""

    def __init__(self) -> None:
        self._monitors: dict[str, Monitor] = {}
        self._labels: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._namesakes: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._monitors)

    def add(self, model: nn.Module) -> None:
        """Follow a patched model, under the name of its class."""
        module = _torch.uncompiled(model)
        if isinstance(module, DistributedDataParallel):
            module = _torch.uncompiled(module.module)
        if module not in self._labels:
            name = type(module).__name__
            self._namesakes[name] += 1
            self._labels[module] = name if self._namesakes[name] == 1 else f"{name}#{self._namesakes[name]}"
        self._refresh()

    def close(self) -> None:
        """Keep the counts as they are, even if the models are patched again."""
        self._refresh()
        self._labels.clear()

    def monitors(self) -> dict[str, Monitor]:
        self._refresh()
        return self._monitors

    def report(self) -> Report:
        return Report.combine({label: monitor.report() for label, monitor in self.monitors().items()})

    def metrics(self) -> dict[str, float]:
        """The figures for a framework's logger. They are the same on all ranks."""
        if not (report := self.report()).syncs:
            return {}
        return {
            "gradpatch/tensor_coverage": report.tensor_coverage,
            "gradpatch/element_coverage": report.element_coverage,
        }

    def print_summary(self) -> None:
        if self:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(str(self.report()).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def _refresh(self) -> None:
        """A module gets a new monitor with each new wrapper."""
        for module, label in self._labels.items():
            if patches := registry.patches_in(module):
                self._monitors[label] = patches[0].monitor
