"""A workaround for a bug in autocast's weight cache on torch before 2.11.

That cache keeps a cast that was made under `no_grad` and hands it to later uses, which then give the weight no
gradient. No hook sees a `no_grad` block begin, so the cache is switched off while a patched module runs. The hooks are
global ones: hooks on the modules would end up in copies and pickles, and would break TorchScript.
"""

import functools
import threading
import warnings
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from gradpatch._torch.dynamo import GLOBAL_HOOKS_WARNING

_protected: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_handles: list[RemovableHandle] = []
_thread = threading.local()  # Autocast's state belongs to a thread.


@functools.cache
def cache_drops_gradients() -> bool:
    """Whether the installed torch has the bug."""
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        with torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=True):
            with torch.no_grad():
                torch.mm(weight, weight)
            return not torch.mm(weight, weight).requires_grad


def protect(module: nn.Module) -> None:
    if not cache_drops_gradients():
        return
    _protected.update(module.modules())
    warnings.filterwarnings("ignore", GLOBAL_HOOKS_WARNING)
    if not _handles:
        _handles.append(register_module_forward_pre_hook(_switch_cache_off))
        _handles.append(register_module_forward_hook(_restore_cache, always_call=True))


def release(module: nn.Module) -> None:
    _protected.difference_update(module.modules())
    while _handles and not _protected:
        _handles.pop().remove()


def _switch_cache_off(module: nn.Module, inputs: Any) -> None:
    if torch.compiler.is_compiling() or not torch.is_autocast_cache_enabled() or module not in _protected:
        return
    torch.set_autocast_cache_enabled(False)
    # Inside an autocast block it stays off, for the loss's sake, and the end of the block restores it.
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        _thread.owner = id(module)


def _restore_cache(module: nn.Module, inputs: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and getattr(_thread, "owner", None) == id(module):
        _thread.owner = None
        torch.set_autocast_cache_enabled(True)
