"""Hear of every module call without leaving anything on a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle


def hook_all_modules(
    starts: Callable[[nn.Module, Any], None], ends: Callable[[nn.Module, Any], None]
) -> list[RemovableHandle]:
    """Register global forward hooks, and return their handles.

    `starts` gets each module and its arguments, `ends` each module and its output, also after an exception.
    """

    def before(module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            starts(module, args)

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            ends(module, output)

    return [register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True)]
