"""Looks at the values of gradients. Each look costs a pass over them, so it belongs off the usual path."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradpatch._torch.tensors import magnitudes_of_all, norms_of_all

_MOST_ELEMENTS_TO_JOIN = 1 << 12
_kind_of = operator.attrgetter("layout", "dtype", "device")
_gradient_of = operator.attrgetter("grad")
_layout_of = operator.attrgetter("layout")


def gradients_of(parameters: Iterable[Tensor]) -> list[Any]:
    return list(map(_gradient_of, parameters))


def are_all_dense(gradients: Iterable[Tensor | None]) -> bool:
    """Whether none is None or sparse, as in most steps. It runs no Python for each."""
    try:
        return set(map(_layout_of, gradients)) <= {torch.strided}
    except AttributeError:
        return False


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided


def has_memory(gradient: Tensor) -> bool:
    """Whether it can be read. That would end the process once the user has freed its storage."""
    return not is_plain(gradient) or gradient.data_ptr() > gradient.storage_offset() * gradient.itemsize


def nonzero(gradients: Mapping[int, Tensor]) -> list[int]:
    """Those that are not all zeros. It waits once for each device and dtype."""
    return [index for index, magnitude in read(_measured(gradients, magnitudes_of_all)).items() if magnitude != 0]


def norms(gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Each gradient's norm, in single precision or better. The norms stay on the device, so this does not wait."""
    found = _measured(gradients, norms_of_all)
    if len(found) == len(gradients):
        return found
    return {index: found[index] if index in found else torch.zeros((), device="cpu") for index in gradients}


def norms_in_bulk(gradients: Mapping[int, Tensor]) -> list[tuple[list[int], Tensor]]:
    """Like `norms`, as rows of norms with their indices. A CPU is quicker with small tensors if they are joined."""
    tensors, indices = list(gradients.values()), list(gradients)
    rows, rest = [], dict(gradients)
    if _are_plain_and_alike(tensors) and tensors[0].is_cpu and tensors[0].itemsize >= 4:
        by_shape = defaultdict(list)
        for index, shape in zip(indices, map(Tensor.size, tensors)):
            by_shape[shape].append(index)
        for shape, alike in by_shape.items():
            if shape and 0 < shape.numel() < _MOST_ELEMENTS_TO_JOIN and len(alike) > 1:
                joined = torch.cat(list(map(rest.pop, alike))).detach()
                rows.append((alike, torch.linalg.vector_norm(joined.reshape(len(alike), -1), dim=1)))
    return rows + [(list(alike), torch.stack(list(alike.values()))) for alike in _by_kind(norms(rest))]


def read(numbers: Mapping[int, Tensor]) -> dict[int, float]:
    """Bring numbers to the host. It waits once for each device and dtype."""
    return {i: x for alike in _by_kind(numbers) for i, x in zip(alike, torch.stack(list(alike.values())).tolist())}


def _measured(gradients: Mapping[int, Tensor], measure: Callable[[list[Tensor]], list[Tensor]]) -> dict[int, Tensor]:
    if _are_plain_and_alike(tensors := list(gradients.values())):
        with torch.no_grad():
            return dict(zip(gradients, measure(tensors)))
    kinds = _by_kind({index: _elements(gradient) for index, gradient in gradients.items() if has_memory(gradient)})
    return {index: found for alike in kinds for index, found in zip(alike, measure(list(alike.values())))}


def _are_plain_and_alike(tensors: list[Tensor]) -> bool:
    """Whether they all have memory, and one dtype and device. It runs no Python for each."""
    if set(map(type, tensors)) != {Tensor} or len(kinds := set(map(_kind_of, tensors))) > 1:
        return False
    return (
        kinds.pop()[0] is torch.strided
        and not any(map(Tensor.storage_offset, tensors))
        and all(map(Tensor.data_ptr, tensors))
    )


def _elements(gradient: Tensor) -> Tensor:
    return gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()


def _by_kind(tensors: Mapping[int, Tensor]) -> list[dict[int, Tensor]]:
    kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in tensors.items():
        kinds[tensor.device, tensor.dtype][index] = tensor
    return list(kinds.values())
