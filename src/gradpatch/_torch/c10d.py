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


def backend_of(group: dist.ProcessGroup | None, device: torch.device) -> str | None:
    """The backend that serves this device, such as "nccl". `dist.get_backend` has several spellings for each."""
    try:
        return str(_backend(group or dist.distributed_c10d._get_default_group(), device).name())
    except RuntimeError:
        return None


def collective_counters(groups: Iterable[dist.ProcessGroup], device: torch.device) -> list[Callable[[], int]]:
    """For each group whose backend counts them, a function that says how many collectives it has started."""
    counters = []
    for group in groups:
        with contextlib.suppress(AttributeError, RuntimeError):
            counter = _backend(group, device)._get_sequence_number_for_group
            counter()
            counters.append(counter)
    return counters


def collectives_started() -> dict[str, int]:
    """For each live group and backend, how many collectives this rank has started. NCCL's host does not wait in one."""
    counts = {}
    for group in live_groups():
        with contextlib.suppress(AttributeError, RuntimeError):
            for device in group._device_types:
                counts[f"{group.group_name} {device.type}"] = _backend(group, device)._get_sequence_number_for_group()
    return counts


def live_groups() -> list[dist.ProcessGroup]:
    """Every process group of this process that has not been destroyed."""
    return list(dist.distributed_c10d._world.pg_map)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> datetime.timedelta:
    try:
        return cast(datetime.timedelta, _backend(group, device).options._timeout)
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout


def own_store(group: dist.ProcessGroup | None, prefix: str) -> dist.Store:
    """The group's store for another thread. A connection serves one call at a time, so it gets its own if it can."""
    store = dist.distributed_c10d._get_process_group_store(group or dist.distributed_c10d._get_default_group())
    with contextlib.suppress(AttributeError, RuntimeError):  # torch 2.4 cannot clone one, nor can every kind of store.
        store = store.clone()  # type: ignore[attr-defined]
    return dist.PrefixStore(prefix, store)


def connect_gloo(group: dist.ProcessGroup, prefix: str, timeout: datetime.timedelta) -> Any:
    """A gloo group of the same ranks as `group`. `new_group` would need a call from every rank of the job."""
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


class CollectiveWatch:
    """Notices when one of some process groups starts a collective."""

    def __init__(self, counters: list[Callable[[], int]]) -> None:
        self._counters = counters
        self.reset()

    def reset(self) -> None:
        self._counts = [counter() for counter in self._counters]

    def saw_one(self) -> bool:
        return self._counts != [counter() for counter in self._counters]
