"""Attaches the plugin to each new accelerator. One that the script attaches replaces it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from gradpatch.adapting.adapter import refuse_engine
from gradpatch.integrations.accelerate import GradPatchPlugin  # type: ignore[import-not-found]
from gradpatch.runner.frameworks.guest import Guest


class GuestPlugin(Guest, GradPatchPlugin):
    def visit(self, accelerator: Any) -> None:
        with self._unless_unserved(accelerator):
            require_ddp_or_fsdp(accelerator)
            self.attach(accelerator)

    def _adopt(self, model: nn.Module, ranks: int, may_be_unwrapped: bool) -> None:
        with self._unless_unserved(model):
            super()._adopt(model, ranks, may_be_unwrapped)


def require_ddp_or_fsdp(accelerator: Any) -> None:
    if accelerator.distributed_type in ("XLA", "TP"):  # Their models are rightly left without a wrapper.
        refuse_engine(accelerator.distributed_type.value, "Configure Accelerate for plain multi-GPU training")


def around(accelerator: Any, construct: Callable[[], None]) -> None:
    construct()
    GuestPlugin().visit(accelerator)
