"""The small model that the loops train, and the routes that a batch can take through it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32
HEADS = 3
Route = Callable[["Net", Tensor, int], Tensor]  # The number differs between ranks and between steps.


class Net(nn.Module):
    """More layers than any route uses. Its forward returns the loss of the route that the caller passes."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.trunk, self.gate, self.dead = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(HEADS))
        self.table = nn.Embedding(16, WIDTH, sparse=True)
        self.wide = nn.Linear(WIDTH, 8 * WIDTH)  # Large enough to be released under bucket views.
        self.norm = norm

    def forward(self, route: Route, batch: Tensor, choice: int, rows: slice = slice(None)) -> Tensor:
        return (route(self, batch, choice)[rows].float() - 1).square().mean()

    def features(self, batch: Tensor) -> Tensor:
        return self.norm(self.trunk(batch).tanh())

    def head(self, features: Tensor, choice: int) -> Tensor:
        return self.heads[choice % HEADS](features)


def one_head(net: Net, batch: Tensor, choice: int) -> Tensor:
    return net.head(net.features(batch), choice)


def unused_branch(net: Net, batch: Tensor, choice: int) -> Tensor:
    net.dead(batch)
    return one_head(net, batch, 0)


def detached_attention(net: Net, batch: Tensor, choice: int) -> Tensor:
    attention = net.gate(batch).softmax(-1)
    return one_head(net, batch * (attention.detach() if choice % 2 else attention), 0)


def boxes_or_none(net: Net, batch: Tensor, choice: int) -> Tensor:
    features = net.features(batch)
    return net.head(features, 0) + (net.head(features, 1) if choice % 3 == 0 else 0)


def some_edge_types(net: Net, batch: Tensor, choice: int) -> Tensor:
    features = net.features(batch)
    return sum((net.head(features, kind) for kind in range(HEADS) if choice >> kind & 1), features)


def no_grad_first(net: Net, batch: Tensor, choice: int) -> Tensor:
    with torch.no_grad():
        teacher = one_head(net, batch, 0)
    return one_head(net, batch, 0) - teacher / 2


def checkpointed(net: Net, batch: Tensor, choice: int, reentrant: bool) -> Tensor:
    features = net.features(batch)
    for _ in range(1 + choice % 2):
        features = checkpoint(net.gate, features, use_reentrant=reentrant).tanh()
    return checkpoint(net.head, features, choice, use_reentrant=reentrant)


def embedded(net: Net, batch: Tensor, choice: int) -> Tensor:
    rows = batch[:, :16].argmax(1)
    return one_head(net, batch + net.table(rows) if choice % 3 else batch, 0)


class Centre(nn.Module):
    """Subtracts the batch's mean. `across_ranks` makes that the mean over the batches of all ranks."""

    def __init__(self, across_ranks: bool = False) -> None:
        super().__init__()
        self.across_ranks = across_ranks

    def forward(self, features: Tensor) -> Tensor:
        return features - (_MeanOverRanks.apply(features.mean(0)) if self.across_ranks else features.mean(0))


class _MeanOverRanks(torch.autograd.Function):
    """A collective in forward and in backward, as SyncBatchNorm has. Unlike that, it also runs on a CPU."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        dist.all_reduce(total := value.clone())
        return total / dist.get_world_size()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _MeanOverRanks.forward(ctx, gradients[0].contiguous())


def wide_now_and_then_twice(net: Net, batch: Tensor, choice: int) -> Tensor:
    """The second use is hidden in a checkpoint, so its gradient can come after its bucket has left."""
    features = net.features(batch)
    if choice % 5 == 4:
        features = checkpoint(net.wide, features, use_reentrant=True)[:, :WIDTH]
    return net.wide(net.gate(features).tanh())[:, :WIDTH]
