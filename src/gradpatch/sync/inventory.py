"""The parameters that a wrapper synchronises, and the check that they are still the ones that were patched."""

import hashlib
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradpatch import _torch
from gradpatch.errors import GradPatchError, some_of

_PATCH_AGAIN = "Make the change before wrapping, or make it on every rank and then call gradpatch.patch(model) again."
_form = operator.attrgetter("dtype", "device", "shape")


class Layout(NamedTuple):
    """What a parameter's gradient looks like."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]
    numel: int


class Inventory:
    def __init__(self, module: nn.Module, ignored: Collection[str]) -> None:
        self._module, self._ignored = module, ignored
        self.named = self._scan()
        self.names = [name for name, _ in self.named]
        self.parameters = [parameter for _, parameter in self.named]
        self.index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.layouts = [_layout(parameter) for parameter in self.parameters]
        self.devices = list(dict.fromkeys(layout.device for layout in self.layouts))
        # Devices go by their place in the model, since each rank has its own.
        self.kinds = [(str(layout.dtype), self.devices.index(layout.device)) for layout in self.layouts]
        self._forms = list(map(_form, self.parameters))
        self._strides = list(map(_strides, self.parameters))
        self._tables: list[Any] = []
        self._empty_tables: list[Any] = []
        self._members: list[object] = []
        self._frozen_newcomers: list[Tensor] = []

    def digest(self) -> str:
        described = [(kind, tuple(layout.shape), layout.strides) for kind, layout in zip(self.kinds, self.layouts)]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def require_same_parameters(self) -> None:
        """A new parameter has no hook and may differ between ranks, yet it would only look unused."""
        members = self._read_tables()
        same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        same = same and not any(self._empty_tables)
        if self._tables and same and not any(parameter.requires_grad for parameter in self._frozen_newcomers):
            return
        # torch.func.functional_call swaps plain tensors in for a while; their gradients are not ours.
        new = [(n, p) for n, p in self._scan() if id(p) not in self.index_of and isinstance(p, nn.Parameter)]
        if names := [name for name, parameter in new if parameter.requires_grad]:
            raise GradPatchError(
                f"The parameter {some_of(names)} was replaced or added after gradpatch.patch, "
                f"so its gradient would not be synchronised. {_PATCH_AGAIN}"
            )
        self._frozen_newcomers = [parameter for _, parameter in new]
        tables = _torch.member_tables(self._module)
        self._tables, self._empty_tables = list(filter(None, tables)), [table for table in tables if not table]
        self._members = self._read_tables()

    def require_same_forms(self) -> None:
        forms = map(_form, self.parameters)
        if names := [name for name, now, before in zip(self.names, forms, self._forms) if now != before]:
            raise GradPatchError(
                f"The parameter {some_of(names)} was recast, moved or resized after gradpatch.patch, "
                f"so it no longer fits its bucket. {_PATCH_AGAIN}"
            )

    def has_same_layouts(self) -> bool:
        strides = list(map(_strides, self.parameters))
        return strides == self._strides and list(map(_form, self.parameters)) == self._forms

    def is_current(self) -> bool:
        return [id(parameter) for _, parameter in self._scan()] == list(self.index_of) and self.has_same_layouts()

    def _read_tables(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def _scan(self) -> list[tuple[str, nn.Parameter]]:
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, part in self._module.named_modules():
            for leaf, parameter in part.named_parameters(recurse=False):
                name = f"{prefix}.{leaf}" if prefix else leaf
                # DDP's reducer spells a top-level name with a leading dot.
                if name not in self._ignored and f"{prefix}.{leaf}" not in self._ignored:
                    found.setdefault(id(parameter), (name, parameter))
        return list(found.values())


def fingerprint(tensors: Sequence[Tensor]) -> str:
    """Equal for equal values. It waits for the device, so it belongs off the usual path."""
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach().to_dense().flatten()
        values = torch.view_as_real(values) if values.is_complex() else values
        total, size = values.sum(dtype=torch.float64), values.abs().sum(dtype=torch.float64)
        digest.update(f"{total.item():.10e} {size.item():.10e};".encode())
    return digest.hexdigest()


def _strides(parameter: Tensor) -> tuple[int, ...]:
    return parameter.stride() if parameter.layout == torch.strided else ()


def _layout(parameter: Tensor) -> Layout:
    dense = parameter.layout == torch.strided and type(parameter) is nn.Parameter
    like = torch.empty_like(parameter, device="meta") if dense else torch.empty(parameter.shape, device="meta")
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    return Layout(dtype, parameter.device, parameter.shape, like.stride(), parameter.numel())
