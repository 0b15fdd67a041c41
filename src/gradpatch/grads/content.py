"""What a gradient holds: only zeros, numbers to learn from, or inf or NaN."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradpatch.grads.values import has_memory, is_plain

_READABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Content(IntEnum):
    """That of a whole is the greatest of its parts'."""

    ZERO = 0
    USABLE = 1
    NON_FINITE = 2


def peaks(tensor: Tensor, by_slice: bool = False) -> Tensor | None:
    """The greatest absolute value, of all or of each slice, on the tensor's device. None if it cannot be read."""
    values = tensor.detach()
    if values.is_sparse:
        values, by_slice = values._values(), False
    if is_plain(values) and values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not is_plain(values) or values.is_meta or values.dtype not in _READABLE:
        return None
    if not values.numel():
        return values.new_zeros(len(values) if by_slice else 1, dtype=torch.float32)
    if not has_memory(values):
        return None
    over = tuple(range(by_slice, values.dim()))  # Unlike a norm, these two neither overflow nor copy.
    greatest = torch.maximum(values.amax(over), -values.amin(over))
    return greatest if greatest.itemsize >= 4 else greatest.float()


def content_of(peak_values: NDArray[Any]) -> NDArray[np.int64]:
    return np.where(np.isfinite(peak_values), peak_values != 0, Content.NON_FINITE).astype(np.int64)


def may_gate(name: str) -> bool:
    """Whether zeros in this parameter can keep the gradient from others until it has moved, as LoRA's do."""
    return "bias" not in name.rpartition(".")[2]


def expert_counts(module: nn.Module, named: Sequence[tuple[str, nn.Parameter]]) -> list[int]:
    """For each parameter, how many experts it stacks along its first dimension, or 0 if it is no such stack.

    A stack is a pile of matrices, or the pile of biases beside one. A convolution's kernel only looks like that.
    """
    convolutions = (part for part in module.modules() if isinstance(part, (nn.Conv1d, nn.ConvTranspose1d)))
    kernels = {id(parameter) for part in convolutions for parameter in part.parameters()}
    shapes = {name: p.shape for name, p in named if not nn.parameter.is_lazy(p) and id(p) not in kernels}
    stacks = {name: shape[0] for name, shape in shapes.items() if _is_stack(name, shape)}
    piles = {(name.rpartition(".")[0], count) for name, count in stacks.items()}
    for name, shape in shapes.items():
        if len(shape) == 2 and not may_gate(name) and (name.rpartition(".")[0], shape[0]) in piles:
            stacks[name] = shape[0]
    return [stacks.get(name, 0) for name, _ in named]


def _is_stack(name: str, shape: torch.Size) -> bool:
    if len(shape) != 3 or shape[0] < 2:
        return False
    return "expert" in name or (min(shape) > 1 and not any(word in name for word in ("conv", "emb", "pos")))
