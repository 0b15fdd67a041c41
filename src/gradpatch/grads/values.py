"""Looks at the values of gradients. Each look costs a pass over them, so it belongs off the usual path."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradpatch._torch.tensors import norms_of_all


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided


def has_memory(gradient: Tensor) -> bool:
    """Whether it can be read. That would end the process once the user has freed its storage."""
    return not is_plain(gradient) or gradient.data_ptr() > gradient.storage_offset() * gradient.itemsize


def is_nonzero(gradient: Tensor | None) -> bool:
    """Whether any element is not zero. It waits for the device."""
    if gradient is None or not has_memory(gradient):
        return False
    return bool(_elements(gradient).any())


def norms(gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Each gradient's norm, in single precision or better. The norms stay on the device, so this does not wait."""
    found: dict[int, Tensor] = {}
    for alike in _by_kind({index: _elements(g) for index, g in gradients.items() if has_memory(g)}):
        found.update(zip(alike, norms_of_all(list(alike.values()))))
    return {index: found[index] if index in found else torch.zeros((), device="cpu") for index in gradients}


def read(numbers: Mapping[int, Tensor]) -> dict[int, float]:
    """Bring numbers to the host. It waits once for each device and dtype."""
    return {i: x for alike in _by_kind(numbers) for i, x in zip(alike, torch.stack(list(alike.values())).tolist())}


def nonzero_norms(gradients: Mapping[int, Tensor]) -> dict[int, float]:
    """The norms of those gradients that are not all zeros. It waits for the device."""
    return {index: norm for index, norm in read(norms(gradients)).items() if norm != 0}


def _elements(gradient: Tensor) -> Tensor:
    return gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()


def _by_kind(tensors: Mapping[int, Tensor]) -> list[dict[int, Tensor]]:
    kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in tensors.items():
        kinds[tensor.device, tensor.dtype][index] = tensor
    return list(kinds.values())
