"""Brings small results from their devices to the host, without making the host wait."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Key = TypeVar("Key")


class Transfer(Generic[Key]):
    """Some tensors on their way to the host, in one copy for each device and dtype."""

    def __init__(self, tensors: Mapping[Key, Tensor]) -> None:
        kinds: dict[Any, dict[Key, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            kinds[tensor.device, tensor.dtype][key] = tensor.reshape(-1)
        self._copies = [
            (list(alike), np.cumsum([len(row) for row in alike.values()]), *_start(torch.cat(list(alike.values()))))
            for alike in kinds.values()
        ]

    @property
    def ready(self) -> bool:
        """Whether `read` would return without waiting."""
        return all(event is None or event.query() for *_, event in self._copies)

    def read(self) -> dict[Key, NDArray[Any]]:
        """Each tensor's values, in a row."""
        rows: dict[Key, NDArray[Any]] = {}
        for keys, ends, values, event in self._copies:
            if event is not None:
                event.synchronize()
            rows.update(zip(keys, np.split(values.numpy(), ends[:-1])))
        return rows


def _start(values: Tensor) -> tuple[Tensor, Any]:
    """Start a copy to the host, and return it with the event that marks its end, if the device has streams."""
    current_stream = getattr(getattr(torch, values.device.type, None), "current_stream", None)
    if values.is_cpu or current_stream is None:
        return values.cpu(), None
    return values.to("cpu", non_blocking=True), current_stream(values.device).record_event()
