"""The internals of process groups and their backends."""

import contextlib
import datetime
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
import torch.distributed as dist


def _backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.


def collective_counters(groups: Iterable[dist.ProcessGroup], device: torch.device) -> list[Callable[[], int]]:
    """For each group whose backend counts them, a function that says how many collectives it has started."""
    counters = []
    for group in groups:
        with contextlib.suppress(AttributeError, RuntimeError):
            counter = _backend(group, device)._get_sequence_number_for_group
            counter()
            counters.append(counter)
    return counters


def live_groups() -> list[dist.ProcessGroup]:
    """Every process group of this process that has not been destroyed."""
    return list(dist.distributed_c10d._world.pg_map)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> datetime.timedelta:
    try:
        return cast(datetime.timedelta, _backend(group, device).options._timeout)
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout


def connect_gloo(group: dist.ProcessGroup, prefix: str, timeout: datetime.timedelta) -> Any:
    """A gloo group of the same ranks as `group`. `new_group` would need a call from every rank of the job."""
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
