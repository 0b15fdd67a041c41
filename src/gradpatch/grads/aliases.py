"""Makes gradients safe to write into. What autograd gives may be a view of some other gradient, or the same tensor."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradpatch._torch.tensors import copy_all, have_own_storages, storage_address, storage_users
from gradpatch.grads.values import gradients_of, has_memory, is_plain


def separate(parameters: Sequence[Tensor], graph: Iterable[Any]) -> None:
    """Give memory of its own to each gradient that overlaps another. The rest stay where the user may have put them.

    `graph` holds nodes of this backward. The other leaves below them keep their local gradients.
    """
    if have_own_storages([gradient for gradient in gradients_of(parameters) if gradient is not None]):
        return
    dense: dict[int, Tensor] = {}
    for parameter in parameters:
        if type(gradient := parameter.grad) is not Tensor:
            continue
        if gradient.layout is not torch.strided:  # Its values may be such a view too.
            gradient.data = gradient.clone()
        elif dense.setdefault(id(gradient), parameter) is not parameter:
            parameter.grad = gradient.clone()
    gradients: list[Any] = [parameter.grad for parameter in dense.values()]
    shared = [g for g, users in zip(gradients, storage_users(gradients)) if users > 1 and has_memory(g)]
    if not shared:
        return
    ours = Counter(map(storage_address, shared))
    if storage_users(shared) != [ours[storage_address(gradient)] for gradient in shared]:
        shared += [g for g in _leaf_gradients(graph) if id(g) not in dense and storage_address(g) in ours]
    for gradient in _overlapping(shared):
        gradient.data = gradient.clone()


def write_all(gradients: list[Tensor], values: list[Tensor], most_elements: int | None = None) -> None:
    """Copy the values into the gradients' own memory, wherever that can hold them."""
    try:
        copy_all(gradients, values, most_elements)
    except RuntimeError:  # Such gradients are too rare to look for in every step.
        for gradient, value in zip(gradients, values):
            if _is_expanded(gradient):
                gradient.data = value.clone()
            else:
                gradient.copy_(value)  # A lazy conjugate or sign cannot be written in bulk.


def _leaf_gradients(graph: Iterable[Any]) -> Iterator[Tensor]:
    seen, stack = {None}, list(graph)
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
            gradient = getattr(getattr(node, "variable", None), "grad", None)
            if gradient is not None and is_plain(gradient):
                yield gradient


def _is_expanded(gradient: Tensor) -> bool:
    return not gradient.is_contiguous() and any(
        n > 1 and not step for n, step in zip(gradient.shape, gradient.stride())
    )


def _overlapping(gradients: list[Tensor]) -> list[Tensor]:
    """Those that have an element in common with one at a lower address."""
    gradients = sorted(gradients, key=Tensor.data_ptr)
    starts = np.array(list(map(Tensor.data_ptr, gradients)), np.uint64)
    ends = starts + np.array(list(map(_extent, gradients)), np.uint64)
    suspects = np.flatnonzero(starts[1:] < np.maximum.accumulate(ends[:-1])) + 1
    return [
        gradients[later]
        for later in suspects.tolist()
        if any(
            np.shares_memory(_footprint(gradients[later]), _footprint(gradients[earlier]))
            for earlier in np.flatnonzero(ends[:later] > starts[later]).tolist()
        )
    ]


def _extent(gradient: Tensor) -> int:
    if gradient.is_contiguous():
        return gradient.nbytes
    return (1 + sum((n - 1) * step for n, step in zip(gradient.shape, gradient.stride()))) * gradient.itemsize


def _footprint(gradient: Tensor) -> NDArray[Any]:
    """An array at the gradient's addresses, since numpy can tell interleaving from overlap. It must never be read."""
    interface = {
        "version": 3,
        "data": (gradient.data_ptr(), True),
        "typestr": f"|V{gradient.itemsize}",
        "shape": tuple(gradient.shape),
        "strides": tuple(step * gradient.itemsize for step in gradient.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
