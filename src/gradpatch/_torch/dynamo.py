"""The internals of the compiler, for keeping it out of gradpatch's hooks and noticing what it has compiled."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from gradpatch.instances import instances_of

Function = TypeVar("Function", bound=Callable[..., Any])


COMPILED_ATTRIBUTE = "_orig_mod"  # Where torch.compile keeps the module that it wraps.
# torch warns that global hooks fire for that wrapper too, which does no harm to ours.
GLOBAL_HOOKS_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


def never_compiled(function: Function) -> Function:
    """Wrap `function` so that neither it nor what it calls is compiled.

    Unlike `torch.compiler.disable`, this leaves the slow import of dynamo until the first call.
    """
    return cast(Function, torch._disable_dynamo(function))


def skip_when_compiling(function: Callable[..., Any]) -> None:
    """Mark `function` so that dynamo skips it.

    This is cheaper than `never_compiled`, as it adds no wrapper, but it does not cover what `function` calls.
    """
    from torch._dynamo.decorators import skip

    skip(function)


def compiler_is_loaded() -> bool:
    """Whether dynamo has been imported. Until then nothing can have been compiled, and asking it would import it."""
    return "torch._dynamo" in sys.modules


def compiled_autograd_is_configured() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False))


def compiled_autograd_is_on() -> bool:
    state = vars(sys.modules.get("torch._dynamo.compiled_autograd", sys))
    return bool(state.get("in_compiled_autograd_region") or state.get("compiled_autograd_enabled"))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    inner = dict(module.named_children()).get(COMPILED_ATTRIBUTE)
    return module if inner is None else uncompiled(inner)


def is_compiled(module: nn.Module) -> bool:
    """Whether this is `torch.compile`'s wrapper, or has had `compile()` called on it."""
    return COMPILED_ATTRIBUTE in module._modules or module.__dict__.get("_compiled_call_impl") is not None


def compiled_wrappers(module: nn.Module) -> list[nn.Module]:
    """The live modules that `torch.compile` has returned, since this one was made. The search is slow."""
    return instances_of(torch._dynamo.OptimizedModule, older=module) if compiler_is_loaded() else []


def compilations() -> int:
    """How often dynamo has compiled a frame. Nothing on a module shows that it is compiled from outside."""
    return sum(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COMPILE_COUNTER", {}).values())


def before_compiling(callback: Callable[[], None]) -> Callable[[], None]:
    """Call back before dynamo reads a frame, and with it the global hooks. Returns what undoes this."""
    from torch._dynamo import callback_handler

    def on_start(*ignored: Any) -> None:
        callback()

    def undo() -> None:
        if on_start in callback_handler.start_callbacks:  # torch.compiler.reset() drops them all.
            callback_handler.remove_start_callback(on_start)

    callback_handler.register_start_callback(on_start)
    return undo
