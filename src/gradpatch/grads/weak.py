"""Callbacks for the autograd engine that keep nothing alive, so that dropping a model frees it at once."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from gradpatch._torch.dynamo import never_compiled


def weakly(method: Callable[..., None], arguments: int = 0) -> Callable[..., None]:
    """A callback that calls the bound method with its first `arguments` arguments, if the owner is still alive."""
    return functools.partial(_call_uncompiled, *_parts(method), arguments)


def weakly_within(method: Callable[..., None]) -> Callable[[], None]:
    """Like `weakly`, and cheaper, for a callback that only runs inside such a one."""
    return functools.partial(_call_if_alive, *_parts(method), 0)


def _parts(method: Any) -> tuple[Callable[[], object], Callable[..., None]]:
    return weakref.ref(method.__self__), method.__func__


def _call_if_alive(
    reference: Callable[[], object], function: Callable[..., None], arguments: int, *given: object
) -> None:
    if (owner := reference()) is not None:
        function(owner, *given[:arguments])


_call_uncompiled = never_compiled(_call_if_alive)
