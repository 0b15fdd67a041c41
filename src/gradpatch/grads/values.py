"""Looks at the values of tensors. Each costs a pass over them, so they belong off the usual path."""

import functools
import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

_CHUNK = 1 << 20
_ODD = 0x2545F4914F6CDD1D
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided


def has_memory(gradient: Tensor) -> bool:
    """Whether it can be read. That would end the process once the user has freed its storage."""
    return not is_plain(gradient) or gradient.data_ptr() > gradient.storage_offset() * gradient.itemsize


def is_nonzero(gradient: Tensor | None) -> bool:
    """Whether any element is not zero. It waits for the device."""
    if gradient is None or not has_memory(gradient):
        return False
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())


def checksum(tensor: Tensor) -> Tensor:
    """A number that depends on every bit of a dense tensor, and on its place. It stays on the tensor's device."""
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    bits = values.as_strided([values.numel()], [1]).view(_INTEGER_OF_SIZE.get(values.itemsize, torch.int32))
    sums = ((chunk * _weights(chunk.device)[: len(chunk)]).sum() for chunk in bits.split(_CHUNK))
    return functools.reduce(lambda total, part: total * _ODD + part, sums)


@functools.cache
def _weights(device: torch.device) -> Tensor:
    weights = torch.empty(_CHUNK, dtype=torch.int64, device="cpu")
    return (weights.random_(generator=torch.Generator().manual_seed(0)) | 1).to(device)


def fingerprint(tensors: Sequence[Tensor]) -> str:
    """A text that is equal for equal values, to compare between ranks. It waits for the device."""
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach().to_dense().flatten()
        values = torch.view_as_real(values) if values.is_complex() else values
        total, size = values.sum(dtype=torch.float64), values.abs().sum(dtype=torch.float64)
        digest.update(f"{total.item():.10e} {size.item():.10e};".encode())
    return digest.hexdigest()
