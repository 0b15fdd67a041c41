"""A branching model, its data, and training in one process with plain autograd. Nothing here uses gradpatch."""

import contextlib

import torch
from torch import nn

RANKS = 2
AVERAGES = ("world", "contributors")


class Branching(nn.Module):
    """Each batch goes through one head. No batch uses `idle`."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.trunk = nn.Linear(4, 4)
        self.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(3))
        self.idle = nn.Linear(4, 1)
        self.register_buffer("scale", torch.ones(()))  # A buffer puts a collective in DDP's forward.

    def forward(self, x, head):
        return (self.heads[head](self.trunk(x * self.scale).tanh()).float() - 1).square().mean()


def batch_of(rank, index):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(100 * rank + index))
    return x, (index + rank * (index % 3 != 2)) % 3


def sgd(parameters):
    """Momentum and decay move a weight whose gradient is zero where it should be None."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def step(optimizer, loss_of, indices, average="world", clip=None):
    """One optimizer step on `loss_of(rank, index)` for all ranks and these batches. A loss may be None or constant."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    given = {p: [] for p in parameters}
    for rank in range(RANKS):
        optimizer.zero_grad()
        for index in indices:
            loss = loss_of(rank, index)
            if loss is not None and loss.requires_grad:
                (loss / len(indices)).backward()
        for p in parameters:
            if p.grad is not None:
                given[p].append(p.grad)
    for p, gradients in given.items():
        p.grad = sum(gradients) / (RANKS if average == "world" else len(gradients)) if gradients else None
    if clip:
        nn.utils.clip_grad_norm_(parameters, clip)
    optimizer.step()
    optimizer.zero_grad()


def trained(batches, *, average="world", accumulate=1, clip=None, dropped=(), bf16=False, model=None):
    """The weights of `Branching` after these batches, of which `dropped` lists (rank, index) pairs."""
    model = model or Branching()
    optimizer = sgd(model.parameters())

    def loss_of(rank, index):
        with torch.autocast("cpu", torch.bfloat16) if bf16 else contextlib.nullcontext():
            return None if (rank, index) in dropped else model(*batch_of(rank, index))

    for start in range(0, batches, accumulate):
        step(optimizer, loss_of, range(start, start + accumulate), average, clip)
    return weights(model)


def weights(*models):
    return torch.cat([p.detach().flatten() for model in models for p in model.parameters()])


def assert_exact(by_rank, expected, tolerance=1e-6):
    assert all(torch.equal(by_rank[0], other) for other in by_rank), "the replicas drifted"
    torch.testing.assert_close(by_rank[0], expected, rtol=0, atol=tolerance)
