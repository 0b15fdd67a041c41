"""Callbacks for the autograd engine that keep nothing alive, so that dropping a model frees it at once."""

import functools
import weakref
from collections.abc import Callable

from gradpatch._torch.dynamo import never_compiled


def weakly(method: Callable[..., None], arguments: int = 0) -> Callable[..., None]:
    """A callback that calls the bound method with its first `arguments` arguments, if the owner is still alive."""
    return functools.partial(_call_if_alive, weakref.WeakMethod(method), arguments)


@never_compiled
def _call_if_alive(reference: "weakref.WeakMethod[Callable[..., None]]", arguments: int, *given: object) -> None:
    if (method := reference()) is not None:
        method(*given[:arguments])
