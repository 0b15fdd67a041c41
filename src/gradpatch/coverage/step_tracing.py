"""Trace one step of a training loop, for the alarm."""

from collections.abc import Sequence

from torch import nn

from gradpatch.coverage.causes import Finding


class StepTracer:
    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self.running = self.saw_compiled_code = False

    def start(self, syncs: int) -> None:
        self.running = True

    def stop(self) -> None:
        self.running = False

    def finish(self, indices: Sequence[int]) -> dict[int, Finding]:
        self.stop()
        return {}
