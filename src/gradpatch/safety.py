"""A loss of exactly zero that lets unpatched DDP finish its buckets. It uses only torch's public API."""

from collections.abc import Iterator, ValuesView
from typing import Any

import torch
from torch import Tensor, nn

from gradpatch.errors import GradPatchError
from gradpatch.nesting import leaves_in


def safety_loss(*sources: object) -> Tensor:
    """Return a zero that depends on every tensor and parameter in `sources`, to add to your loss.

    A source is a module, a tensor, `model.parameters()`, or any nesting of outputs. No value is read, so the
    result is 0 for inf and NaN too. Pass a sparse embedding as a module, or inside one: a bare weight does not
    say that it is sparse.

    DDP fills in zeros for what got no other gradient, so weight decay and momentum still move it.
    Reentrant checkpointing does not work with this. `gradpatch.patch` has neither limit.
    """
    if not sources:
        raise GradPatchError("safety_loss needs something to depend on: pass the model, its outputs, or both.")
    tensors: dict[int, Tensor] = {}
    sparse: set[int] = set()
    for leaf in leaves_in([list(s) if isinstance(s, (Iterator, ValuesView)) else s for s in sources]):
        if isinstance(leaf, nn.Module):
            tensors.update((id(parameter), parameter) for parameter in leaf.parameters())
            sparse.update(map(id, sparse_weights(leaf)))
        else:
            tensors[id(leaf)] = leaf
    live = [tensor for tensor in tensors.values() if tensor.requires_grad]
    if not live:
        return torch.zeros((), requires_grad=torch.is_grad_enabled())
    zero: Tensor = _Zero.apply({index: t for index, t in enumerate(live) if id(t) in sparse}, *live)
    return zero


def sparse_weights(module: nn.Module) -> list[Tensor]:
    tables = (part for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag)))
    return [table.weight for table in tables if table.sparse]


class _Zero(torch.autograd.Function):
    """A zero that depends on its inputs without reading them. Only sparse weights get a gradient, an empty one."""

    @staticmethod
    def forward(ctx: Any, sparse: dict[int, Tensor], *tensors: Tensor) -> Tensor:
        ctx.sparse, ctx.count = sparse, len(tensors)
        # The narrowest type among the sources never widens the loss that this is added to.
        dtype = min({tensor.dtype.to_real() for tensor in tensors}, key=lambda kind: (kind.itemsize, str(kind)))
        return torch.zeros((), dtype=dtype if dtype.itemsize > 1 else None, device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, *ignored: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * ctx.count
        for index, weight in ctx.sparse.items():  # DDP insists on a defined gradient for these.
            rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
            values = weight.new_empty(0, *weight.shape[1:])
            gradients[index] = torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=False)
        return None, *gradients
