"""What gradpatch leaves on a DDP wrapper. None of it goes into a copy or a pickle, which is stock DDP."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradpatch._torch.ddp import reducer_client
from gradpatch._torch.dynamo import never_compiled

_RETIRED_FLAGS = ("find_unused_parameters", "static_graph")  # Each makes DDP put a node behind the outputs.


class ForwardHook:
    """A hook that passes its arguments to a method of the wrapper's engine. Its copy does nothing."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    @never_compiled
    def __call__(self, wrapper: DistributedDataParallel, inputs: object, *output: object) -> None:
        if (engine := reducer_client(wrapper)) is not None and not engine.state.closed:
            self._method(engine, wrapper, *output)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")


class _Retired:
    """A flag that the user has set. It reads as false here, and its copy is true."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return bool, (True,)


def retire_flags(wrapper: DistributedDataParallel) -> None:
    for flag in _RETIRED_FLAGS:
        if getattr(wrapper, flag):
            setattr(wrapper, flag, _Retired())


def restore_flags(wrapper: DistributedDataParallel) -> None:
    for flag in _RETIRED_FLAGS:
        if isinstance(getattr(wrapper, flag), _Retired):
            setattr(wrapper, flag, True)
