"""Make gradients safe to write into. Autograd may keep a view of some other gradient as a parameter's `.grad`."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def make_writable(parameters: Iterable[Tensor]) -> None:
    """Give memory of its own to each gradient that overlaps another, or whose sign or conjugate is only a flag."""
    gradients = {id(gradient): gradient for p in parameters if type(gradient := p.grad) is Tensor}.values()
    dense = [gradient for gradient in gradients if gradient.layout is torch.strided]
    for gradient in gradients:
        if gradient.is_sparse or gradient.is_conj() or gradient.is_neg():  # Sparse values may be such a view too.
            gradient.data = gradient.clone()
    for gradient in _overlapping(dense):
        # A tensor with gaps lies between its neighbours, not on them. Its clone has other strides.
        if (own := gradient.clone()).stride() == gradient.stride():
            gradient.data = own


def _overlapping(gradients: list[Tensor]) -> list[Tensor]:
    """Those that start inside one with a lower address."""
    starts = np.array(list(map(Tensor.data_ptr, gradients)), np.uint64)
    ends = starts + np.array([gradient.nbytes for gradient in gradients], np.uint64)
    order = np.argsort(starts)
    inside = starts[order[1:]] < np.maximum.accumulate(ends[order[:-1]])
    return [gradients[index] for index in order[1:][inside].tolist()]
