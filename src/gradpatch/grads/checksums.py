"""Checksums of tensors' bits. They depend on each value's place, and never make the host wait for a GPU."""

import functools
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradpatch.grads.transfer import Transfer
from gradpatch.grads.values import has_memory

ABSENT = -1
_CHUNK = 1 << 20
_ODD = 0x2545F4914F6CDD1D
_ROW = 1021  # Odd, so that negating a whole tensor flips an odd number of top bits in each row.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}


class Checksums:
    """The checksums of some tensors as they are now. Those on a GPU are computed there, and arrive later."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._values = np.full(len(tensors), ABSENT, np.int64)
        on_device: dict[int, Tensor] = {}
        for place, tensor in enumerate(tensors):
            if tensor is None or (bits := _bits(tensor)) is None:
                continue
            if bits.is_cpu:
                self._values[place] = _crc(bits.numpy().view(np.uint8))
            else:
                on_device[place] = weighted_sum(bits)
        self._transfer = Transfer(on_device)

    @property
    def ready(self) -> bool:
        """Whether `read` would return without waiting."""
        return self._transfer.ready

    def read(self) -> NDArray[np.int64]:
        """For each tensor a number that is not negative, or ABSENT if it is None or its bits cannot be read."""
        for place, (checksum,) in self._transfer.read().items():
            self._values[place] = checksum & np.iinfo(np.int64).max
        return self._values


def weighted_sum(bits: Tensor) -> Tensor:
    """The checksum of a row of integers, on their device. Each weight is odd, so no change of one integer is lost."""
    sums = ((chunk * _weights(chunk.device)[: len(chunk)]).sum() for chunk in bits.split(_CHUNK))
    return functools.reduce(lambda total, part: total * _ODD + part, sums)


def _crc(data: NDArray[np.uint8]) -> int:
    """The checksum on the host. A CRC is slower than memory, so that of a large tensor is taken of its margins."""
    if (rows := len(data) // (8 * _ROW)) < 8:
        return zlib.crc32(data.data)
    table, rest = data[: 8 * _ROW * rows].view(np.uint64).reshape(rows, _ROW), data[8 * _ROW * rows :]
    margins = np.concatenate([np.einsum("ij,j->i", table, _row_weights()), table.sum(axis=0)])
    return zlib.crc32(rest.data, zlib.crc32(margins.data))


@functools.cache
def _row_weights() -> NDArray[np.uint64]:
    return np.random.PCG64(0).random_raw(_ROW) | np.uint64(1)


def _bits(tensor: Tensor) -> Tensor | None:
    tensor = tensor.detach()
    if type(tensor) is not Tensor or tensor.is_meta or tensor.is_quantized or tensor.is_mkldnn:
        return None
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return torch.cat([_as_integers(part).view(torch.uint8) for part in (sparse.indices(), sparse.values())])
    return _as_integers(tensor) if has_memory(tensor) else None


def _as_integers(dense: Tensor) -> Tensor:
    values = dense.resolve_conj().resolve_neg().contiguous()
    return values.as_strided([values.numel()], [1]).view(_INTEGER_OF_SIZE.get(values.itemsize, torch.int32))


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Odd numbers that look random. They are made on the device, since a copy from the host would wait for it."""
    weights = torch.arange(1, _CHUNK + 1, device=device)
    for shift in (31, 27, 33):
        weights = weights * _ODD
        weights = weights ^ (weights >> shift)
    return weights | 1
